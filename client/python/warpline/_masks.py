"""The allowed set as `allowed_tokens` or `allowed_bitmask`. Errors are raised as in _options."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from warpline._arrays import Array, as_array
from warpline._errors import InvalidArgumentError


class Mask:
    """`allowed_tokens` or `allowed_bitmask`, for all rows or for each."""

    def __init__(self, name: str, mask: Array) -> None:
        self._name = name
        self._length = mask.shape[1]
        self.tokens_per_item = 1 if mask.dtype == np.bool_ else 8 * mask.itemsize
        if mask.dtype == np.bool_:
            padded = np.pad(mask, ((0, 0), (0, -self._length % 32)))
            mask = np.packbits(padded, axis=1, bitorder="little")
        self._words = np.ascontiguousarray(mask, mask.dtype.newbyteorder("<")).view("<i4")

    def __len__(self) -> int:
        return len(self._words)

    def words(self, vocabulary: int | None) -> Array:
        """The rows as the server takes them: 32 tokens a word."""
        if vocabulary is None:
            return self._words
        # The server sees only whole words, so it cannot check all of this.
        expected = -(-vocabulary // self.tokens_per_item)
        if self._length != expected:
            items = "bools" if self.tokens_per_item == 1 else f"{self.tokens_per_item}-bit words"
            message = (
                f"{self._name}: got {self._length} {items} for a vocabulary of {vocabulary}, "
                f"which needs {expected}"
            )
            if self._length < expected:
                message += (
                    "; a model's head is often padded beyond its tokenizer, so extend the mask "
                    f"with {'False' if items == 'bools' else 'zeros'}, or use allowed_ids"
                )
            raise InvalidArgumentError(message)
        return self._words[:, : -(-vocabulary // 32)]


def parse_mask(name: str, value: Any) -> Mask | None:
    """None if no row is restricted."""
    if isinstance(value, Sequence) and any(row is None for row in value):
        given = next((row for row in value if row is not None), None)
        if given is None:
            return None
        everything = ~np.zeros_like(_mask_array(name, given))
        value = [everything if row is None else row for row in value]
    mask = np.atleast_2d(_mask_array(name, value))
    if mask.ndim != 2:
        raise ValueError(f"shape {list(mask.shape)} is not one row, or one for each row")
    return Mask(name, mask)


def _mask_array(name: str, value: Any) -> Array:
    mask = as_array(name, value)
    got = f"got {mask.dtype} {list(mask.shape)}"
    if name == "allowed_tokens":
        if mask.dtype != np.bool_ or mask.ndim == 0:
            raise TypeError(
                f"{got}; expected a bool for each token. Give token ids as allowed_ids, and words "
                "of 32 or 64 tokens as allowed_bitmask"
            )
        return mask
    if mask.dtype.kind not in "iu" or mask.itemsize not in (4, 8):
        raise TypeError(
            f"{got}; expected 32- or 64-bit integers. Give a bool for each token as allowed_tokens"
        )
    # NumPy would pick a width for Python's integers, or widen rows to match each other.
    rows = value if isinstance(value, Sequence) else [value]
    if not all(hasattr(r, "dtype") and as_array(name, r).itemsize == mask.itemsize for r in rows):
        raise TypeError("expected arrays of one dtype, which says how many tokens a word has")
    return mask

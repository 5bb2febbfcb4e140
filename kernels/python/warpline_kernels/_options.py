"""Turns the forms that callers give options in into the few that the native module reads.

Those are None, a number, a vector with a number for each row, and a matrix with a list for each.
Only types and shapes are checked here. Nothing here reads a tensor's values.
"""

import operator
import secrets
from collections.abc import Mapping, Sequence, Set
from typing import Any

import torch
from torch import Tensor

Shape = tuple[int, ...]

_FLOATS = (torch.float32,)
_INTEGERS = (torch.int64, torch.int32)
_SIGNED = {torch.uint32: torch.int32, torch.uint64: torch.int64}
# The options that are floats, in the native module's order, with the value that has no effect.
FLOAT_OPTIONS = {
    "top_p": 1.0,
    "min_p": 0.0,
    "temperature": 1.0,
    "repetition_penalty": 1.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
}
_NUMBER_NAMES = ("top_k", *FLOAT_OPTIONS, "seed", "row_seeds", "step", "tokens")


def integer(name: str, value: Any) -> int:
    if type(value) is int:
        return value
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name}: got {value!r:.80}; expected an integer")
    return operator.index(value)


def bits(name: str, value: Any, *, signed: bool) -> int:
    """A 64-bit integer as a signed one with the same bits."""
    number = integer(name, value)
    if not (-(2**63) if signed else 0) <= number < 2**64:
        raise ValueError(f"{name}: got {number}; expected {'-2^63' if signed else 0} to 2^64 - 1")
    return number if number < 2**63 else number - 2**64


def _is_list(value: Any) -> bool:
    return isinstance(value, (Sequence, Set)) and not isinstance(value, (str, bytes))


def _is_array(value: Any) -> bool:
    """A tensor, or a NumPy array or scalar that holds numbers."""
    return isinstance(value, Tensor) or (hasattr(value, "dtype") and value.dtype != object)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _tensor(name: str, value: Any, source: Tensor) -> Tensor:
    if not isinstance(value, Tensor):
        # A copy, because PyTorch takes neither negative strides nor read-only memory.
        return torch.as_tensor(value.copy(), device="cpu")
    if not value.is_cpu and value.device != source.device:
        raise ValueError(f"{name}: is on {value.device}, but the input is on {source.device}")
    return value


def _by_row(name: str, array: Tensor, leading: Shape, entry_dimensions: int) -> Tensor:
    """Lays an array out with one row for all rows of the input, or one for each."""
    count = array.ndim - entry_dimensions
    if count == 1:
        return array
    if count == 0:
        return array.unsqueeze(0)
    given, entry = array.shape[:count], array.shape[count:]
    if not entry and count == len(leading) + 1 and given[-1] == 1:
        return _by_row(name, array.squeeze(-1), leading, 0)
    if count != len(leading) or any(
        size not in (1, wanted) for size, wanted in zip(given, leading, strict=True)
    ):
        raise ValueError(
            f"{name}: got shape {list(array.shape)}; expected it to begin with {list(leading)}, "
            "or with a 1 in place of any of those"
        )
    return array.expand(*leading, *entry).flatten(0, count - 1)


def _numbers(name: str, value: Any, convert: Any) -> Any:
    """Nested lists with `convert` applied to each number or None."""
    if _is_list(value := _plain(value)):
        return [_numbers(name, item, convert) for item in value]
    if isinstance(value, (str, bytes, Mapping)):
        raise TypeError(f"{name}: got {value!r:.80}; expected numbers")
    return convert(value)


def _from_lists(name: str, lists: Any, dtype: torch.dtype) -> Tensor:
    try:
        return torch.tensor(lists, dtype=dtype, device="cpu")
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise ValueError(f"{name}: {error}") from None


def _as_integers(name: str, array: Tensor) -> Tensor:
    if array.dtype in _INTEGERS:
        return array
    if array.is_floating_point() or array.is_complex() or array.dtype == torch.bool:
        raise TypeError(f"{name}: dtype is {array.dtype}; expected integers")
    return array.view(torch.int64) if array.dtype == torch.uint64 else array.long()


def _floats(name: str, value: Any, source: Tensor, leading: Shape) -> float | Tensor:
    if type(value) is int:
        return float(value)
    if _is_array(value):
        array = _tensor(name, value, source).float()
    else:
        rows = _numbers(name, value, lambda x: FLOAT_OPTIONS[name] if x is None else float(x))
        array = _from_lists(name, rows, torch.float32)
    return _by_row(name, array, leading, 0)


def _integer_of_row(name: str, value: Any) -> int:
    if value is None:
        if name == "tokens":
            raise TypeError("tokens: got None; expected integers, with a negative one for padding")
        value = secrets.randbits(64) if name == "row_seeds" else 0
    if name in ("top_k", "tokens"):
        return max(min(integer(name, value), 2**63 - 1), -1)
    return bits(name, value, signed=name != "step")


def _integers(name: str, value: Any, source: Tensor, leading: Shape) -> int | Tensor:
    if _is_array(value):
        array = _as_integers(name, _tensor(name, value, source))
    elif _is_list(value := _plain(value)):
        rows = _numbers(name, value, lambda x: _integer_of_row(name, x))
        array = _from_lists(name, rows, torch.int64)
    else:
        return _integer_of_row(name, value)
    return _by_row(name, array, leading, 0)


def numbers(given: list[Any], source: Tensor) -> None:
    """Converts, in place, the options of NumberOptions in native/call.h.

    A small call waits for the host, so the usual forms are found here, with no further call.
    """
    for at, value in enumerate(given):
        if value is None:
            continue
        kind, is_float = type(value), _NUMBER_NAMES[at] in FLOAT_OPTIONS
        if kind is float if is_float else kind is int and 0 <= value < 2**63:
            continue
        if (
            kind is not Tensor
            or value.ndim > 1
            or value.dtype not in (_FLOATS if is_float else _INTEGERS)
            or value.device != source.device
        ):
            convert = _floats if is_float else _integers
            given[at] = convert(_NUMBER_NAMES[at], value, source, source.shape[:-1])


def _padded(name: str, rows: list[list[Any]], padding: int, dtype: torch.dtype) -> Tensor:
    length = max([len(row) for row in rows])
    return _from_lists(name, [row + [padding] * (length - len(row)) for row in rows], dtype)


def id_lists(name: str, value: Any, source: Tensor, leading: Shape) -> tuple[Tensor, Tensor | None]:
    """A matrix of ids, padded with -1, and a bool for each row that was None, if any was."""
    if _is_array(value):
        array = _as_integers(name, _tensor(name, value, source))
        return _by_row(name, torch.atleast_1d(array), leading, 1), None
    rows = [_plain(row) for row in value] if _is_list(value := _plain(value)) else [value]
    if not rows or not (rows[0] is None or _is_list(rows[0])):
        rows = [rows]
    if not all(row is None or _is_list(row) for row in rows):
        raise TypeError(f"{name}: expected a list of ids, or for each row such a list or None")
    lists = [[] if row is None else [integer(name, token) for token in row] for row in rows]
    missing = [row is None for row in rows]
    ids = _padded(name, lists, -1, torch.int64)
    return ids, _from_lists(name, missing, torch.bool) if any(missing) else None


def biases(
    value: Any, source: Tensor, leading: Shape, vocabulary: int
) -> tuple[Tensor | None, Tensor]:
    """Ids and their values, or no ids and a value for each token."""
    name = "logit_bias"
    if _is_array(value):
        array = _tensor(name, value, source)
        if not array.is_floating_point() or array.shape[-1:] != (vocabulary,):
            raise ValueError(
                f"{name}: got {array.dtype} {list(array.shape)}; expected a float for each of the "
                f"{vocabulary} tokens"
            )
        return None, _by_row(name, array.float(), leading, 1)
    rows = list(value) if _is_list(value := _plain(value)) else [value]
    if not all(row is None or isinstance(row, Mapping) for row in rows):
        raise TypeError(f"{name}: expected a dict from id to value, one for each row, or an array")
    dicts = [row or {} for row in rows or [None]]
    ids = _padded(name, [[integer(name, token) for token in row] for row in dicts], 0, torch.int64)
    return ids, _padded(name, [list(row.values()) for row in dicts], 0, torch.float32)


def _mask_rows(name: str, value: Any, source: Tensor) -> Tensor | None:
    """`value` as one array. None if it restricts no row."""
    if _is_array(value):
        array = _tensor(name, value, source)
        return array.view(_SIGNED[array.dtype]) if array.dtype in _SIGNED else array
    if not _is_list(value) or not value:
        raise TypeError(f"{name}: got {value!r:.80}; expected an array, or one for each row")
    if name == "allowed_tokens" and all(isinstance(item, bool) for item in value):
        return _from_lists(name, value, torch.bool)
    rows = [None if row is None else _mask_rows(name, row, source) for row in value]
    if not (given := [row for row in rows if row is not None]):
        return None
    if any((row.dtype, row.shape) != (given[0].dtype, given[0].shape) for row in given):
        raise ValueError(f"{name}: expected rows of one dtype and length")
    return torch.stack([~torch.zeros_like(given[0]) if row is None else row for row in rows])


def mask(name: str, value: Any, source: Tensor, leading: Shape, vocabulary: int) -> Tensor | None:
    """`allowed_tokens` or `allowed_bitmask`."""
    if (array := _mask_rows(name, value, source)) is None:
        return None
    is_bools = name == "allowed_tokens"
    if array.ndim == 0 or array.dtype not in ((torch.bool,) if is_bools else _INTEGERS):
        raise TypeError(
            f"{name}: got {array.dtype} {list(array.shape)}; allowed_tokens takes a bool for each "
            "token, allowed_bitmask words of 32 or 64 tokens, and allowed_ids token ids"
        )
    tokens_each = 1 if is_bools else 8 * array.element_size()
    if array.shape[-1] != (needed := -(-vocabulary // tokens_each)):
        raise ValueError(
            f"{name}: got {array.shape[-1]} {'bools' if is_bools else 'words'} for a vocabulary of "
            f"{vocabulary}, which needs {needed}; a model's head is often padded beyond its "
            "tokenizer, and the mask must cover that padding"
        )
    return _by_row(name, array, leading, 1)

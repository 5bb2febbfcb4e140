"""Makes the requests of a sampling call and assembles its result."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final

import numpy as np
from numpy.typing import ArrayLike, NDArray

from warpline._arrays import Array, as_array, cut, cut_uneven, row_size, tensor
from warpline._errors import InvalidArgumentError
from warpline._wire import Parts, frame
from warpline.v1 import warpline_pb2 as pb

LogitBias = Mapping[int, float] | Sequence[Mapping[int, float]]

# What the server counts against its memory for each of a reply's log-probabilities.
_LOGPROB_BYTES = 32
# Half of what the server takes in one message, apart from tensors.
_MAX_LIST_BYTES = 16 << 20


@dataclass(frozen=True, eq=False)
class SampleResult:
    """What `sample` drew.

    Attributes:
        tokens: One for each row; -1 for a row in `bad_rows`.
        seed: With the same `step` (0 if none was given), replays the call. None with `row_seeds`.
        bad_rows: Why `skip_bad_rows` passed over a row, by row number.
        logprobs: Each token's log-probability, if `logprobs` was given.
        top_logprobs: For each row, the likeliest tokens with their log-probabilities, best first.
        timings: Where the server's time went, for each row range.
    """

    tokens: NDArray[np.int64]
    seed: int | None
    bad_rows: dict[int, str]
    logprobs: NDArray[np.float32] | None
    top_logprobs: list[dict[int, float]]
    timings: list[pb.Timing]


def _plain(value: Any) -> Any:
    """Arrays and tensors as Python lists and numbers, which keep all 64 bits of a seed."""
    return value.tolist() if hasattr(value, "tolist") else value


def _entries(name: str, value: Any) -> list[Any]:
    """The entries of a repeated SampleRequest field."""
    value = _plain(value)
    entries = [_plain(v) for v in value] if isinstance(value, Sequence) else [value]
    if name == "logit_bias":
        return [pb.LogitBias(tokens=row.keys(), values=row.values()) for row in entries]
    if name in ("prompt_tokens", "output_tokens"):
        is_flat = not entries or not isinstance(entries[0], Sequence)
        return [pb.TokenList(tokens=row) for row in ([entries] if is_flat else entries)]
    return entries


def _bitmask(allowed: ArrayLike, vocabulary: int | None) -> Array:
    mask = np.atleast_2d(as_array("allowed_tokens", allowed))
    if mask.ndim == 2 and mask.dtype == np.bool_:
        # The server sees only whole words.
        if vocabulary not in (None, mask.shape[1]):
            raise InvalidArgumentError(
                f"allowed_tokens: got {mask.shape[1]} bools for a vocabulary of {vocabulary}"
            )
        padded = np.pad(mask, ((0, 0), (0, -mask.shape[1] % 32)))
        return np.ascontiguousarray(np.packbits(padded, axis=1, bitorder="little")).view("<i4")
    if mask.ndim == 2 and mask.dtype.type in (np.int32, np.uint32):
        return mask.astype("<i4", copy=False)
    raise InvalidArgumentError(
        f"allowed_tokens: got {mask.dtype} {list(mask.shape)}; expected a bool for each token, "
        "or an int32 for each 32 tokens"
    )


class SampleJob:
    kind: Final = "sample"

    def __init__(
        self,
        field: str,
        rows: Array,
        vocabulary: int | None,
        options: dict[str, Any],
        piece_bytes: int,
    ) -> None:
        """`field` and the keys of `options` are names in SampleRequest. None is off."""
        self._field = field
        self._rows = rows
        self._vocabulary = vocabulary
        self._shared = pb.SampleRequest()
        self._per_row: dict[str, Sequence[Any]] = {}
        self._mask: Array | None = None
        self._row_bytes = row_size(rows)  # With the row's mask.
        self._list_bytes: list[list[int]] = []  # For each option that has a list for each row.
        self._replies: dict[int, pb.SampleResponse] = {}

        # Every range and every retry must draw with the same seed.
        if options["seed"] is None and options["row_seeds"] is None:
            step = 0 if options["step"] is None else options["step"]
            options = {**options, "seed": secrets.randbits(64), "step": step}
        for name, value in options.items():
            try:
                if value is not None:
                    self._set(name, value)
            except InvalidArgumentError:
                raise
            except (AttributeError, OverflowError, TypeError, ValueError) as error:
                raise InvalidArgumentError(f"{name}: {error}") from None
        row_bytes = self._row_bytes + _LOGPROB_BYTES * max(self._shared.logprobs, 0)
        if self._list_bytes and len(rows):
            sizes = row_bytes + np.sum(self._list_bytes, axis=0)
            self.ranges = cut_uneven(sizes, min(piece_bytes, _MAX_LIST_BYTES))
        else:
            self.ranges = cut(len(rows), row_bytes, piece_bytes)

    def _set(self, name: str, value: Any) -> None:
        if name == "seed" and isinstance(_plain(value), Sequence):
            raise InvalidArgumentError(
                "seed: expected one number; row_seeds takes one for each row"
            )
        if name in ("seed", "skip_bad_rows", "logprobs"):
            setattr(self._shared, name, _plain(value))
        elif name == "allowed_tokens":
            self._mask = _bitmask(value, self._vocabulary)
            self._check_count(name, len(self._mask))
            self._row_bytes += row_size(self._mask) if len(self._mask) > 1 else 0
        else:
            entries = _entries(name, value)
            self._check_count(name, len(entries))
            shared = len(entries) == 1 and name != "row_seeds"
            # Filling a message checks types and ranges before anything is sent.
            filled = self._shared if shared else pb.SampleRequest()
            getattr(filled, name).extend(entries)
            if not shared:
                self._per_row[name] = entries
                if name in ("logit_bias", "prompt_tokens", "output_tokens"):
                    self._list_bytes.append([entry.ByteSize() for entry in entries])

    def _check_count(self, name: str, count: int) -> None:
        """Only we can check this: the server sees a range's share of the values."""
        allowed = {len(self._rows)} if name == "row_seeds" else {1, len(self._rows)}
        if count not in allowed:
            raise InvalidArgumentError(
                f"{name}: got {count} values for {len(self._rows)} rows; "
                f"expected {' or '.join(map(str, sorted(allowed)))}"
            )

    def request(self, rows: slice, weights: str | None) -> Parts:
        request = pb.SampleRequest(weights=weights, first_row=rows.start)
        request.MergeFrom(self._shared)
        for name, entries in self._per_row.items():
            getattr(request, name).extend(entries[rows])
        tensors = {self._field: tensor(self._rows[rows])}
        if self._mask is not None:
            mask = self._mask if len(self._mask) == 1 else self._mask[rows]
            header = pb.Tensor(dtype=pb.D_TYPE_I32, shape=mask.shape)
            tensors["allowed_tokens"] = frame(header, data=[mask.tobytes()])
        return frame(request, **tensors)

    def accept(self, rows: slice, reply: memoryview) -> None:
        self._replies[rows.start] = pb.SampleResponse.FromString(bytes(reply))

    def result(self) -> SampleResult:
        replies = [self._replies[rows.start] for rows in self.ranges]
        logprobs = None
        if self._shared.HasField("logprobs"):
            logprobs = np.array([p for reply in replies for p in reply.logprobs], np.float32)
        return SampleResult(
            tokens=np.array([token for reply in replies for token in reply.tokens], np.int64),
            seed=self._shared.seed if self._shared.HasField("seed") else None,
            bad_rows={bad.row: bad.reason for reply in replies for bad in reply.bad_rows},
            logprobs=logprobs,
            top_logprobs=[
                dict(zip(top.tokens, top.logprobs, strict=True))
                for reply in replies
                for top in reply.top_logprobs
            ],
            timings=[reply.timing for reply in replies],
        )

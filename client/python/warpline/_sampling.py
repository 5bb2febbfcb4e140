"""Makes the requests of a sampling call and assembles its result."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final

import numpy as np
from numpy.typing import ArrayLike, NDArray

from warpline import _options
from warpline._arrays import Array, cut, cut_uneven, row_size, tensor
from warpline._errors import InvalidArgumentError
from warpline._job import Shape
from warpline._wire import Parts, frame
from warpline.v1 import warpline_pb2 as pb

PerRow = ArrayLike | Sequence[Any]
LogitBias = Mapping[int, float] | Sequence[Mapping[int, float] | None] | ArrayLike

_ALLOWED_SETS = ("allowed_tokens", "allowed_ids", "allowed_bitmask")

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
        bad_rows: Why `skip_bad_rows` passed over a row, by row number plus `first_row`.
        logprobs: Each token's log-probability, if `logprobs` was given.
        top_logprobs: For each row, the likeliest tokens with their log-probabilities, best first.
        timings: Where the server's time went, for each row range.
        weights: With `hidden` and resident weights, the id of those that answered.
    """

    tokens: NDArray[np.int64]
    seed: int | None
    bad_rows: dict[int, str]
    logprobs: NDArray[np.float32] | None
    top_logprobs: list[dict[int, float]]
    timings: list[pb.Timing]
    weights: str | None = None


class SampleJob:
    kind: Final = "sample"

    def __init__(self, field: str, rows: Array, options: dict[str, Any], piece_bytes: int) -> None:
        """`field` is the input's name in SampleRequest. `options` are `sample`'s, if not None."""
        self._field = field
        self._rows = rows
        self._piece_bytes = piece_bytes
        self._vocabulary = None if field == "hidden" else int(rows.shape[1])
        self._first_row = 0
        self._shared = pb.SampleRequest()  # The options that are the same in every range.
        self._per_row: dict[str, Sequence[Any]] = {}
        self._list_bytes: list[list[int]] = []  # For each option that has a list for each row.
        self._mask: _options.Mask | None = None
        self._words: Array | None = None  # The mask, fitted to the vocabulary.
        self._ranges: list[slice] = []
        self._replies: dict[int, pb.SampleResponse] = {}

        if len(given := [name for name in _ALLOWED_SETS if name in options]) > 1:
            raise InvalidArgumentError(f"sample: give only one of {' and '.join(given)}")
        # Every range and every retry must draw with the same seed, so we pick a missing one here.
        if "seed" not in options and "row_seeds" not in options:
            self._shared.seed = secrets.randbits(64)
            if "step" not in options:
                self._shared.step.append(0)
        for name, value in options.items():
            try:
                self._set(name, value)
                if name == "step":
                    self._check_steps(value, options)
            except InvalidArgumentError:
                raise
            except (AttributeError, OverflowError, TypeError, ValueError) as error:
                raise InvalidArgumentError(f"{name}: {error}") from None

    @property
    def uses_shape(self) -> bool:
        # Half of the last 64-bit word may lie past the vocabulary, and must then be left out.
        return self._mask is not None and self._mask.tokens_per_item == 64

    def _set(self, name: str, value: Any) -> None:
        if name == "seed":
            self._shared.seed = _options.seed_bits(value)
        elif name == "first_row":
            self._first_row = _options.check_first_row(value, len(self._rows))
        elif name == "logprobs":
            self._shared.logprobs = _options.integer(value)
        elif name == "skip_bad_rows":
            self._shared.skip_bad_rows = _options.plain(value)
        elif name in ("allowed_tokens", "allowed_bitmask"):
            self._mask = _options.parse_mask(name, value)
            if self._mask is not None:
                self._check_count(name, len(self._mask))
        else:
            values = _options.by_row(name, value, self._vocabulary)
            self._check_count(name, len(values))
            if name not in ("row_seeds", "step") and all(row is None for row in values):
                return
            entries = _options.entries(name, values)
            shared = len(entries) == 1 and name != "row_seeds"
            # Filling a message checks types and ranges before anything is sent.
            filled = self._shared if shared else pb.SampleRequest()
            getattr(filled, name).extend(entries)
            if not shared:
                self._per_row[name] = entries
                if name in _options.LIST_OPTIONS:
                    self._list_bytes.append([entry.ByteSize() for entry in entries])

    def _check_count(self, name: str, count: int) -> None:
        """Only we can check this: the server sees a range's share of the values."""
        allowed = {len(self._rows)} if name == "row_seeds" else {1, len(self._rows)}
        if count not in allowed:
            raise InvalidArgumentError(
                f"{name}: got {count} values for {len(self._rows)} rows; "
                f"expected {' or '.join(map(str, sorted(allowed)))}"
            )

    def _check_steps(self, value: Any, options: dict[str, Any]) -> None:
        """A row's step may be None only if the caller gave that row no seed."""
        steps = _options.numbers_by_row(value)
        if None in steps:
            seeds = _options.numbers_by_row(options.get("row_seeds", options.get("seed")))
            for row in range(len(self._rows)):
                if steps[row % len(steps)] is None and seeds[row % len(seeds)] is not None:
                    raise ValueError(f"row {row} has a seed, so it needs a step")

    def cut(self, weights_shape: Shape | None) -> list[slice]:
        rows = self._rows
        if weights_shape and weights_shape[1] != rows.shape[1]:
            raise InvalidArgumentError(
                f"sample: hidden is {list(rows.shape)} but weights is {list(weights_shape)}; "
                f"weights must be [V, {rows.shape[1]}]"
            )
        row_bytes = row_size(rows) + _LOGPROB_BYTES * max(self._shared.logprobs, 0)
        if self._mask is not None:
            self._words = self._mask.words(weights_shape[0] if weights_shape else self._vocabulary)
            row_bytes += row_size(self._words) if len(self._words) > 1 else 0
        if self._list_bytes and len(rows):
            sizes = row_bytes + np.sum(self._list_bytes, axis=0)
            self._ranges = cut_uneven(sizes, min(self._piece_bytes, _MAX_LIST_BYTES))
        else:
            self._ranges = cut(len(rows), row_bytes, self._piece_bytes)
        self._replies = {}
        return self._ranges

    def request(self, rows: slice, weights: str | None) -> Parts:
        request = pb.SampleRequest(weights=weights, first_row=self._first_row + rows.start)
        request.MergeFrom(self._shared)
        for name, entries in self._per_row.items():
            getattr(request, name).extend(entries[rows])
        tensors = {self._field: tensor(self._rows[rows])}
        if self._words is not None:
            words = self._words if len(self._words) == 1 else self._words[rows]
            header = pb.Tensor(dtype=pb.D_TYPE_I32, shape=words.shape)
            tensors["allowed_tokens"] = frame(header, data=[words.tobytes()])
        return frame(request, **tensors)

    def reply_bytes(self, rows: slice) -> int:
        return int(rows.stop - rows.start) * 8 * (1 + max(self._shared.logprobs, 0))

    def accept(self, rows: slice, reply: memoryview) -> None:
        self._replies[rows.start] = pb.SampleResponse.FromString(bytes(reply))

    def result(self, *, weights_are_resident: bool) -> SampleResult:
        replies = [self._replies[rows.start] for rows in self._ranges]
        logprobs = None
        if self._shared.HasField("logprobs"):
            logprobs = np.array([p for reply in replies for p in reply.logprobs], np.float32)
        bad_rows, reason = {}, ""
        for reply in replies:
            for bad in reply.bad_rows:
                # An empty reason repeats the one before.
                bad_rows[bad.row] = reason = bad.reason or reason
        return SampleResult(
            tokens=np.array([token for reply in replies for token in reply.tokens], np.int64),
            seed=self._shared.seed if self._shared.HasField("seed") else None,
            bad_rows=bad_rows,
            logprobs=logprobs,
            top_logprobs=[
                dict(zip(top.tokens, top.logprobs, strict=True))
                for reply in replies
                for top in reply.top_logprobs
            ],
            timings=[reply.timing for reply in replies],
            weights=replies[0].weights if weights_are_resident else None,
        )

"""What `sample`, `score` and `top` return, and how it is gathered from their ranges' replies.

A reply is copied into the result's arrays as it arrives and then dropped, so a call needs little
more memory than its result.
"""

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from warpline._arrays import Array
from warpline._errors import FailedPreconditionError
from warpline.v1 import warpline_pb2 as pb

T = TypeVar("T")

_MAX_LIST = 1024
_FEW = 32


@dataclass(frozen=True, eq=False)
class KeptSets:
    """For each row, the tokens that could have been drawn after every option.

    Attributes:
        counts: How many there are, however few are listed. 0 for a bad row.
        tokens: [..., kept]: the likeliest of them, best first, and then -1.
        logprobs: [..., kept]: their processed log-probabilities, and then -inf.
    """

    counts: NDArray[np.int64]
    tokens: NDArray[np.int64]
    logprobs: NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class SampleResult:
    """What `sample` drew.

    Attributes:
        tokens: One for each row; -1 for a row in `bad_rows`.
        seed: With the same `step` (0 if none was given), replays the call. None with `row_seeds`.
        bad_rows: Why `skip_bad_rows` passed over a row, by row number plus `first_row`.
        logprobs: Each token's log-probability, if `logprobs` or `logprobs_mode` was given.
        top_logprobs: For each row, the likeliest tokens with their log-probabilities, best first.
        timings: Where the server's time went, for each row range.
        weights: With `hidden` and resident weights, the id of those that answered.
        entropy: Each row's, in nats, whenever there are `logprobs`.
        kept: If `kept` was given.
    """

    tokens: NDArray[np.int64]
    seed: int | None
    bad_rows: dict[int, str]
    logprobs: NDArray[np.float32] | None
    top_logprobs: list[dict[int, float]]
    timings: list[pb.Timing]
    weights: str | None = None
    entropy: NDArray[np.float32] | None = None
    kept: KeptSets | None = None


@dataclass(frozen=True, eq=False)
class ScoreResult:
    """What `score` found. The attributes not listed here are as in SampleResult.

    Attributes:
        logprobs: Each given token's, in the input's leading shape. 0 for padding; NaN if bad.
        entropy: Each row's, in nats, in the same shape. NaN for a bad row.
    """

    logprobs: NDArray[np.float32]
    entropy: NDArray[np.float32]
    top_logprobs: list[dict[int, float]]
    kept: KeptSets | None
    bad_rows: dict[int, str]
    timings: list[pb.Timing]
    weights: str | None


@dataclass(frozen=True, eq=False)
class TopResult:
    """What `top` found. The attributes not listed here are as in SampleResult.

    Attributes:
        ids: [..., n]: rows of the weights, best first. A short list ends in -1s.
        scores: [..., n]: their logits, and -inf where the id is -1.
    """

    ids: NDArray[np.int64]
    scores: NDArray[np.float32]
    bad_rows: dict[int, str]
    timings: list[pb.Timing]
    weights: str | None


def timing_of(reply: Any) -> pb.Timing:
    """A copy. The original would keep its whole message in memory, with the rest of its bundle."""
    timing = pb.Timing()
    timing.CopyFrom(reply.timing)
    return timing


def list_places(asked: int) -> int:
    """The places to set aside for a list. The server refuses a size that this changes."""
    return min(max(asked, 0), _MAX_LIST)


def _fill_lists(ids: Array, values: Array, lists: Sequence[Any], fields: tuple[str, str]) -> None:
    """Copies a message for each row into the rows of `ids` and `values`, and pads short ones."""
    if not (lists := list(lists)):
        return
    ids_of, values_of = map(operator.attrgetter, fields)
    # Protobuf joins the repeated fields of messages that are parsed as one, far faster than we can.
    kind = type(lists[0])
    joined = kind.FromString(b"".join(map(kind.SerializeToString, lists)))
    filled: Any = slice(None)
    if len(ids_of(joined)) != ids.size:
        lengths = np.fromiter(map(len, map(ids_of, lists)), np.int64, len(lists))
        filled = (np.arange(ids.shape[1]) < lengths[:, None]).reshape(-1)
        ids.fill(-1)
        values.fill(-np.inf)
    ids.reshape(-1)[filled] = ids_of(joined)
    values.reshape(-1)[filled] = values_of(joined)


class Gathered:
    """One call's results so far. Threads may add different ranges at once, and a range again."""

    def __init__(self, request: Any, leading: tuple[int, ...]) -> None:
        """`request` has the options that all the ranges share."""
        self._request = request
        self._leading = leading
        # The parts of the replies that do not go into arrays, by each range's first row.
        self._timings: dict[int, pb.Timing] = {}
        self._bad_rows: dict[int, dict[int, str]] = {}
        self._top_logprobs: dict[int, list[dict[int, float]]] = {}
        self._weights = ""
        self._numbers: dict[str, Array] = {}  # The reply's fields that have a number for each row.
        self._lists: dict[str, Array] = {}  # Top's lists, or the kept sets.
        rows = math.prod(leading)
        places = None
        if isinstance(request, pb.TopRequest):
            places = request.n
        else:
            is_sample = isinstance(request, pb.SampleRequest)
            if is_sample:
                self._numbers["tokens"] = np.empty(rows, np.int64)
            if not is_sample or request.logprobs_mode or request.HasField("logprobs"):
                self._numbers["logprobs"] = np.empty(rows, np.float32)
                self._numbers["entropy"] = np.empty(rows, np.float32)
            if request.HasField("kept"):
                places = request.kept
                self._lists["counts"] = np.empty(rows, np.int64)
        if places is not None:
            self._lists["ids"] = np.empty((rows, list_places(places)), np.int64)
            self._lists["values"] = np.empty((rows, list_places(places)), np.float32)

    def add(self, rows: slice, reply: Any) -> None:
        for field, array in self._numbers.items():
            values = self._for_each_row(reply, field, rows)
            # NumPy takes a long field whole, but is slow to start on one.
            array[rows] = values[:] if len(values) < _FEW else values
        if isinstance(reply, pb.TopResponse):
            self._add_lists(rows, reply.rows, ("ids", "scores"))
        else:
            if self._lists:
                kept = list(self._for_each_row(reply, "kept", rows))
                self._lists["counts"][rows] = [one.count for one in kept]
                self._add_lists(rows, kept, ("tokens", "logprobs"))
            if self._request.logprobs:
                # Slicing makes a list in one step, which is quicker than iterating.
                pairs = (zip(t.tokens[:], t.logprobs[:], strict=True) for t in reply.top_logprobs)
                self._top_logprobs[rows.start] = list(map(dict, pairs))
        if reply.bad_rows:
            bad_rows, reason = {}, ""
            for bad in reply.bad_rows:
                # An empty reason repeats the one before.
                bad_rows[bad.row] = reason = bad.reason or reason
            self._bad_rows[rows.start] = bad_rows
        self._timings[rows.start] = timing_of(reply)
        self._weights = reply.weights

    @staticmethod
    def _for_each_row(reply: Any, field: str, rows: slice) -> Any:
        if len(values := getattr(reply, field)) != rows.stop - rows.start:
            raise FailedPreconditionError(
                f"{field}: the server did not return it, so it is older than this client"
            )
        return values

    def _add_lists(self, rows: slice, lists: Sequence[Any], fields: tuple[str, str]) -> None:
        _fill_lists(self._lists["ids"][rows], self._lists["values"][rows], lists, fields)

    def result(self, *, weights_are_resident: bool) -> Any:
        """The SampleResult, ScoreResult or TopResult, once every range has been added."""
        timings = _in_order(self._timings)
        weights = self._weights if weights_are_resident else None
        bad_rows: dict[int, str] = {}
        for part in _in_order(self._bad_rows):
            bad_rows |= part
        numbers, lists = self._numbers, self._lists
        if len(self._leading) > 1:
            numbers, lists = self._unflatten(numbers), self._unflatten(lists)
        if isinstance(request := self._request, pb.TopRequest):
            return TopResult(lists["ids"], lists["values"], bad_rows, timings, weights)

        top = list(itertools.chain.from_iterable(_in_order(self._top_logprobs)))
        kept = KeptSets(lists["counts"], lists["ids"], lists["values"]) if lists else None
        if isinstance(request, pb.ScoreRequest):
            logprobs, entropy = numbers["logprobs"], numbers["entropy"]
            return ScoreResult(logprobs, entropy, top, kept, bad_rows, timings, weights)
        return SampleResult(
            tokens=numbers["tokens"],
            seed=request.seed if request.HasField("seed") else None,
            bad_rows=bad_rows,
            logprobs=numbers.get("logprobs"),
            top_logprobs=top,
            timings=timings,
            weights=weights,
            entropy=numbers.get("entropy"),
            kept=kept,
        )

    def _unflatten(self, arrays: dict[str, Array]) -> dict[str, Array]:
        return {name: one.reshape(self._leading + one.shape[1:]) for name, one in arrays.items()}


def _in_order(by_first_row: dict[int, T]) -> list[T]:
    if len(by_first_row) < 2:
        return list(by_first_row.values())
    return [by_first_row[first] for first in sorted(by_first_row)]

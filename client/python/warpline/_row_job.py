"""Makes the requests of `sample`, `score` and `top`, whose messages share their field names."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from warpline import _options
from warpline._arrays import MAX_RANGE_ROWS, Array, Rows, cut, cut_uneven, row_size, tensor
from warpline._errors import InvalidArgumentError
from warpline._job import Shape
from warpline._masks import Mask, parse_mask
from warpline._pool import Pool
from warpline._results import Gathered, list_places
from warpline._shared.loan import Loan, is_in_place, most_shared_rows
from warpline._wire import Parts, delimited, frame
from warpline.v1 import warpline_pb2 as pb

RowKind = Literal["sample", "score", "top"]

_REQUESTS: dict[str, Any] = {
    "sample": pb.SampleRequest,
    "score": pb.ScoreRequest,
    "top": pb.TopRequest,
}
_ALLOWED_SETS = ("allowed_tokens", "allowed_ids", "allowed_bitmask")
# The options that say how long a list the reply has for each row.
_LIST_SIZES = ("logprobs", "kept", "n")

# What the server counts against its memory for each entry of such a list.
_ENTRY_BYTES = 32
# On the wire an entry takes up to 7 bytes, so this keeps a reply under gRPC's usual 4 MiB.
_MAX_REPLY_BYTES = 500_000 * _ENTRY_BYTES
# Half of what the server takes in one message, apart from tensors.
_MAX_LIST_BYTES = 16 << 20


class RowJob:
    def __init__(
        self, kind: RowKind, field: str, rows: Rows, options: dict[str, Any], pool: Pool
    ) -> None:
        """`field` is the input's name in the request. `options` are the method's, if not None."""
        self.kind = kind
        self.row_count = rows.shape[0]
        self._request_type = _REQUESTS[kind]
        self._field = field
        self._rows = rows
        self._leading = rows.leading or (1,)
        self._piece_bytes = pool.piece_bytes
        self.may_share, self.must_share = pool.would_share(self.row_count * rows.row_bytes), False
        self._vocabulary = None if field == "hidden" else rows.shape[1]
        self._first_row = 0
        self._entries = 0  # In each row's lists in the reply.
        self._shared = self._request_type()  # The options that are the same in every range.
        self._per_row: dict[str, Sequence[Any] | Array] = {}
        # For each option that takes lists: its serialized field for each row, or one for all.
        self._lists: list[list[bytes]] = []
        self._mask: Mask | None = None
        self._words: Array | None = None  # The mask, fitted to the vocabulary.
        self._bias_width: int | None = None  # Of a logit_bias that has a value for each token.
        self.gathered: Gathered

        if len(options.keys() & _ALLOWED_SETS) > 1:
            given = [name for name in _ALLOWED_SETS if name in options]
            raise InvalidArgumentError(f"{kind}: give only one of {' and '.join(given)}")
        # Every range and every retry must draw with the same seed, so we pick a missing one here.
        if kind == "sample" and "seed" not in options and "row_seeds" not in options:
            self._shared.seed = _options.fresh_seed()
            if "step" not in options:
                self._shared.step.append(0)
        for name, value in options.items():
            try:
                # The usual case. The general way would be a large part of a small call's work.
                if type(value) in _options.ONE_NUMBER.get(name, ()) and value >= 0:
                    getattr(self._shared, name).append(value)
                    continue
                self._set(name, value)
                if name == "step":
                    self._check_steps(value, options)
            except InvalidArgumentError:
                raise
            except (AttributeError, OverflowError, TypeError, ValueError) as error:
                raise InvalidArgumentError(f"{name}: {error}") from None

    @property
    def uses_shape(self) -> bool:
        # The server sees a mask as 32-bit words, and a dense bias as the ids that it changes.
        words_fit = self._mask is None or self._mask.tokens_per_item == 32
        return not words_fit or self._bias_width is not None

    @property
    def needs_shape(self) -> bool:
        return self.uses_shape

    def _set(self, name: str, value: Any) -> None:
        if name == "seed":
            self._shared.seed = _options.seed_bits(value)
        elif name == "first_row":
            self._first_row = _options.check_first_row(value, self.row_count)
        elif name in _LIST_SIZES:
            setattr(self._shared, name, size := _options.list_size(value))
            self._entries += list_places(size)
        elif name == "logprobs_mode":
            self._shared.logprobs_mode = _options.logprobs_mode(value)
        elif name == "skip_bad_rows":
            self._shared.skip_bad_rows = _options.plain(value)
        elif name == "tokens":
            self._per_row[name] = _options.scored_tokens(value, self._rows.leading)
        else:
            if len(self._leading) > 1:
                value = _options.flatten(name, value, self._leading)
            self._set_for_rows(name, value)

    def _set_for_rows(self, name: str, value: Any) -> None:
        """For the options that take one value, or one for each row."""
        if name in ("allowed_tokens", "allowed_bitmask"):
            self._mask = parse_mask(name, value)
            if self._mask is not None:
                self._check_count(name, len(self._mask))
            return
        if (numbers := _options.ready_numbers(name, value)) is not None:
            self._check_count(name, len(numbers))
            self._per_row[name] = numbers
            return
        values = _options.by_row(name, value)
        if name == "logit_bias" and values and isinstance(values[0], np.ndarray):
            self._bias_width = len(values[0])
        self._check_count(name, len(values))
        if name not in ("row_seeds", "step") and all(row is None for row in values):
            return
        if name in _options.LIST_OPTIONS:
            kind, lists = self._request_type, _options.list_entries(name, values)
            self._lists.append([b"".join(delimited(kind, name, [one])) for one in lists])
            return
        entries = _options.entries(name, values)
        shared = len(entries) == 1 and name != "row_seeds"
        # Filling a message checks types and ranges before anything is sent.
        filled = self._shared if shared else self._request_type()
        getattr(filled, name).extend(entries)
        if not shared:
            self._per_row[name] = entries

    def _check_count(self, name: str, count: int) -> None:
        """Only we can check this: the server sees a range's share of the values."""
        if count == self.row_count or (count == 1 and name != "row_seeds"):
            return
        allowed = {self.row_count} if name == "row_seeds" else {1, self.row_count}
        message = (
            f"{name}: got {count} values for {self.row_count} rows; "
            f"expected {' or '.join(map(str, sorted(allowed)))}"
        )
        if len(self._leading) > 1:
            message += (
                f", or an array whose shape begins with {list(self._leading)}, "
                "where a 1 in place of a size repeats the value"
            )
        raise InvalidArgumentError(message)

    def _check_steps(self, value: Any, options: dict[str, Any]) -> None:
        """A row's step may be None only if the caller gave that row no seed."""
        if isinstance(self._per_row.get("step"), np.ndarray):
            return
        steps = _options.numbers_by_row(value)
        if None in steps:
            seeds = _options.numbers_by_row(options.get("row_seeds", options.get("seed")))
            for row in range(self.row_count):
                if steps[row % len(steps)] is None and seeds[row % len(seeds)] is not None:
                    raise ValueError(f"row {row} has a seed, so it needs a step")

    def cut(self, weights_shape: Shape | None) -> list[slice]:
        depth = self._rows.shape[1]
        if weights_shape and weights_shape[1] != depth:
            raise InvalidArgumentError(
                f"{self.kind}: hidden is {[*self._leading, depth]} but weights is "
                f"{list(weights_shape)}; weights must be [V, {depth}]"
            )
        row_bytes = _ENTRY_BYTES * self._entries
        vocabulary = weights_shape[0] if weights_shape else self._vocabulary
        if vocabulary is not None and self._bias_width not in (None, vocabulary):
            raise InvalidArgumentError(
                f"logit_bias: got {self._bias_width} values a row; expected a float for each "
                f"token, which is {vocabulary}, or a dict from id to value"
            )
        if self._mask is not None:
            self._words = self._mask.words(vocabulary)
            row_bytes += row_size(self._words) if len(self._words) > 1 else 0
        self.gathered = Gathered(self._shared, self._leading)
        room = min(self._piece_bytes, _MAX_REPLY_BYTES) if self._entries else self._piece_bytes
        list_bytes = [list(map(len, fields)) for fields in self._lists if len(fields) > 1]
        most_rows = MAX_RANGE_ROWS
        self.must_share = self.may_share
        if self.must_share:
            copied = 0 if is_in_place(self._rows.array) else self._rows.row_bytes
            most_rows = most_shared_rows(self._rows.row_bytes, copied, self._piece_bytes)
        else:
            row_bytes += self._rows.row_bytes
        if list_bytes:
            sizes = row_bytes + np.sum(list_bytes, axis=0)
            return cut_uneven(sizes, min(self._piece_bytes, _MAX_LIST_BYTES), most_rows)
        return cut(self.row_count, row_bytes, room, most_rows)

    def request(self, rows: slice, weights: str | None, loan: Loan | None = None) -> Parts:
        # Serialized messages that follow each other are read as one.
        kind = self._request_type
        parts: Parts = [self._shared.SerializeToString()]
        if self._per_row or self._first_row or rows.start:
            own = kind(first_row=self._first_row + rows.start)
            for name, entries in self._per_row.items():
                getattr(own, name).extend(_options.plain(entries[rows]))
            parts.append(own.SerializeToString())
        for fields in self._lists:
            parts += fields if len(fields) == 1 else fields[rows]
        if weights is not None:
            parts += delimited(kind, "weights", [weights.encode()])
        if self._words is not None:
            words = self._words_of(rows)
            # A loan copies floats bit for bit, and knows no other type.
            shared = loan.lend(words.view("<f4")) if loan else None
            header = pb.Tensor(dtype=pb.D_TYPE_I32, shape=words.shape, shared=shared)
            mask = frame(header) if shared else frame(header, data=[words.tobytes()])
            parts += delimited(kind, "allowed_tokens", mask)
        describe = loan.tensor if loan else tensor
        return parts + delimited(kind, self._field, describe(self._rows[rows]))

    def payload_bytes(self, rows: slice) -> int:
        size = int(rows.stop - rows.start) * (self._rows.row_bytes + 8 * self._entries)
        if self._words is not None:
            size += self._words_of(rows).nbytes
        for fields in self._lists:
            size += sum(map(len, fields if len(fields) == 1 else fields[rows]))
        return size

    def _words_of(self, rows: slice) -> Array:
        assert self._words is not None
        return self._words if len(self._words) == 1 else self._words[rows]

    def accept(self, rows: slice, response: pb.RunResponse, data: memoryview | None) -> None:
        self.gathered.add(rows, getattr(response, self.kind))

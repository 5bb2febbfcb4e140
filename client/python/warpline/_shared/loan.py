"""The shared memory that one request lends to the server, and how it is taken back."""

import math
import time
from collections.abc import Awaitable, Callable, Sequence

import numpy as np

from warpline._arrays import MAX_RANGE_ROWS, NUMPY_TYPES, Array, tensor, type_of
from warpline._call import Call
from warpline._errors import (
    Error,
    FailedPreconditionError,
    ResourceExhaustedError,
    UnavailableError,
)
from warpline._replies import Reply
from warpline._shared.memory import Memfd, Region, locate
from warpline._shared.regions import Regions
from warpline._wire import Parts
from warpline.v1 import warpline_pb2 as pb

# A smaller payload is quicker to send than to lend.
MIN_SHARED_BYTES = 64 << 10
# A range costs Python the same whatever its size, so those that are only copied are larger.
_POOLED_PIECES = 4
# The most that a request uses in place, in and out together. The server spreads it over its lanes.
_MAX_IN_PLACE_BYTES = 128 << 20
_MAX_IN_PLACE_ROWS = 1 << 16
# How long a call waits for the server to add a region, before it sends the bytes instead.
_ADD_SECONDS = 2.0
_POOL_POLL = 0.002


class CannotShare(Exception):
    """A range that is too large to send cannot be shared after all. The call must be cut anew."""


def _in_place(array: Array) -> tuple[Region, Memfd, int, int] | None:
    """The region, file, offset and size, if a server could use an array of floats where it is."""
    if (found := locate(array)) and array.dtype in NUMPY_TYPES.values() and array.flags.aligned:
        region, offset = found
        if memfd := region.memfd:
            return region, memfd, offset, array.nbytes
    return None


def is_in_place(array: Array) -> bool:
    return _in_place(array) is not None


def ready_in_place(regions: Regions, rows: Array) -> tuple[int, int] | None:
    """The region's number and the offset, if one request can read all the rows there right now.

    That needs no loan, since a late read does no harm to the user's own array.
    """
    if MIN_SHARED_BYTES <= rows.nbytes <= _MAX_IN_PLACE_BYTES and (place := _in_place(rows)):
        _, memfd, offset, _ = place
        if regions.offer(memfd).accepted:
            return memfd.number, offset
    return None


def most_shared_rows(row_bytes: int, copied_row_bytes: int, piece_bytes: int) -> int:
    """How many rows a range may have, given all of a row's bytes and the largest part to copy."""
    most = _MAX_IN_PLACE_BYTES // max(row_bytes, 1)
    if copied_row_bytes:
        most = min(most, _POOLED_PIECES * piece_bytes // copied_row_bytes, MAX_RANGE_ROWS)
    return min(max(most, 1), _MAX_IN_PLACE_ROWS)


class _PoolIsFull(Exception):
    """A range that is too large to send must wait for others to end."""


class Loan:
    """Used by one attempt at one request. Its `with` block ends when the request has."""

    def __init__(self, regions: Regions, most_to_copy: float) -> None:
        # Where a result will be, if memory was lent for it. Empty if that was the user's array.
        self.result: memoryview | None = None
        self._regions = regions
        self._most_to_copy = most_to_copy
        self._memfds: list[Memfd] = []
        self._borrowed: list[Region] = []
        self._copies: list[tuple[Array, Array]] = []  # To and from.
        self._written: tuple[Region, Memfd, int, int] | None = None  # In the user's array.
        self._is_lent = False

    def __enter__(self) -> "Loan":
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        is_answered = error is None or (
            isinstance(error, Error)
            and error._is_last_reply
            and not isinstance(error, UnavailableError)
        )
        # Otherwise the server may yet read or write the memory.
        is_ours = is_answered or not self._is_lent
        if self._written and not is_ours:
            region, memfd, offset, size = self._written
            region.take_back(memfd, offset, size)
        for region in self._borrowed:
            self._regions.give_back(region, reusable=is_ours)
        # A traceback may keep this object for long.
        self._memfds, self._borrowed, self._copies = [], [], []
        self.result = self._written = None

    def tensor(self, rows: Array) -> Parts:
        """A matrix as a serialized Tensor, whose elements are lent if they can be."""
        if (shared := self.lend(rows)) is None:
            return tensor(rows)
        return [pb.Tensor(dtype=type_of(rows), shape=rows.shape, shared=shared).SerializeToString()]

    def lend(self, rows: Array) -> pb.SharedBytes | None:
        """Where the server will find a matrix's elements. None if they must be sent."""
        if rows.nbytes < MIN_SHARED_BYTES:
            return None
        if place := _in_place(rows):
            return self._describe(*place[1:])
        if (region := self._borrow(rows.nbytes)) is None or region.memfd is None:
            return None
        copy = np.frombuffer(region, NUMPY_TYPES[type_of(rows)], rows.size).reshape(rows.shape)
        self._copies.append((copy, rows))
        return self._describe(region.memfd, 0, rows.nbytes)

    def lend_for_result(self, size: int, out: Array | None) -> pb.SharedBytes | None:
        """Where the server is to put a result of `size` bytes: in `out`, or else in `result`."""
        if size < MIN_SHARED_BYTES:
            return None
        if out is not None and (place := _in_place(out)):
            self._written, self.result = place, memoryview(b"")
            return self._describe(*place[1:])
        if (region := self._borrow(size)) is None or region.memfd is None:
            return None
        self.result = memoryview(region)[:size]
        return self._describe(region.memfd, 0, size)

    def _borrow(self, size: int) -> Region | None:
        if size > self._most_to_copy:
            raise CannotShare
        if (region := self._regions.borrow(size)) is not None:
            self._borrowed.append(region)
        elif self._most_to_copy != math.inf:
            raise _PoolIsFull
        return region

    def _describe(self, memfd: Memfd, offset: int, size: int) -> pb.SharedBytes:
        self._memfds.append(memfd)
        return pb.SharedBytes(region=memfd.number, offset=offset, length=size)

    @property
    def is_empty(self) -> bool:
        return not self._memfds

    async def hand_over(self, call: Call) -> bool:
        """Gets the memory ready for the server. False if the server does not take it."""
        for offer in [self._regions.offer(memfd) for memfd in self._memfds]:
            if not offer.accepted:
                await call.wait(offer.outcome, offer.made_at + _ADD_SECONDS - time.monotonic())
                if not offer.accepted:
                    return False
        for to, rows in self._copies:
            await call.runtime.compute(rows.nbytes, np.copyto, to, rows)
        self._is_lent = True
        return True

    @property
    def was_taken_back(self) -> bool:
        """Whether another request's failure has cut the user's array off from the server."""
        return self._written is not None and self._written[0].memfd is not self._written[1]


async def ask_with_loan(
    call: Call,
    regions: Regions,
    build: Callable[[Loan], Parts],
    ask: Callable[[Parts], Awaitable[Sequence[Reply]]],
    accept: Callable[[pb.RunResponse, memoryview | None], None],
    *,
    must_share: bool = False,
) -> bool:
    """Makes a request whose payloads are in shared memory. False if they must be sent instead.

    With `must_share` they cannot be, so this raises CannotShare.
    """
    most_to_copy = _POOLED_PIECES * call.pool.piece_bytes if must_share else math.inf
    tries = 2 if regions.may_exist else 0
    while tries:
        tries, connection = tries - 1, regions.connection
        try:
            with Loan(regions, most_to_copy) as loan:
                request = build(loan)
                if loan.is_empty:
                    return False
                if not await loan.hand_over(call):
                    break
                replies = await ask(request)
                if loan.was_taken_back:
                    continue
                for response, data in replies:
                    data = data if loan.result is None else loan.result
                    await call.runtime.compute(len(data or b""), accept, response, data)
                return True
        except _PoolIsFull:
            if not regions.is_lending:
                break
            tries += 1
            await call.sleep(_POOL_POLL, "the client's pool of shared memory is in use")
        except FailedPreconditionError as error:
            if not error._is_last_reply:
                raise
            regions.start_over(connection)
        except ResourceExhaustedError as error:
            if error.retryable or not must_share:
                raise
            break  # This server's limits call for smaller ranges.
    if must_share:
        raise CannotShare
    return False

"""What an operation gives the dispatcher, and the ways to send one of its row ranges."""

import contextlib
import functools
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Literal, Protocol

from warpline._call import Call
from warpline._channel import SOCKET_ROOM, Route
from warpline._direct.line import Line
from warpline._direct.lines import Group
from warpline._replies import Reply, error_of
from warpline._rpc import unary
from warpline._shared.loan import MIN_SHARED_BYTES, Loan, ask_with_loan
from warpline._stream import Stream
from warpline._wire import Parts, prefix
from warpline.v1 import warpline_pb2 as pb

Shape = tuple[int, ...]

# A request with more than this, either way, would hold up the small ones on their line.
SMALL_BYTES = 64 << 10
_MOST_LOST_LINES = 2  # The request itself may be what ends them.


class Job(Protocol):
    """An operation on rows. Its ranges may run in any order, on any thread, and more than once."""

    may_share: bool  # Whether `cut` may count on shared memory.
    must_share: bool  # Whether it last did. Its ranges may then be too large to send.

    @property
    def kind(self) -> Literal["sample", "score", "top", "gemm"]:
        """The field of RunRequest."""

    @property
    def row_count(self) -> int: ...

    @property
    def uses_shape(self) -> bool:
        """Whether a wrong idea of the weights' shape could make the server refuse a request."""

    @property
    def needs_shape(self) -> bool:
        """Whether the job has checks that only `cut` can make, and only given the shape."""

    def cut(self, weights_shape: Shape | None) -> Sequence[slice]:
        """Checks the job against the shape, if known, and forgets any replies so far."""

    def request(self, rows: slice, weights: str | None, loan: Loan | None = None) -> Parts: ...

    def payload_bytes(self, rows: slice) -> int:
        """About how large these rows' operands, options and results are, together."""

    def accept(self, rows: slice, response: pb.RunResponse, data: memoryview | None) -> None:
        """`data` has a GEMM's result if `response` does not. It is empty if that is in place."""


def _priority(job: Job, rows: slice) -> pb.Priority:
    is_whole = rows.stop - rows.start == job.row_count
    return pb.PRIORITY_INTERACTIVE if is_whole else pb.PRIORITY_BACKGROUND


async def _run_shared(
    call: Call,
    job: Job,
    rows: slice,
    weights: str | None,
    ask: Callable[[Parts], Awaitable[Sequence[Reply]]],
) -> bool:
    """Runs the rows through shared memory. False if they must be sent instead."""
    if not (regions := call.pool.regions) or job.payload_bytes(rows) < MIN_SHARED_BYTES:
        return False
    build = functools.partial(job.request, rows, weights)
    accept = functools.partial(job.accept, rows)
    return await ask_with_loan(call, regions, build, ask, accept, must_share=job.must_share)


async def run_on_stream(stream: Stream, job: Job, rows: slice, weights: str | None) -> None:
    ask = functools.partial(
        stream.ask, job.kind, size=job.payload_bytes(rows), priority=_priority(job, rows)
    )
    if not await _run_shared(stream.call, job, rows, weights, ask):
        for reply in await ask(job.request(rows, weights)):
            job.accept(rows, *reply)


class Carrier:
    """Takes one worker's ranges along a route. If they need a stream, one serves them all."""

    def __init__(self, call: Call, route: Route) -> None:
        self.route = route
        self._call = call
        self._stream: Stream | None = None

    async def run_on_stream(self, job: Job, rows: slice, weights: str | None) -> None:
        self._stream = self._stream or Stream(self._call, self.route)
        try:
            await run_on_stream(self._stream, job, rows, weights)
        except BaseException:
            await self.aclose()
            raise

    async def aclose(self) -> None:
        stream, self._stream = self._stream, None
        if stream:
            await stream.close(gracefully=False)


@contextlib.asynccontextmanager
async def carriers_for(call: Call, ranges: int) -> AsyncIterator[list[Carrier]]:
    carriers = [Carrier(call, route) for route in call.pool.routes_for(ranges)]
    try:
        yield carriers
    finally:
        for carrier in carriers:
            await carrier.aclose()


class LineLost(Exception):
    """A request's line ended first. That says nothing about the server, so it is no retry."""


async def run_anywhere(
    call: Call, carrier: Carrier | None, job: Job, rows: slice, weights: str | None
) -> None:
    """Runs the rows on the next replica. A call's only range needs no `carrier`."""
    pool, priority = call.pool, _priority(job, rows)
    is_small = job.payload_bytes(rows) < SMALL_BYTES
    if carrier and pool.credentials and job.kind == "gemm":
        # Python decrypts 16 KiB at a time, so gRPC's threads read many large replies sooner.
        return await carrier.run_on_stream(job, rows, weights)
    if carrier:
        group = pool.lines.large[carrier.route.index]
    else:
        group = pool.lines.small if is_small else pool.lines.idle_group()
    line, lost = group.pick() or await open_line(call, group), 0
    while line:
        try:
            if not is_small:
                ask = functools.partial(ask_line, call, line, job.kind, priority)
                if await _run_shared(call, job, rows, weights, ask):
                    return
            request = job.request(rows, weights)
            for reply in await ask_line(call, line, job.kind, priority, request):
                job.accept(rows, *reply)
            return
        except LineLost:
            lost += 1
            line = group.pick() if lost < _MOST_LOST_LINES else None

    if carrier:
        return await carrier.run_on_stream(job, rows, weights)
    route = pool.next_route()
    if is_small and job.kind != "gemm":
        request = job.request(rows, weights)
        if sum(map(len, request)) <= SOCKET_ROOM:  # An RPC of its own is then the quickest.
            body = await unary(call, route, job.kind.capitalize(), request)
            message = prefix(pb.RunResponse, job.kind, len(body)) + body
            return job.accept(rows, pb.RunResponse.FromString(message), None)
    async with Stream(call, route) as stream:
        await run_on_stream(stream, job, rows, weights)


async def open_line(call: Call, group: Group) -> Line | None:
    if (seconds := call.pool.lines.open(group)) > 0:
        await call.wait(group.opened, seconds)
    return group.pick()


async def ask_line(
    call: Call, line: Line, kind: str, priority: pb.Priority, request: Parts
) -> Sequence[Reply]:
    if (replies := await line.ask(call, kind, request, sum(map(len, request)), priority)) is None:
        raise LineLost
    call.pool.heard_at = time.monotonic()
    if (last := replies[-1][0]).HasField("error"):
        raise error_of(last)
    return replies

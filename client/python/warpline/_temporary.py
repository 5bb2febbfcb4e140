"""Runs a job on a one-off operand, which each replica that takes part keeps as a temporary."""

import contextlib
import functools
import time
from collections.abc import Awaitable, Callable, Sequence

from warpline._arrays import Array, payload, row_size
from warpline._call import Backoff, Call
from warpline._direct.line import Line
from warpline._errors import Error, NotFoundError, UnavailableError, should_retry
from warpline._job import (
    Carrier,
    Job,
    LineLost,
    ask_line,
    carriers_for,
    open_line,
    run_anywhere,
    run_on_stream,
)
from warpline._replies import Reply
from warpline._shared.loan import Loan, ask_with_loan
from warpline._stream import Stream
from warpline._weights import Source
from warpline._wire import Parts, frame
from warpline.v1 import warpline_pb2 as pb

Ask = Callable[[Parts], Awaitable[Sequence[Reply]]]

# A line takes a slow link for a dead one, and the whole operand would then be sent again. So the
# link must carry a piece for every connection within this time.
_QUICK_PIECE_SECONDS = 0.25
_OPERANDS_AFTER_FAILURE = 100


async def run_with_temporary(call: Call, job: Job, source: Source) -> None:
    """When a replica or its temporary is lost, starts over with the ranges that are left."""
    left = {rows.start: rows for rows in job.cut(source.shape)}
    if call.pool.operands_before_lines <= 0:
        await _try_on_lines(call, job, source, left)
    backoff = Backoff(call)
    while left:
        before = len(left)
        try:
            await _run_round(call, job, source, left)
        except Error as error:
            if len(left) < before:
                backoff = Backoff(call)
            # Here NOT_FOUND means that the stream which owned a temporary has ended.
            lost = isinstance(error, NotFoundError)
            await backoff.pause_or_raise(UnavailableError(str(error)) if lost else error)


async def _create(stream: Stream, source: Source) -> str:
    created = await stream.ask_for_weights("create_temporary", frame(source.header()))
    stream.own("drop_temporary", created.id)
    return created.id


async def _write(call: Call, ask: Ask, temporary: str, matrix: Array, rows: slice) -> None:
    def build(loan: Loan | None) -> Parts:
        shared = loan.lend(matrix[rows]) if loan else None
        write = pb.WriteTemporary(id=temporary, offset=rows.start * row_size(matrix), shared=shared)
        return frame(write) if shared else frame(write, data=[payload(matrix[rows])])

    regions = call.pool.regions
    if not (regions and await ask_with_loan(call, regions, build, ask, lambda *_: None)):
        await ask(build(None))


async def _try_on_lines(call: Call, job: Job, source: Source, left: dict[int, slice]) -> None:
    """Lines are far quicker than streams, but cannot tell which replica they lead to.

    So this only expects them all to reach the temporary's. If they do not, ranges stay in `left`.
    """
    pool, pieces = call.pool, source.ranges(call.pool.piece_bytes)
    lines: dict[Carrier, Line] = {}

    async def write(carrier: Carrier, rows: slice) -> None:
        line = lines[carrier]
        ask = functools.partial(ask_line, call, line, "write_temporary", pb.PRIORITY_UNSPECIFIED)
        await _write(call, ask, temporary, source.matrix, rows)

    async def compute(carrier: Carrier, rows: slice) -> None:
        await run_anywhere(call, carrier, job, rows, temporary)
        del left[rows.start]

    try:
        async with carriers_for(call, max(len(left), len(pieces))) as carriers:
            for carrier in carriers:
                group = pool.lines.large[carrier.route.index]
                line = group.pick() or await open_line(call, group)
                if not line or group.has_several_addresses:
                    return
                lines[carrier] = line
            async with Stream(call, carriers[0].route) as owner:
                temporary = await _create(owner, source)
                for tasks, work in [(pieces, write), (list(left.values()), compute)]:
                    await call.spread(tasks, [functools.partial(work, one) for one in carriers])
    except (LineLost, NotFoundError):
        pool.operands_before_lines = _OPERANDS_AFTER_FAILURE
    except Error as error:
        if not should_retry(error):
            raise


async def _run_round(call: Call, job: Job, source: Source, left: dict[int, slice]) -> None:
    """Sends the operand once to each replica, over all the streams that reached it."""
    pieces = source.ranges(call.pool.piece_bytes)

    async def write(share: tuple[Stream, str, list[slice]]) -> None:
        stream, temporary, ranges = share
        ask = functools.partial(stream.ask, "write_temporary")
        for rows in ranges:
            await _write(call, ask, temporary, source.matrix, rows)

    async def compute(stream: Stream, temporary: str, rows: slice) -> None:
        await run_on_stream(stream, job, rows, temporary)
        del left[rows.start]

    async with contextlib.AsyncExitStack() as stack:
        routes = call.pool.routes_for(max(len(left), len(pieces)))
        streams = [await stack.enter_async_context(Stream(call, route)) for route in routes]
        replicas: dict[str, list[Stream]] = {}
        for stream in streams:
            replicas.setdefault(await stream.replica(), []).append(stream)

        # A replica that would get no range does not need the operand.
        temporaries = {}
        for group in sorted(replicas.values(), key=len, reverse=True)[: len(left)]:
            temporaries[await _create(group[0], source)] = group
        shares = [
            (stream, temporary, pieces[index :: len(group)])
            for temporary, group in temporaries.items()
            for index, stream in enumerate(group)
        ]
        began = time.monotonic()
        await call.spread(shares, [write] * len(shares))
        quick = _QUICK_PIECE_SECONDS * len(pieces) / call.pool.connections
        if len(pieces) > 1 and len(replicas) == 1 and time.monotonic() - began < quick:
            call.pool.operands_before_lines -= 1
        workers = [functools.partial(compute, stream, temporary) for stream, temporary, _ in shares]
        await call.spread(list(left.values()), workers)

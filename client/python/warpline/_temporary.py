"""Runs a job on a one-off operand, which each replica that takes part keeps as a temporary."""

import contextlib
import functools

from warpline._arrays import Array, payload, row_size
from warpline._call import Backoff, Call
from warpline._errors import Error, NotFoundError, UnavailableError
from warpline._job import Job, run_on_stream
from warpline._shared.loan import Loan, ask_with_loan
from warpline._stream import Stream
from warpline._weights import Source
from warpline._wire import Parts, frame
from warpline.v1 import warpline_pb2 as pb


async def run_with_temporary(call: Call, job: Job, source: Source) -> None:
    """When a replica or its temporary is lost, starts over with the ranges that are left."""
    left = {rows.start: rows for rows in job.cut(source.shape)}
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


async def _write(stream: Stream, temporary: str, matrix: Array, rows: slice) -> None:
    def build(loan: Loan | None) -> Parts:
        shared = loan.lend(matrix[rows]) if loan else None
        write = pb.WriteTemporary(id=temporary, offset=rows.start * row_size(matrix), shared=shared)
        return frame(write) if shared else frame(write, data=[payload(matrix[rows])])

    call, ask = stream.call, functools.partial(stream.ask, "write_temporary")
    regions = call.pool.regions
    if not (regions and await ask_with_loan(call, regions, build, ask, lambda *_: None)):
        await ask(build(None))


async def _run_round(call: Call, job: Job, source: Source, left: dict[int, slice]) -> None:
    """Sends the operand once to each replica, over all the streams that reached it."""
    pieces = source.ranges(call.pool.piece_bytes)

    async def write(share: tuple[Stream, str, list[slice]]) -> None:
        stream, temporary, ranges = share
        for rows in ranges:
            await _write(stream, temporary, source.matrix, rows)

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
            created = await group[0].ask_for_weights("create_temporary", frame(source.header()))
            group[0].own("drop_temporary", created.id)
            temporaries[created.id] = group
        shares = [
            (stream, temporary, pieces[index :: len(group)])
            for temporary, group in temporaries.items()
            for index, stream in enumerate(group)
        ]
        await call.spread(shares, [write] * len(shares))
        workers = [functools.partial(compute, stream, temporary) for stream, temporary, _ in shares]
        await call.spread(list(left.values()), workers)

"""Gets a job's row ranges to replicas that hold its weights."""

import contextlib
import functools
import math
import time
from collections.abc import Sequence
from typing import Literal, Protocol

from warpline._arrays import payload, row_size
from warpline._call import Backoff, Call
from warpline._errors import Error, FailedPreconditionError, NotFoundError, UnavailableError
from warpline._pool import Channel
from warpline._stream import Stream
from warpline._weights import Source, Weights, upload
from warpline._wire import Parts, frame
from warpline.v1 import warpline_pb2 as pb

_UPLOAD_POLL = 0.005
# How long to look for a replica that lacked weights. It may have gone, or got them from elsewhere.
_SEARCH_FOR = 10.0


class Job(Protocol):
    """A Sample or Gemm, cut into row ranges that may run in any order, on any thread, twice."""

    @property
    def kind(self) -> Literal["sample", "gemm"]: ...

    @property
    def ranges(self) -> Sequence[slice]: ...

    def request(self, rows: slice, weights: str | None) -> Parts: ...

    def accept(self, rows: slice, reply: memoryview) -> None: ...


async def dispatch(call: Call, job: Job, weights: str | Weights | Source | None) -> None:
    if isinstance(weights, Source):
        return await _with_temporaries(call, job, weights)

    async def work(channel: Channel, rows: slice) -> None:
        if isinstance(weights, Weights):
            await call.retry(lambda: _with_handle(call, channel, job, rows, weights))
        else:
            await call.retry(lambda: _directly(call, channel, job, rows, weights))

    channels = _channels(call, len(job.ranges))
    await call.spread(job.ranges, [functools.partial(work, channel) for channel in channels])


def _channels(call: Call, pieces: int) -> list[Channel]:
    return [call.pool.next_channel() for _ in range(min(pieces, call.pool.connections))]


async def _directly(
    call: Call, channel: Channel, job: Job, rows: slice, weights: str | None
) -> None:
    request = job.request(rows, weights)
    if job.kind == "sample":
        job.accept(rows, memoryview(await call.unary(channel, "Sample", request)))
    else:
        await call.replies(channel, "Gemm", request, functools.partial(job.accept, rows))


async def _on_stream(stream: Stream, job: Job, rows: slice, weights: str) -> None:
    request = job.request(rows, weights)
    await stream.ask(job.kind, lambda: [request], functools.partial(job.accept, rows))


async def _with_handle(
    call: Call, channel: Channel, job: Job, rows: slice, weights: Weights
) -> None:
    """Runs one range, uploading the weights to its replica if that lacks them."""
    pool, source = call.pool, weights._source
    if source is None:
        return await _directly(call, channel, job, rows, weights.id)

    # A direct call is quicker, but the replica that refuses one cannot be reached again at will.
    # So after a refusal calls take streams, until one of them meets that replica.
    if time.monotonic() - pool.missing.get(weights.id, -math.inf) > _SEARCH_FOR:
        with contextlib.suppress(NotFoundError):
            return await _directly(call, channel, job, rows, weights.id)
        pool.missing[weights.id] = time.monotonic()

    async with Stream(call, channel) as stream:
        with contextlib.suppress(NotFoundError):
            return await _on_stream(stream, job, rows, weights.id)
        # Polled, because it is the one lock that both threads and tasks can use with a deadline.
        while not pool.uploading.acquire(blocking=False):
            await call.sleep(_UPLOAD_POLL, "weights are being uploaded again")
        try:
            # Another range may have uploaded them in the meantime.
            with contextlib.suppress(NotFoundError):
                return await _on_stream(stream, job, rows, weights.id)
            if await upload(stream, source, pool.piece_bytes) != weights:
                raise FailedPreconditionError(
                    f"weights: a replica lacks {weights.id}, and its array has changed since put"
                )
            pool.missing.pop(weights.id, None)
        finally:
            pool.uploading.release()
        await _on_stream(stream, job, rows, weights.id)


async def _with_temporaries(call: Call, job: Job, source: Source) -> None:
    """Runs a job on a one-off operand. When a replica is lost, starts over with the ranges left."""
    left = {rows.start: rows for rows in job.ranges}
    backoff = Backoff(call)
    while left:
        before = len(left)
        try:
            await _temporary_round(call, job, source, left)
        except Error as error:
            if len(left) < before:
                backoff = Backoff(call)
            # Here NOT_FOUND means that the stream which owned a temporary has broken.
            lost = isinstance(error, NotFoundError)
            await backoff.pause_or_raise(UnavailableError(str(error)) if lost else error)


async def _temporary_round(call: Call, job: Job, source: Source, left: dict[int, slice]) -> None:
    """Sends the operand once to each replica, over all the streams that reached it."""
    pieces = source.ranges(call.pool.piece_bytes)

    async def write(share: tuple[Stream, str, list[slice]]) -> None:
        stream, temporary, ranges = share
        for rows in ranges:
            where = pb.WriteTemporary(id=temporary, offset=rows.start * row_size(source.matrix))
            await _ask(stream, "write_temporary", frame(where, data=[payload(source.matrix[rows])]))

    async def compute(stream: Stream, temporary: str, rows: slice) -> None:
        await _on_stream(stream, job, rows, temporary)
        del left[rows.start]

    async with contextlib.AsyncExitStack() as stack:
        channels = _channels(call, max(len(left), len(pieces)))
        streams = [await stack.enter_async_context(Stream(call, c)) for c in channels]
        replicas: dict[str, list[Stream]] = {}
        for stream in streams:
            replicas.setdefault(await stream.replica(), []).append(stream)

        # A replica that would get no range does not need the operand.
        temporaries = {}
        for group in sorted(replicas.values(), key=len, reverse=True)[: len(left)]:
            created = await _ask(group[0], "create_temporary", frame(source.header()))
            temporaries[created.put.tensor.id] = group
        shares = [
            (stream, temporary, pieces[index :: len(group)])
            for temporary, group in temporaries.items()
            for index, stream in enumerate(group)
        ]
        await call.spread(shares, [write] * len(shares))
        workers = [functools.partial(compute, stream, temporary) for stream, temporary, _ in shares]
        await call.spread(list(left.values()), workers)

        # The end of its stream frees a temporary too, but only some time after we have returned.
        for temporary, group in temporaries.items():
            with contextlib.suppress(Error):
                await _ask(group[0], "drop_temporary", [temporary.encode()])


async def _ask(stream: Stream, kind: str, message: Parts) -> pb.RunResponse:
    return await stream.ask(kind, lambda: [message])

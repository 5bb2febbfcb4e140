"""Holds one version of resident weights, so that a name cannot move under a call.

A hold belongs to a Run stream. It keeps the weights usable by id on that stream's replica.
"""

import contextlib
import functools
import time
from collections.abc import AsyncIterator

from warpline._call import Backoff, Call, TaskQueue, WorkerLost
from warpline._channel import Route
from warpline._errors import Error, NotFoundError, UnavailableError, should_retry
from warpline._job import Carrier, Job, carriers_for, run_anywhere, run_on_stream
from warpline._pool import Pool
from warpline._replicas import census
from warpline._stream import Stream
from warpline._weights import Weights, describe

# Streams on open connections that are tried before new ones are made to reach every replica.
_QUICK_TRIES = 4
_RELEASE_SECONDS = 1.0


async def _hold(call: Call, stream: Stream, name: str) -> Weights:
    weights = describe(await stream.ask_for_weights("hold_weights", [name.encode()]))
    stream.own("release_weights", weights.id)
    call.pool.note_shape(name, weights.shape)
    return weights


async def _open_hold(
    call: Call, route: Route, name: str, *, outlives_deadline: bool
) -> tuple[Stream, Weights]:
    """Holds `name` on the route's next replica. The caller closes the stream."""
    stream = Stream(call, route, outlives_deadline=outlives_deadline)
    try:
        return stream, await _hold(call, stream, name)
    except BaseException as error:
        await stream.close(gracefully=isinstance(error, NotFoundError))
        raise


async def _find(
    call: Call, name: str, *, outlives_deadline: bool = False
) -> tuple[Stream, Weights]:
    """Holds `name` on some replica that has it. The caller closes the stream."""
    attempt = functools.partial(_open_hold, call, name=name, outlives_deadline=outlives_deadline)
    route = call.pool.next_route()
    for _ in range(_QUICK_TRIES):
        with contextlib.suppress(NotFoundError):
            return await attempt(route)
    with call.pool.private_route() as route:
        for _ in range(len((await census(call, route)).answered) - 1):
            with contextlib.suppress(NotFoundError):
                return await attempt(route)
        return await attempt(route)


async def run_held(call: Call, job: Job, name: str) -> None:
    """Runs every range of a job on the same version of `name`, which may be an id."""
    version: Weights | None = None
    ranges: TaskQueue[slice] = TaskQueue([])
    backoff = Backoff(call)
    # The first stream of each round stays open to the end, so that the version is never let go.
    async with contextlib.AsyncExitStack() as streams:
        while version is None or ranges:
            try:
                stream = None
                if version is not None:
                    with contextlib.suppress(NotFoundError):
                        stream, _ = await _find(call, version.id)
                if stream is None or version is None:
                    # This is the start, or every holder is lost and the rows so far are useless.
                    stream, version = await _find(call, name)
                    await streams.enter_async_context(stream)
                    ranges = TaskQueue(job.cut(version.shape))
                else:
                    await streams.enter_async_context(stream)
                finished = ranges.finished
                lost = await _run_round(call, job, ranges, stream, version.id)
                if ranges.finished > finished:
                    backoff = Backoff(call)
                if ranges:
                    raise lost[0]
            except Error as error:
                await backoff.pause_or_raise(error)


async def _run_round(
    call: Call, job: Job, ranges: TaskQueue[slice], first: Stream, weights_id: str
) -> list[Error]:
    """Runs ranges on `first` and on other streams that reach a holder, until all are done or lost.

    Returns why streams were lost.
    """
    lost: list[Error] = []

    async def run(where: Stream | Carrier, rows: slice) -> None:
        try:
            if isinstance(where, Stream):
                await run_on_stream(where, job, rows, weights_id)
            else:
                await run_anywhere(call, where, job, rows, weights_id)
        except Error as error:
            if should_retry(error):
                lost.append(error)
            elif not (isinstance(where, Carrier) and isinstance(error, NotFoundError)):
                raise
            raise WorkerLost from None

    async def help_out(route: Route) -> None:
        # A replica that lacks this version or cannot be reached leaves the ranges to the others.
        with contextlib.suppress(Error):
            stream, _ = await _open_hold(call, route, weights_id, outlives_deadline=False)
            async with stream:
                await ranges.drain(functools.partial(run, stream))

    if call.pool.has_one_address:
        # The one hold serves every connection, unless a load balancer leads them elsewhere.
        async with carriers_for(call, len(ranges)) as carriers:
            workers = [functools.partial(run, carrier) for carrier in carriers]
            await call.gather([functools.partial(ranges.drain, work) for work in workers])
        ranges.raise_failure()
        if lost or not ranges:
            return lost

    helpers = min(len(ranges), call.pool.connections) - 1
    await call.gather(
        [
            functools.partial(ranges.drain, functools.partial(run, first)),
            *(functools.partial(help_out, route) for route in call.pool.routes_for(helpers)),
        ]
    )
    ranges.raise_failure()
    return lost


@contextlib.asynccontextmanager
async def hold_everywhere(pool: Pool, name: str, timeout: float | None) -> AsyncIterator[Weights]:
    """Holds one version of `name` on each replica that has it. `timeout` covers getting it."""
    call = Call(pool, timeout)
    async with contextlib.AsyncExitStack() as streams:
        first, version = await call.retry(lambda: _find(call, name, outlives_deadline=True))
        await streams.enter_async_context(first)
        # The first hold is enough to go on with. The others are there in case it is lost.
        with contextlib.suppress(UnavailableError), call.pool.private_route() as route:
            for _ in (await census(call, route)).answered:
                with contextlib.suppress(NotFoundError):
                    stream, _ = await _open_hold(call, route, version.id, outlives_deadline=True)
                    await streams.enter_async_context(stream)
        try:
            yield version
        finally:
            call.deadline = time.monotonic() + _RELEASE_SECONDS

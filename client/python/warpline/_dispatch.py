"""Gets a job's row ranges to replicas that have its weights."""

import contextlib
import functools
from collections.abc import Awaitable, Callable, Sequence

from warpline._call import Call
from warpline._errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    ResourceExhaustedError,
)
from warpline._hold import run_held
from warpline._job import Carrier, Job, Shape, carriers_for, run_anywhere, run_on_stream
from warpline._shared.loan import CannotShare
from warpline._stream import Stream
from warpline._temporary import run_with_temporary
from warpline._weights import Source, Weights, explain_absence, upload_again

_UPLOAD_POLL = 0.005


async def dispatch(call: Call, job: Job, weights: str | Weights | Source | None) -> None:
    try:
        return await _by_weights(call, job, weights)
    except CannotShare:
        job.may_share = False
    await _by_weights(call, job, weights)


async def _by_weights(call: Call, job: Job, weights: str | Weights | Source | None) -> None:
    if weights is None:
        ranges = job.cut(None)
        await _spread(
            call, ranges, lambda carrier, rows: run_anywhere(call, carrier, job, rows, None)
        )
    elif isinstance(weights, Source):
        await run_with_temporary(call, job, weights)
    elif isinstance(weights, str):
        await _with_resident(call, job, weights, call.pool.shapes.get(weights))
    elif weights._reopen is None:
        try:
            await _with_resident(call, job, weights.id, weights.shape)
        except NotFoundError as error:
            raise explain_absence(weights, error) from None
    else:
        await _with_handle(call, job, weights)


async def _spread(
    call: Call, ranges: Sequence[slice], attempt: Callable[[Carrier | None, slice], Awaitable[None]]
) -> None:
    """Runs the ranges over several routes at once, and retries each by itself."""
    if len(ranges) == 1:
        return await call.retry(lambda: attempt(None, ranges[0]))

    async def work(carrier: Carrier, rows: slice) -> None:
        await call.retry(lambda: attempt(carrier, rows))

    async with carriers_for(call, len(ranges)) as carriers:
        await call.spread(ranges, [functools.partial(work, carrier) for carrier in carriers])


async def _with_resident(call: Call, job: Job, name: str, likely_shape: Shape | None) -> None:
    """Runs a job on weights that we cannot upload. `name` may be an id.

    One range needs no hold, since one request sees one version. When that fails in a way that
    another replica or the true shape might mend, the hold gives a result or the right error.
    """
    try:
        ranges = [] if likely_shape is None and job.needs_shape else job.cut(likely_shape)
    except InvalidArgumentError:
        ranges = []  # The name may have moved to weights of another shape.
    if len(ranges) == 1:
        try:
            return await call.retry(lambda: run_anywhere(call, None, job, ranges[0], name))
        except NotFoundError:
            pass
        except (InvalidArgumentError, ResourceExhaustedError) as error:
            if error.retryable or not job.uses_shape:
                raise
    await run_held(call, job, name)


async def _with_handle(call: Call, job: Job, weights: Weights) -> None:
    """Needs no hold: the id fixes the version, and a replica that lacks it can be given it."""
    refusals: list[Exception] = []

    async def attempt(carrier: Carrier | None, rows: slice) -> None:
        await _run_or_upload(call, carrier, job, rows, weights, refusals)

    try:
        await _spread(call, job.cut(weights.shape), attempt)
    except (FailedPreconditionError, ResourceExhaustedError) as error:
        if error not in refusals:
            raise
        # One replica could not be given the weights, but another may still have them.
        try:
            await run_held(call, job, weights.id)
        except NotFoundError:
            raise error from None


async def _run_or_upload(
    call: Call,
    carrier: Carrier | None,
    job: Job,
    rows: slice,
    weights: Weights,
    refusals: list[Exception],
) -> None:
    """Runs one range, uploading the weights to its replica if that lacks them.

    The error of a failed upload is added to `refusals` before it is raised.
    """
    pool = call.pool
    # A line is quicker, but it cannot carry an upload, and no stream is sure to reach its
    # replica. So after a refusal ranges take streams, until one of them meets that replica.
    if not pool.may_lack(weights.id):
        try:
            return await run_anywhere(call, carrier, job, rows, weights.id)
        except NotFoundError:
            pool.note_missing(weights.id)

    async with Stream(call, carrier.route if carrier else pool.next_route()) as stream:
        with contextlib.suppress(NotFoundError):
            return await run_on_stream(stream, job, rows, weights.id)
        # Polled, because it is the one lock that both threads and tasks can use with a deadline.
        while not pool.uploading.acquire(blocking=False):
            await call.sleep(_UPLOAD_POLL, "weights are being uploaded again")
        try:
            # Another range may have uploaded them in the meantime.
            with contextlib.suppress(NotFoundError):
                return await run_on_stream(stream, job, rows, weights.id)
            try:
                await upload_again(call, stream, weights)
            except Exception as error:
                refusals.append(error)
                raise
            pool.missing.pop(weights.id, None)
        finally:
            pool.uploading.release()
        await run_on_stream(stream, job, rows, weights.id)

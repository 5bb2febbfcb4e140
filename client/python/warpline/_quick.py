"""A short cut for the call that a decode loop makes most: `sample`, with numbers as its options.

With a small input or a shared one, Python's own work is much of such a call's time. So what stays
the same from call to call is checked and serialized once. The server gets the very request that the
general way would send, and that way takes over if the first attempt fails.
"""

import functools
import time
from typing import Any

import numpy as np

from warpline._arrays import MAX_RANGE_ROWS, NUMPY_TYPES, type_of
from warpline._call import Backoff, Call
from warpline._errors import FailedPreconditionError, NotFoundError, ResourceExhaustedError
from warpline._job import SMALL_BYTES
from warpline._options import fresh_seed
from warpline._replies import error_of
from warpline._results import SampleResult, timing_of
from warpline._shared.loan import ready_in_place
from warpline._weights import Weights
from warpline._wire import prefix
from warpline.v1 import warpline_pb2 as pb

_PLAIN = frozenset({type(None), int, float})
_NAMES = frozenset({type(None), str})
# What a server says of a region that it does not know, or of a request that should be cut.
_ABOUT_SHARING = (FailedPreconditionError, ResourceExhaustedError)


@functools.lru_cache(maxsize=256, typed=True)
def _before_the_rows(
    field: str,
    dtype: Any,
    shape: tuple[int, ...],
    place: tuple[int, int] | None,
    weights: str | None,
    *numbers: Any,
) -> bytes | None:
    """A request up to its input's elements. None if the general way has something to say.

    With `place`, a region's number and an offset, the elements are there and nothing follows.
    """
    if len(shape) not in (1, 2) or 0 in shape or dtype not in NUMPY_TYPES.values():
        return None
    if (field == "hidden") != (weights is not None):
        return None
    if weights is not None and not (weights and weights.isprintable() and "/" not in weights):
        return None
    rows = np.broadcast_to(np.empty((), dtype), (1, *shape)[-2:])
    request = pb.SampleRequest(weights=weights)
    if len(rows) > MAX_RANGE_ROWS:
        return None
    try:
        for name, number in zip(("top_k", "top_p", "min_p", "temperature"), numbers, strict=True):
            if number is not None:
                if not number >= 0 or (name == "top_k" and type(number) is not int):
                    return None
                getattr(request, name).append(number)
    except (OverflowError, TypeError, ValueError):
        return None
    tensor = pb.Tensor(dtype=type_of(rows), shape=rows.shape)
    if place:
        tensor.shared.CopyFrom(pb.SharedBytes(region=place[0], offset=place[1], length=rows.nbytes))
        getattr(request, field).CopyFrom(tensor)
        return request.SerializeToString()
    header = tensor.SerializeToString() + prefix(pb.Tensor, "data", rows.nbytes)
    key = prefix(pb.SampleRequest, field, len(header) + rows.nbytes)
    return request.SerializeToString() + key + header


async def sample_quickly(
    call: Call,
    probs: Any,
    logits: Any,
    hidden: Any,
    weights: Any,
    numbers: tuple[Any, Any, Any, Any],
    seed: Any,
    step: Any,
) -> SampleResult | tuple[Any, Any]:
    """`numbers` are top_k, top_p, min_p and temperature. The call has no other options.

    Short of a result, it returns the seed and step to go on with.
    """
    if probs is logits is None:
        field, rows = "hidden", hidden
    elif hidden is None and (probs is None or logits is None):
        field, rows = ("logits", logits) if probs is None else ("probs", probs)
    else:
        return seed, step
    pool = call.pool
    if type(rows) is not np.ndarray or not _PLAIN.issuperset(map(type, numbers)):
        return seed, step
    if rows.nbytes < SMALL_BYTES and rows.nbytes <= pool.piece_bytes:
        place, line = None, pool.lines.small.pick()
    elif pool.regions and (place := ready_in_place(pool.regions, rows)):
        line = pool.lines.idle_group().pick()
    else:
        return seed, step
    if type(weights) is Weights:
        if weights.shape[1:] != rows.shape[-1:] or pool.may_lack(weights.id):
            return seed, step
        weights = weights.id
    elif type(weights) not in _NAMES:
        return seed, step
    head = _before_the_rows(field, rows.dtype, rows.shape, place, weights, *numbers)
    if head is None or line is None:
        return seed, step

    if seed is None and (step is None or type(step) is int):
        seed, step = fresh_seed(), step or 0
    if not (type(seed) is type(step) is int and 0 <= seed < 2**64 and 0 <= step < 2**64):
        return seed, step
    head = pb.SampleRequest(seed=seed, step=(step,)).SerializeToString() + head
    data = b"" if place else rows.tobytes()
    size = len(head) + len(data)
    replies = await line.ask(call, "sample", [head, data], size, pb.PRIORITY_INTERACTIVE)
    if replies is None:
        return seed, step
    pool.heard_at = time.monotonic()
    if (response := replies[0][0]).HasField("error"):
        error = error_of(response)
        if weights and isinstance(error, NotFoundError):
            pool.note_missing(weights)
        elif not (place and isinstance(error, _ABOUT_SHARING)):
            await Backoff(call).pause_or_raise(error)
        return seed, step
    reply = response.sample
    tokens = np.array(reply.tokens[:], np.int64)
    answered = reply.weights if weights else None
    return SampleResult(tokens, seed, {}, None, [], [timing_of(reply)], answered)

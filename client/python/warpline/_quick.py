"""A short cut for the call that a decode loop makes most: a few rows, and numbers as options.

Python's own work is most of such a call's time, and sets how many a process can make. So what stays
the same from call to call is checked and serialized once. The server gets the very request that the
general way would send, and that way takes over if the first attempt fails.
"""

import functools
import time
from typing import Any

import numpy as np

from warpline._arrays import MAX_RANGE_ROWS, NUMPY_TYPES, type_of
from warpline._call import Backoff, Call
from warpline._errors import NotFoundError
from warpline._job import SMALL_BYTES
from warpline._options import fresh_seed
from warpline._replies import error_of
from warpline._results import SampleResult, timing_of
from warpline._weights import Weights
from warpline._wire import prefix
from warpline.v1 import warpline_pb2 as pb

_PLAIN = frozenset({type(None), int, float})
_NAMES = frozenset({type(None), str})


@functools.lru_cache(maxsize=256, typed=True)
def _before_the_rows(
    field: str, dtype: Any, shape: tuple[int, ...], weights: str | None, *numbers: Any
) -> bytes | None:
    """A request up to its input's elements. None if the general way has something to say."""
    if len(shape) not in (1, 2) or 0 in shape or dtype not in NUMPY_TYPES.values():
        return None
    if (field == "hidden") != (weights is not None):
        return None
    if weights is not None and not (weights and weights.isprintable() and "/" not in weights):
        return None
    request, rows = pb.SampleRequest(weights=weights), np.empty(shape, dtype).reshape(-1, shape[-1])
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
    tensor = pb.Tensor(dtype=type_of(rows), shape=rows.shape).SerializeToString()
    tensor += prefix(pb.Tensor, "data", rows.nbytes)
    key = prefix(pb.SampleRequest, field, len(tensor) + rows.nbytes)
    return request.SerializeToString() + key + tensor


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
    if (size := rows.nbytes) >= SMALL_BYTES or size > pool.piece_bytes:
        return seed, step
    if type(weights) is Weights:
        if weights.shape[1:] != rows.shape[-1:] or pool.may_lack(weights.id):
            return seed, step
        weights = weights.id
    elif type(weights) not in _NAMES:
        return seed, step
    head = _before_the_rows(field, rows.dtype, rows.shape, weights, *numbers)
    if head is None or (line := pool.lines.small.pick()) is None:
        return seed, step

    if seed is None and (step is None or type(step) is int):
        seed, step = fresh_seed(), step or 0
    if not (type(seed) is type(step) is int and 0 <= seed < 2**64 and 0 <= step < 2**64):
        return seed, step
    head = pb.SampleRequest(seed=seed, step=(step,)).SerializeToString() + head
    replies = await line.ask(
        call, "sample", [head, rows.tobytes()], len(head) + size, pb.PRIORITY_INTERACTIVE
    )
    if replies is None:
        return seed, step
    pool.heard_at = time.monotonic()
    if (response := replies[0][0]).HasField("error"):
        error = error_of(response)
        if weights and isinstance(error, NotFoundError):
            pool.note_missing(weights)
        else:
            await Backoff(call).pause_or_raise(error)
        return seed, step
    reply = response.sample
    tokens = np.array(reply.tokens[:], np.int64)
    answered = reply.weights if weights else None
    return SampleResult(tokens, seed, {}, None, [], [timing_of(reply)], answered)

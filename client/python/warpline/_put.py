"""`put`: reads a head from arrays or files, and uploads it to one replica or to all of them."""

import contextlib
import dataclasses
import functools
import numbers
import os
import warnings
from typing import Any

import numpy as np

from warpline._arrays import Array, as_matrix, on_host, wants_gradient, wire_type
from warpline._call import Call
from warpline._checkpoint import Head, open_head, open_tensor
from warpline._errors import Error, InvalidArgumentError, UnavailableError, should_retry
from warpline._replicas import census
from warpline._stream import Stream
from warpline._weights import Source, Weights, upload
from warpline.v1 import warpline_pb2 as pb


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def _read_number(name: str, value: Any) -> float | None:
    """The server checks its range."""
    if value is None:
        return None
    if hasattr(value, "item") and list(value.shape) in ([], [1]):
        value = value.item()
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        with contextlib.suppress(OverflowError):
            return float(value)
    raise InvalidArgumentError(f"{name}: got {value!r:.80}; expected a finite number above 0")


def _read_bias(value: Any) -> Array | None:
    """A copy in f32, which is how the server stores it."""
    if value is None:
        return None
    array = open_tensor(value) if _is_path(value) else on_host("bias", value)
    return np.array(as_matrix("bias", array, operand=False), "<f4")


def _open_source(weights: Any, f32_as: pb.DType, steps: dict[str, Any]) -> Source:
    """`steps` has the caller's bias, scale and soft_cap. A checkpoint may bring its own."""
    head = open_head(weights) if _is_path(weights) else Head(on_host("weights", weights))
    own: dict[str, Any] = {"scale": head.scale, "soft_cap": head.soft_cap}
    own["bias"] = _read_bias(head.bias)
    for name, value in steps.items():
        if value is not None:
            if own[name] is not None:
                raise InvalidArgumentError(
                    f"{name}: {weights} has its own; leave it out, or name the matrix as "
                    "PATH:TENSOR and describe the whole head yourself"
                )
            own[name] = value
    return Source(as_matrix("weights", head.matrix, operand=True), f32_as, **own)


async def put(
    call: Call, weights: Any, name: Any, bias: Any, scale: Any, soft_cap: Any, f32_as: Any
) -> Weights:
    if (rounded := wire_type("f32_as", f32_as)) == pb.D_TYPE_F32:
        raise InvalidArgumentError("f32_as: got float32; expected float16 or bfloat16")
    if name is not None and not (isinstance(name, str) and name and name.isprintable()):
        raise InvalidArgumentError(
            f"name: got {name!r:.80}; expected letters, digits, '_', '-' and '.'"
        )
    steps = {
        "bias": _read_bias(bias),
        "scale": _read_number("scale", scale),
        "soft_cap": _read_number("soft_cap", soft_cap),
    }
    source = _open_source(weights, rounded, steps)
    if name is not None:
        return await _put_everywhere(call, source, name)

    route = call.pool.next_route()

    async def attempt() -> Weights:
        async with Stream(call, route) as stream:
            return await upload(stream, source, call.pool.piece_bytes)

    if _is_path(weights):
        # The handle opens the file anew. Reading a kept mapping of a file that has since been
        # written over could crash the process.
        path = os.fspath(weights)
        path = path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
        reopen = functools.partial(_open_source, path, rounded, steps)
    else:
        reopen = functools.partial(dataclasses.replace, source)
    follows = wants_gradient(weights) or wants_gradient(bias)
    return dataclasses.replace(await call.retry(attempt), _reopen=reopen, _wants_gradient=follows)


async def _put_everywhere(call: Call, source: Source, name: str) -> Weights:
    """Uploads to all the replicas at once. A retry leaves out those that are done or have gone."""
    done: dict[str, Weights] = {}

    async def attempt() -> int:
        failures: list[Error] = []

        async def send(replica: str, stream: Stream) -> None:
            try:
                done[replica] = await upload(stream, source, call.pool.piece_bytes, name)
            except Error as error:
                failures.append(error)

        async with contextlib.AsyncExitStack() as stack:
            streams, listed = await _reach_every_replica(call, stack)
            left = [functools.partial(send, r, s) for r, s in streams.items() if r not in done]
            if left:
                await call.gather(left)
            if failures:
                raise min(failures, key=should_retry)  # One that a retry cannot mend comes first.
        return listed

    try:
        listed = await call.retry(attempt)
    except Error as error:
        if done:
            error.args = (f'{error}. "{name}" has moved on {len(done)} of the replicas, not all',)
        raise
    if len({weights.id for weights in done.values()}) > 1:
        raise InvalidArgumentError(
            f'weights: changed during the upload, so the replicas differ on "{name}"; put it again'
        )
    # Not an error: a trainer must outlive a replica that is being replaced.
    if missed := max(listed - len(done), 0):
        warnings.warn(
            f"{missed} of the replicas of {call.pool.target} did not answer. One that comes back "
            f'may serve an older "{name}" until you put it again',
            RuntimeWarning,
            stacklevel=1,
        )
    return dataclasses.replace(next(iter(done.values())), missed_replicas=missed)


async def _reach_every_replica(
    call: Call, stack: contextlib.AsyncExitStack
) -> tuple[dict[str, Stream], int]:
    """A stream to each replica by its id, and Census.listed. The streams end with `stack`."""
    route = stack.enter_context(call.pool.private_route())
    replicas, listed = await census(call, route, to_change=True)
    routes = [route] * len(replicas)
    if len(replicas) == 1:
        # A load balancer shows each connection one replica, so those that calls use may differ.
        routes += call.pool.every_route()
    streams: dict[str, Stream] = {}
    for stream in [await stack.enter_async_context(Stream(call, one)) for one in routes]:
        streams.setdefault(await stream.replica(), stream)
    if len(replicas) == 1 and len(streams) > 1:
        call.pool.lines.retire(for_good=True)  # They may lead to a replica that we cannot update.
    if not replicas <= streams.keys():
        raise UnavailableError(
            f"the replicas of {call.pool.target} changed while they were counted"
        )
    return streams, listed

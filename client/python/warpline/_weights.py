"""Handles to resident weights, and uploading them."""

import dataclasses
import hashlib
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from warpline._arrays import BFLOAT16, NUMPY_TYPES, Array, cut, payload, row_size, type_of
from warpline._call import Call
from warpline._errors import FailedPreconditionError, InvalidArgumentError, NotFoundError
from warpline._stream import Stream
from warpline._wire import Parts, frame
from warpline.v1 import warpline_pb2 as pb


@dataclass(frozen=True)
class Source:
    """An [N, K] operand in the caller's memory, with the steps that make logits of its sums."""

    matrix: Array
    f32_as: pb.DType
    bias: Array | None = None  # A matrix of little-endian f32.
    scale: float | None = None
    soft_cap: float | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.matrix.shape

    def header(self, name: str | None = None) -> pb.TensorHeader:
        dtype = type_of(self.matrix)
        store_as = self.f32_as if dtype == pb.D_TYPE_F32 else pb.D_TYPE_UNSPECIFIED
        bias = None
        if self.bias is not None:
            bias = pb.Tensor(dtype=pb.D_TYPE_F32, shape=self.bias.shape, data=self.bias.tobytes())
        return pb.TensorHeader(
            dtype=dtype,
            shape=self.shape,
            store_as=store_as,
            bias=bias,
            scale=self.scale,
            soft_cap=self.soft_cap,
            name=name,
        )

    def ranges(self, piece_bytes: int) -> list[slice]:
        return cut(len(self.matrix), row_size(self.matrix), piece_bytes) if self.matrix.size else []


@dataclass(frozen=True)
class Weights:
    """One version of weights that are resident on a server. Handles with one id are equal.

    A handle from `put` without a name refers to the array or file that it came from, and uploads
    it again to any replica that lacks it, so leave that unchanged. Any other handle is as its `id`.

    Attributes:
        id: A hash of the dtype, shape, content, bias, scale and soft cap.
        names: Those that the weights had when the handle was made.
        preloaded: Whether the server's --preload loaded them, so that they cannot be deleted.
        age_seconds: From `list`: how long ago they first came to a replica.
        idle_seconds: From `list`: how long ago a call last used them. None if none has.
        missed_replicas: From `put` with a name: how many of the replicas that the target lists did
            not answer. One that was paused or cut off comes back with the name's old version.
    """

    id: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    names: tuple[str, ...] = field(compare=False)
    has_bias: bool = field(default=False, compare=False)
    scale: float | None = field(default=None, compare=False)
    soft_cap: float | None = field(default=None, compare=False)
    preloaded: bool = field(default=False, compare=False)
    age_seconds: float | None = field(default=None, compare=False)
    idle_seconds: float | None = field(default=None, compare=False)
    missed_replicas: int = field(default=0, compare=False)
    _reopen: Callable[[], Source] | None = field(default=None, compare=False, repr=False)
    # Whether they were put from a tensor that autograd was following.
    _wants_gradient: bool = field(default=False, compare=False, repr=False)


def describe(info: pb.TensorInfo) -> Weights:
    return Weights(
        info.id,
        NUMPY_TYPES[info.dtype],
        tuple(info.shape),
        tuple(info.names),
        has_bias=info.has_bias,
        scale=info.scale or None,
        soft_cap=info.soft_cap or None,
        preloaded=info.preloaded,
    )


def describe_listed(copies: Sequence[pb.TensorInfo]) -> Weights:
    """Joins what several replicas list under one id."""
    uses = [copy.idle_seconds for copy in copies if copy.HasField("idle_seconds")]
    return dataclasses.replace(
        describe(copies[0]),
        names=tuple(sorted({name for copy in copies for name in copy.names})),
        preloaded=any(copy.preloaded for copy in copies),
        age_seconds=max(copy.age_seconds for copy in copies),
        idle_seconds=min(uses, default=None),
    )


def explain_absence(weights: Weights, error: NotFoundError) -> NotFoundError:
    """The error for a handle whose version no replica has."""
    if not weights.names:
        return error
    name = weights.names[0]
    return NotFoundError(
        f'weights: no replica has {weights.id} any more. It was a version of "{name}", which has '
        f'since moved or gone; pass "{name}" for the newest, or keep a version with hold()'
    )


async def upload(
    stream: Stream, source: Source, piece_bytes: int, name: str | None = None
) -> Weights:
    header = source.header(name)

    def messages() -> Iterator[Parts]:
        yield frame(pb.PutTensorRequest(header=header))
        for rows in source.ranges(piece_bytes):
            yield frame(pb.PutTensorRequest(), data=[payload(source.matrix[rows])])

    info = (await stream.ask_in_parts("put", messages, source.matrix.nbytes))[-1][0].put.tensor
    # A server passes over fields that it does not know, and the head would then be wrong.
    stored = (info.has_bias, info.scale or 1, info.soft_cap, name is None or name in info.names)
    if stored != (header.HasField("bias"), header.scale or 1, header.soft_cap, True):
        raise FailedPreconditionError(
            "put: the server ignored the name, bias, scale or soft cap, so it is older than this "
            f"client; it stored the bare matrix as {info.id}"
        )
    return describe(info)


async def upload_again(call: Call, stream: Stream, weights: Weights) -> None:
    """Sends the array or file of a handle from `put`, unless that has changed.

    The check comes first, because a finished upload stays resident whatever its id turns out to be.
    """
    assert weights._reopen is not None
    lacking = f"weights: a replica lacks {weights.id}, and its array or file has changed since put"
    try:
        source = weights._reopen()
    except InvalidArgumentError as error:
        raise FailedPreconditionError(f"{lacking}: {error}") from None
    is_unchanged = await _id_of(call, source, weights.dtype) == weights.id
    if not is_unchanged or await upload(stream, source, call.pool.piece_bytes) != weights:
        raise FailedPreconditionError(lacking)


async def _id_of(call: Call, source: Source, stored: np.dtype[Any]) -> str:
    """The id that a server would give `source`, as TensorInfo.id defines it."""
    header = source.header()
    text = f"{'bf16' if stored == BFLOAT16 else 'f16'} {list(source.shape)}"
    if header.HasField("bias"):
        text += " bias"
    if header.scale not in (0, 1):
        text += f" scale={struct.pack('>f', header.scale).hex()}"
    if header.soft_cap:
        text += f" soft_cap={struct.pack('>f', header.soft_cap).hex()}"
    content = hashlib.sha256(f"{text}\n".encode() + header.bias.data)
    for rows in source.ranges(call.pool.piece_bytes):
        with np.errstate(all="ignore"):
            content.update(payload(source.matrix[rows].astype(stored, copy=False)))
        await call.sleep(0, "weights are being uploaded again")
    return content.hexdigest()[:32]

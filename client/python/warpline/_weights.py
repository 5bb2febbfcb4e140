"""Handles to resident weights, and uploading them."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from warpline._arrays import BFLOAT16, NUMPY_TYPES, Array, cut, payload, row_size, type_of
from warpline._call import Call
from warpline._errors import FailedPreconditionError
from warpline._stream import Stream
from warpline._wire import Parts, frame
from warpline.v1 import warpline_pb2 as pb


@dataclass(frozen=True)
class Source:
    """An [N, K] operand in the caller's memory."""

    matrix: Array
    f32_as: pb.DType
    wants_gradient: bool = False  # It came from a tensor that autograd was following.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.matrix.shape

    def header(self) -> pb.TensorHeader:
        dtype = type_of(self.matrix)
        store_as = self.f32_as if dtype == pb.D_TYPE_F32 else pb.D_TYPE_UNSPECIFIED
        return pb.TensorHeader(dtype=dtype, shape=self.shape, store_as=store_as)

    def ranges(self, piece_bytes: int) -> list[slice]:
        return cut(len(self.matrix), row_size(self.matrix), piece_bytes) if self.matrix.size else []


@dataclass(frozen=True)
class Weights:
    """Weights that are resident on a server.

    A handle from `put` refers to the array that it came from, and uploads it again to any replica
    that lacks it, so leave that array unchanged. Using `id` instead has neither effect.

    Attributes:
        id: A hash of the dtype, shape and content.
        names: Those given by the server's --preload.
    """

    id: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    names: tuple[str, ...] = field(compare=False)
    _source: Source | None = field(default=None, compare=False, repr=False)


def describe(info: pb.TensorInfo, source: Source | None = None) -> Weights:
    return Weights(info.id, NUMPY_TYPES[info.dtype], tuple(info.shape), tuple(info.names), source)


async def upload(stream: Stream, source: Source, piece_bytes: int) -> Weights:
    def messages() -> Iterator[Parts]:
        yield frame(pb.PutTensorRequest(header=source.header()))
        for rows in source.ranges(piece_bytes):
            yield frame(pb.PutTensorRequest(), data=[payload(source.matrix[rows])])

    reply = await stream.ask_in_parts("put", messages, source.matrix.nbytes)
    return describe(reply.put.tensor, source)


async def upload_again(call: Call, stream: Stream, weights: Weights) -> None:
    """Sends the array of a handle from `put`, unless that has changed.

    The check comes first, because a finished upload stays resident whatever its id turns out to be.
    """
    source = weights._source
    assert source is not None
    is_unchanged = await _id_of(call, source, weights.dtype) == weights.id
    if not is_unchanged or await upload(stream, source, call.pool.piece_bytes) != weights:
        raise FailedPreconditionError(
            f"weights: a replica lacks {weights.id}, and its array has changed since put"
        )


async def _id_of(call: Call, source: Source, stored: np.dtype[Any]) -> str:
    """The id that a server would give `source`, as TensorInfo.id defines it."""
    name = "bf16" if stored == BFLOAT16 else "f16"
    content = hashlib.sha256(f"{name} {list(source.shape)}\n".encode())
    for rows in source.ranges(call.pool.piece_bytes):
        with np.errstate(all="ignore"):
            content.update(payload(source.matrix[rows].astype(stored, copy=False)))
        await call.sleep(0, "weights are being uploaded again")
    return content.hexdigest()[:32]

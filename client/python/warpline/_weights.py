"""Handles to resident weights, and uploading them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from warpline._arrays import NUMPY_TYPES, Array, cut, payload, row_size, type_of
from warpline._stream import Stream
from warpline._wire import Parts, frame
from warpline.v1 import warpline_pb2 as pb


@dataclass(frozen=True)
class Source:
    """An [N, K] operand in the caller's memory."""

    matrix: Array
    f32_as: pb.DType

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
    _source: Source | None = field(compare=False, repr=False)


def describe(info: pb.TensorInfo, source: Source | None = None) -> Weights:
    return Weights(info.id, NUMPY_TYPES[info.dtype], tuple(info.shape), tuple(info.names), source)


async def upload(stream: Stream, source: Source, piece_bytes: int) -> Weights:
    def messages() -> Iterator[Parts]:
        yield frame(pb.PutTensorRequest(header=source.header()))
        for rows in source.ranges(piece_bytes):
            yield frame(pb.PutTensorRequest(), data=[payload(source.matrix[rows])])

    return describe((await stream.ask("put", messages)).put.tensor, source)

"""Makes the requests of a GEMM and assembles its result."""

import threading
from typing import Final

import numpy as np

from warpline._arrays import NUMPY_TYPES, Array, cut, row_size, tensor
from warpline._errors import InvalidArgumentError
from warpline._weights import Source, Weights
from warpline._wire import Parts, frame, split
from warpline.v1 import warpline_pb2 as pb

# Stands in for N when weights go by name. It only affects how large the ranges are.
_USUAL_COLUMNS = 4096


class GemmJob:
    kind: Final = "gemm"

    def __init__(
        self, a: Array, b: str | Weights | Source, result_dtype: pb.DType, piece_bytes: int
    ) -> None:
        self._a = a
        self._result_dtype = result_dtype
        self._mutex = threading.Lock()
        self._c: Array | None = None

        columns = _USUAL_COLUMNS
        if not isinstance(b, str):
            columns, depth = b.shape
            # The server would report a range's shape, and only after the operand has been sent.
            if depth != a.shape[1]:
                raise InvalidArgumentError(
                    f"gemm: a is {list(a.shape)} but b is {list(b.shape)}; "
                    f"b must be [N, {a.shape[1]}], since C = A·Bᵀ"
                )
        result_row_size = columns * (4 if result_dtype == pb.D_TYPE_F32 else 2)
        self.ranges = cut(len(a), max(row_size(a), result_row_size), piece_bytes)

        # What is left to bring to the replica: nothing, if one small request can carry it all.
        self.weights: str | Weights | Source | None = b
        self._inline: dict[str, Parts] = {}
        if isinstance(b, Source) and len(self.ranges) == 1 and b.matrix.nbytes <= piece_bytes:
            self.weights, self._inline = None, {"b": tensor(b.matrix)}

    def request(self, rows: slice, weights: str | None) -> Parts:
        request = pb.GemmRequest(
            weights=weights, result_dtype=self._result_dtype, first_row=rows.start
        )
        return frame(request, a=tensor(self._a[rows]), **self._inline)

    def accept(self, rows: slice, reply: memoryview) -> None:
        response, body = split(pb.GemmResponse, reply, "c")
        c, data = split(pb.Tensor, body, "data")
        part = np.frombuffer(data, NUMPY_TYPES[c.dtype]).reshape(tuple(c.shape))
        with self._mutex:
            if self._c is None:
                self._c = np.empty((len(self._a), part.shape[1]), part.dtype)
        self._c[response.first_row : response.first_row + len(part)] = part

    def result(self) -> Array:
        assert self._c is not None, "the server sends at least one reply"
        return self._c

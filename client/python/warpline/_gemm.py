"""Makes the requests of a GEMM and assembles its result."""

import threading
from typing import Final

import numpy as np

from warpline._arrays import NUMPY_TYPES, Array, Rows, cut, tensor
from warpline._errors import InvalidArgumentError
from warpline._job import Shape
from warpline._weights import Source
from warpline._wire import Parts, frame, split
from warpline.v1 import warpline_pb2 as pb

# Stands in for an N that is not known yet. A call that would be one range even with weights this
# wide is sent without first asking for their shape.
_WIDE = 1 << 16


class GemmJob:
    kind: Final = "gemm"
    uses_shape: Final = True
    needs_shape: Final = False

    def __init__(self, a: Rows, result_dtype: pb.DType, first_row: int, piece_bytes: int) -> None:
        self.row_count = a.shape[0]
        self._a = a
        self._result_dtype = result_dtype
        self._first_row = first_row
        self._piece_bytes = piece_bytes
        self._inline: dict[str, Parts] = {}
        self._inline_shape: Shape | None = None
        self._result_row_bytes = 0
        self._mutex = threading.Lock()
        self._c: Array | None = None

    def try_to_carry(self, b: Source) -> bool:
        """Puts `b` in the request itself, if one small request can carry the whole call."""
        if b.matrix.nbytes <= self._piece_bytes and len(self.cut(b.shape)) == 1:
            self._inline, self._inline_shape = {"b": tensor(b.matrix)}, b.shape
        return bool(self._inline)

    def cut(self, weights_shape: Shape | None) -> list[slice]:
        a = self._a
        columns, depth = self._inline_shape or weights_shape or (_WIDE, a.shape[1])
        # The server would report a range's shape, and only after the operand has been sent.
        if depth != a.shape[1]:
            raise InvalidArgumentError(
                f"gemm: a is {list(a.shape)} but b is {[columns, depth]}; "
                f"b must be [N, {a.shape[1]}], since C = A·Bᵀ"
            )
        self._c = None
        self._result_row_bytes = columns * (4 if self._result_dtype == pb.D_TYPE_F32 else 2)
        return cut(self.row_count, max(a.row_bytes, self._result_row_bytes), self._piece_bytes)

    def request(self, rows: slice, weights: str | None) -> Parts:
        # An f32 or f64 `a` travels as f32, so the server itself knows to refuse an overflow.
        request = pb.GemmRequest(
            weights=weights, result_dtype=self._result_dtype, first_row=self._first_row + rows.start
        )
        return frame(request, a=tensor(self._a[rows]), **self._inline)

    def reply_bytes(self, rows: slice) -> int:
        return int(rows.stop - rows.start) * self._result_row_bytes

    def accept(self, rows: slice, reply: memoryview) -> None:
        response, body = split(pb.GemmResponse, reply, "c")
        c, data = split(pb.Tensor, body, "data")
        part = np.frombuffer(data, NUMPY_TYPES[c.dtype]).reshape(tuple(c.shape))
        with self._mutex:
            # A retry of a lone range may meet another version of a name, of another shape or type.
            if self._c is None or (self._c.shape[1], self._c.dtype) != (part.shape[1], part.dtype):
                self._c = np.empty((self.row_count, part.shape[1]), part.dtype)
        first = response.first_row - self._first_row
        self._c[first : first + len(part)] = part

    def result(self) -> Array:
        assert self._c is not None, "the server sends at least one reply"
        return self._c

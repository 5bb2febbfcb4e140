"""Makes the requests of a GEMM and assembles its result."""

import threading
from typing import Any, Final

import numpy as np

from warpline._arrays import (
    NUMPY_TYPES,
    Array,
    Rows,
    as_array,
    cut,
    is_tensor,
    tensor,
    type_of,
)
from warpline._errors import InvalidArgumentError
from warpline._job import Shape
from warpline._pool import Pool
from warpline._shared.loan import Loan, is_in_place, most_shared_rows
from warpline._shared.memory import share_if_whole
from warpline._weights import Source
from warpline._wire import Parts, frame
from warpline.v1 import warpline_pb2 as pb

# Stands in for an N that is not known yet. A call that would be one range even with weights this
# wide is sent without first asking for their shape.
_WIDE = 1 << 16


class GemmJob:
    kind: Final = "gemm"
    uses_shape: Final = True
    needs_shape: Final = False

    def __init__(self, a: Rows, result_dtype: pb.DType, first_row: int, pool: Pool) -> None:
        self.row_count = a.shape[0]
        self._a = a
        self._result_dtype = result_dtype
        self._refuse_overflow = False
        self._first_row = first_row
        self._pool = pool
        self._piece_bytes = pool.piece_bytes
        self.may_share, self.must_share = True, False
        self._b: Array | None = None  # If the request carries it.
        self._columns: int | None = None  # N, once it is known or likely.
        self._result_row_bytes = 0
        self._mutex = threading.Lock()
        self._out: Array | None = None
        self._c: Array | None = None

    def write_into(self, out: Any, b: Array | None) -> None:
        """Makes the caller's `out` the result. `b` is the operand, if that is an array."""
        if not (isinstance(out, np.ndarray) or is_tensor(out)):
            raise InvalidArgumentError(f"out: got a {type(out).__name__}; expected an array")
        c, leading = as_array("out", out), self._a.leading
        problem = None
        if c.ndim == 0 or c.shape[:-1] != leading:
            problem = f"shape is {list(c.shape)}; expected {[*leading, 'N']}".replace("'", "")
        elif c.dtype not in NUMPY_TYPES.values():
            problem = f"dtype is {c.dtype}; expected float16, bfloat16 or float32"
        elif self._result_dtype not in (pb.D_TYPE_UNSPECIFIED, type_of(c)):
            problem = f"dtype is {c.dtype}, but result_dtype is {NUMPY_TYPES[self._result_dtype]}"
        elif not c.flags.writeable:
            problem = "it is read-only"
        elif c.ndim > 2 and not c.flags.c_contiguous:
            problem = "with more than two dimensions, it must be contiguous"
        elif any(one is not None and np.may_share_memory(c, one) for one in (self._a.array, b)):
            problem = "it may overlap an operand"
        if problem:
            raise InvalidArgumentError(f"out: {problem}")
        self._refuse_overflow = not self._result_dtype and self._a.dtype.itemsize > 2
        self._result_dtype = type_of(c)
        self._out = c.reshape(self.row_count, c.shape[-1])
        if self._pool.regions:
            share_if_whole(c)

    def try_to_carry(self, b: Source) -> bool:
        """Puts `b` in the request itself, if one request can carry the whole call."""
        if b.matrix.nbytes <= self._piece_bytes:
            self._b = b.matrix if len(self.cut(b.shape)) == 1 else None
        return self._b is not None

    def cut(self, weights_shape: Shape | None) -> list[slice]:
        a, shape = self._a, weights_shape if self._b is None else self._b.shape
        if shape is None and self._out is not None:
            shape = (self._out.shape[1], a.shape[1])
        columns, depth = shape or (_WIDE, a.shape[1])
        # The server would report a range's shape, and only after the operand has been sent.
        if depth != a.shape[1]:
            raise InvalidArgumentError(
                f"gemm: a is {list(a.shape)} but b is {[columns, depth]}; "
                f"b must be [N, {a.shape[1]}], since C = A·Bᵀ"
            )
        self._check_out(columns)
        self._c, self._columns = self._out, columns if shape else None
        self._result_row_bytes = columns * (4 if self._result_dtype == pb.D_TYPE_F32 else 2)
        row_bytes = max(a.row_bytes, self._result_row_bytes)
        is_large = shape is not None and self._pool.would_share(self.row_count * row_bytes)
        self.must_share = self.may_share and is_large
        if not self.must_share:
            return cut(self.row_count, row_bytes, self._piece_bytes)
        copied = [
            0 if array is not None and is_in_place(array) else size
            for array, size in [(a.array, a.row_bytes), (self._out, self._result_row_bytes)]
        ]
        most = most_shared_rows(
            a.row_bytes + self._result_row_bytes, max(copied), self._piece_bytes
        )
        return cut(self.row_count, 0, self._piece_bytes, most)

    def _check_out(self, columns: int) -> None:
        if self._out is not None and self._out.shape[1] != columns:
            raise InvalidArgumentError(
                f"out: got {self._out.shape[1]} columns; expected {columns}, as b has rows"
            )

    def request(self, rows: slice, weights: str | None, loan: Loan | None = None) -> Parts:
        describe, into = tensor, None
        if loan:
            describe = loan.tensor
            if self._columns is not None:
                size = (rows.stop - rows.start) * self._result_row_bytes
                into = loan.lend_for_result(size, None if self._out is None else self._out[rows])
        # An f32 or f64 `a` travels as f32, so the server itself knows to refuse an overflow.
        request = pb.GemmRequest(
            weights=weights,
            result_dtype=self._result_dtype,
            first_row=self._first_row + rows.start,
            refuse_overflow=self._refuse_overflow,
            into=into,
        )
        if self._b is None:
            return frame(request, a=describe(self._a[rows]))
        return frame(request, a=describe(self._a[rows]), b=describe(self._b))

    def payload_bytes(self, rows: slice) -> int:
        # Too high a guess at N would make every small call look large.
        row_bytes = self._a.row_bytes + (self._result_row_bytes if self._columns else 0)
        return int(rows.stop - rows.start) * row_bytes + (0 if self._b is None else self._b.nbytes)

    def accept(self, rows: slice, response: pb.RunResponse, data: memoryview | None) -> None:
        c = response.gemm.c
        if data is not None and not data:
            return
        part = np.frombuffer(c.data if data is None else data, NUMPY_TYPES[c.dtype])
        part = part.reshape(c.shape[:])
        self._check_out(part.shape[1])
        with self._mutex:
            # A retry of a lone range may meet another version of a name, of another shape or type.
            if self._c is None or (self._c.shape[1], self._c.dtype) != (part.shape[1], part.dtype):
                self._c = np.empty((self.row_count, part.shape[1]), part.dtype)
        first = response.gemm.first_row - self._first_row
        self._c[first : first + len(part)] = part

    def result(self) -> Array:
        assert self._c is not None, "the server sends at least one reply"
        return self._c

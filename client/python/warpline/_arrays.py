"""Turns callers' arrays and tensors into matrices, and cuts those into row ranges."""

import math
import os
import sys
from typing import Any, cast

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from warpline._errors import InvalidArgumentError
from warpline._wire import Parts, frame
from warpline.v1 import warpline_pb2 as pb

Array = NDArray[Any]

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
_RAW_PAIR = np.dtype("V2")
NUMPY_TYPES: dict[int, np.dtype[Any]] = {
    pb.D_TYPE_F32: np.dtype("<f4"),
    pb.D_TYPE_F16: np.dtype("<f2"),
    pb.D_TYPE_BF16: BFLOAT16,
}
_WIRE_TYPES = {np.float32: pb.D_TYPE_F32, np.float16: pb.D_TYPE_F16, BFLOAT16.type: pb.D_TYPE_BF16}

# Keeps a range of short rows under the server's row limit, and its reply small.
_MAX_RANGE_ROWS = 4096


def _torch_of(value: object) -> Any:
    """The torch module if `value` is a tensor, else None. Never imports it."""
    torch = sys.modules.get("torch")
    return torch if torch and isinstance(value, torch.Tensor) else None


def gradients_are_on() -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and torch.is_grad_enabled())


def wants_gradient(value: Any) -> bool:
    """Whether autograd would follow `value` through an operation of torch's own."""
    return bool(_torch_of(value) and value.requires_grad and gradients_are_on())


def as_array(name: str, value: Any) -> Array:
    """A view of `value`, where it has memory to share."""
    if type(value) is np.ndarray and value.dtype.kind != "V":
        return value
    if isinstance(value, np.ma.MaskedArray):
        raise InvalidArgumentError(f"{name}: a masked array's mask would be lost; use its filled()")
    try:
        if not (torch := _torch_of(value)):
            array = np.asarray(value)
            # A .npy file has no name for bfloat16, so NumPy loads one as two raw bytes.
            return array.view(BFLOAT16) if array.dtype == _RAW_PAIR else array
        if value.dtype == torch.bfloat16:
            return cast(Array, np.asarray(value.detach().view(torch.int16)).view(BFLOAT16))
        return np.asarray(value.detach())
    except (RuntimeError, TypeError, ValueError) as error:
        raise InvalidArgumentError(f"{name}: {error}") from None


def like(model: object, array: Array) -> Any:
    """`array` as a torch tensor if `model` is one."""
    if not (torch := _torch_of(model)):
        return array
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _round_to_odd(exact: Array, nearest: Array) -> None:
    """Changes float32 `nearest` so that it rounds to 16 bits as float64 `exact` itself would.

    No value becomes zero here, so the server can still tell when its rounding leaves only zeros.
    """
    inexact, too_large = nearest != exact, np.abs(nearest) > np.abs(exact)
    bits = nearest.view(np.uint32)
    bits -= too_large
    bits |= inexact


def as_rows(name: str, value: ArrayLike) -> tuple[Array, tuple[int, ...]]:
    """An operand of shape [..., K] as a matrix of K columns, and its leading dimensions."""
    if not isinstance(value, str | os.PathLike):
        value = as_array(name, value)
        if value.ndim > 0:
            *leading, columns = value.shape
            rows = value.reshape(math.prod(leading), columns)
            return as_matrix(name, rows, operand=True), tuple(leading)
    return as_matrix(name, value, operand=True), ()


def as_matrix(name: str, value: ArrayLike, *, operand: bool) -> Array:
    """`value` with two dimensions and a wire type, in any layout. Only float64 is copied.

    An `operand` is one that the server will round to 16 bits.
    """
    if isinstance(value, str | os.PathLike):
        raise InvalidArgumentError(f"{name}: expected an array; numpy.load reads one from a file")
    array = as_array(name, value)
    if array.ndim not in (1, 2):
        hint = "; [:, -1] takes each sequence's last position" if array.ndim == 3 else ""
        raise InvalidArgumentError(
            f"{name}: shape {list(array.shape)} is not a matrix or a row{hint}"
        )
    if array.dtype.type is np.float64:
        try:
            with np.errstate(over="raise", under="ignore"):
                exact, array = array, array.astype(np.float32)
        except FloatingPointError:
            raise InvalidArgumentError(f"{name}: a finite value does not fit in f32") from None
        if operand:
            _round_to_odd(exact, array)
    if array.dtype.type not in _WIRE_TYPES:
        raise InvalidArgumentError(
            f"{name}: dtype is {array.dtype}; expected float16, bfloat16, float32 or float64"
        )
    return array if array.ndim == 2 else array[None]


def wire_type(name: str, dtype: DTypeLike) -> pb.DType:
    """Takes NumPy's and torch's dtypes, and their names."""
    if str(dtype).startswith("torch."):
        dtype = str(dtype).removeprefix("torch.")
    try:
        return _WIRE_TYPES[np.dtype(dtype).type]
    except (KeyError, TypeError, ValueError):
        raise InvalidArgumentError(f"{name}: {dtype} is not float16, bfloat16 or float32") from None


def type_of(matrix: Array) -> pb.DType:
    return _WIRE_TYPES[matrix.dtype.type]


def payload(rows: Array) -> memoryview:
    """The little-endian, row-major bytes. Copies only if `rows` is not laid out that way."""
    dense = np.ascontiguousarray(rows, NUMPY_TYPES[type_of(rows)])
    return dense.reshape(-1).view(np.uint8).data


def tensor(rows: Array) -> Parts:
    """`rows` as a serialized Tensor."""
    return frame(pb.Tensor(dtype=type_of(rows), shape=rows.shape), data=[payload(rows)])


def row_size(matrix: Array) -> int:
    return int(matrix.shape[1] * matrix.itemsize)


def cut(rows: int, row_bytes: int, piece_bytes: int) -> list[slice]:
    """Ranges of at most `piece_bytes`, or of one row. Zero rows give one empty range."""
    step = min(max(piece_bytes // max(row_bytes, 1), 1), _MAX_RANGE_ROWS)
    return [slice(first, min(first + step, rows)) for first in range(0, max(rows, 1), step)]


def cut_uneven(sizes: Array, piece_bytes: int) -> list[slice]:
    """As `cut`, for at least one row, where each has its own size."""
    totals = np.concatenate([[0], np.cumsum(sizes)])
    ranges = [slice(0, 0)]
    while (first := ranges[-1].stop) < len(sizes):
        fits = int(np.searchsorted(totals, totals[first] + piece_bytes, "right")) - 1
        ranges.append(slice(first, min(max(fits, first + 1), first + _MAX_RANGE_ROWS)))
    return ranges[1:]

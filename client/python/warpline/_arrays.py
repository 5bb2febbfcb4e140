"""Turns callers' arrays and tensors into matrices, and cuts those into row ranges."""

import functools
import math
import os
import sys
from typing import Any, cast

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from warpline._errors import InvalidArgumentError
from warpline._wire import Parts, delimited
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
MAX_RANGE_ROWS = 4096


def _torch_of(value: object) -> Any:
    """The torch module if `value` is a tensor, else None. Never imports it."""
    torch = sys.modules.get("torch")
    return torch if torch and isinstance(value, torch.Tensor) else None


def is_tensor(value: object) -> bool:
    return _torch_of(value) is not None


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


def on_host(name: str, value: Any) -> Any:
    """Copies a torch tensor from its device, unless that is the CPU."""
    try:
        return value.detach().cpu() if _torch_of(value) else value
    except RuntimeError as error:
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


def _as_floats(name: str, value: ArrayLike, *, any_rank: bool) -> Array:
    if type(value) is not np.ndarray and isinstance(value, str | os.PathLike):
        raise InvalidArgumentError(f"{name}: expected an array; numpy.load reads one from a file")
    array = as_array(name, value)
    if array.ndim == 0 or (array.ndim > 2 and not any_rank):
        hint = "; [:, -1] takes each sequence's last position" if array.ndim == 3 else ""
        raise InvalidArgumentError(
            f"{name}: shape {list(array.shape)} is not a matrix or a row{hint}"
        )
    if array.dtype.type not in _WIRE_TYPES and array.dtype.type is not np.float64:
        raise InvalidArgumentError(
            f"{name}: dtype is {array.dtype}; expected float16, bfloat16, float32 or float64"
        )
    return array


def _narrow(name: str, array: Array, *, operand: bool) -> Array:
    """Makes float32 of float64. An `operand` is one that the server will round to 16 bits."""
    if array.dtype.type is not np.float64:
        return array
    try:
        with np.errstate(over="raise", under="ignore"):
            nearest = array.astype(np.float32)
    except FloatingPointError:
        raise InvalidArgumentError(f"{name}: a finite value does not fit in f32") from None
    if operand:
        _round_to_odd(array, nearest)
    return nearest


def as_matrix(name: str, value: ArrayLike, *, operand: bool) -> Array:
    """`value` with two dimensions and a wire type, in any layout. Only float64 is copied."""
    array = _narrow(name, _as_floats(name, value, any_rank=False), operand=operand)
    return array if array.ndim == 2 else array[None]


class Rows:
    """An input of shape [..., K], seen as a matrix of K columns. It is never copied whole."""

    def __init__(self, name: str, value: ArrayLike, *, operand: bool, any_rank: bool) -> None:
        array = _as_floats(name, value, any_rank=any_rank)
        self._name = name
        self._operand = operand
        self.dtype = array.dtype
        self.leading: tuple[int, ...] = array.shape[:-1]
        self.shape: tuple[int, int] = (math.prod(self.leading), array.shape[-1])
        self.row_bytes = self.shape[1] * min(array.itemsize, 4)
        # Reshaping a view such as hidden[:, :-1] would copy it.
        if array.ndim == 1 or (array.ndim > 2 and array.flags.c_contiguous):
            array = array.reshape(self.shape)
        self.array = array

    def __getitem__(self, rows: slice) -> Array:
        """A matrix with a wire type."""
        if self.array.ndim == 2:
            part = self.array[rows]
        else:
            part = self.array[np.unravel_index(np.arange(rows.start, rows.stop), self.leading)]
        return _narrow(self._name, part, operand=self._operand)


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


@functools.lru_cache(maxsize=256)
def _tensor_header(dtype: pb.DType, shape: tuple[int, ...]) -> bytes:
    return pb.Tensor(dtype=dtype, shape=shape).SerializeToString()


def tensor(rows: Array) -> Parts:
    """`rows` as a serialized Tensor."""
    header = _tensor_header(type_of(rows), rows.shape)
    return [header, *delimited(pb.Tensor, "data", [payload(rows)])]


def row_size(matrix: Array) -> int:
    return int(matrix.shape[1] * matrix.itemsize)


def cut(
    rows: int, row_bytes: int, piece_bytes: int, most_rows: int = MAX_RANGE_ROWS
) -> list[slice]:
    """Ranges of at most `piece_bytes`, or of one row. Zero rows give one empty range."""
    step = min(max(piece_bytes // row_bytes, 1), most_rows) if row_bytes else most_rows
    if rows <= step:
        return [slice(0, rows)]
    return [slice(first, min(first + step, rows)) for first in range(0, rows, step)]


def cut_uneven(sizes: Array, piece_bytes: int, most_rows: int) -> list[slice]:
    """As `cut`, for at least one row, where each has its own size."""
    totals = np.concatenate([[0], np.cumsum(sizes)])
    ranges = [slice(0, 0)]
    while (first := ranges[-1].stop) < len(sizes):
        fits = int(np.searchsorted(totals, totals[first] + piece_bytes, "right")) - 1
        ranges.append(slice(first, min(max(fits, first + 1), first + most_rows)))
    return ranges[1:]

"""Maps one tensor of a .npy or .safetensors file. The twin of tensor/file/tensor_file.h.

The arrays are read-only views of the file, so its bytes are read only as they are used. A file
may be replaced or deleted while such an array lives, but not written over.
"""

import json
import math
import os
import re
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from warpline._arrays import BFLOAT16, Array
from warpline._errors import InvalidArgumentError

LFS_START = b"version https://git-lfs"
LFS_POINTER = "is a Git LFS pointer; fetch the real file with `git lfs pull`"

_NPY_START = b"\x93NUMPY"
_MAX_HEADER_BYTES = 100_000_000  # The limit of the .safetensors format.
_STORED_TYPES: dict[str, np.dtype[Any]] = {
    "F16": np.dtype("<f2"),
    "BF16": BFLOAT16,
    "F32": np.dtype("<f4"),
    "F64": np.dtype("<f8"),
    "I32": np.dtype("<i4"),
    "I64": np.dtype("<i8"),
    "U32": np.dtype("<u4"),
    "U64": np.dtype("<u8"),
}
_SAVE_IT = "save the tensor with numpy.save or safetensors"
_FOREIGN = {
    b"PK\x03\x04": f"is a zip archive, as .npz and PyTorch's .pt files are; {_SAVE_IT}",
    LFS_START: LFS_POINTER,
    b"\x80": f"is a Python pickle; {_SAVE_IT}",
    b"\x1f\x8b": "is compressed with gzip; unpack it first",
    b"GGUF": "is a GGUF model; use the model's .safetensors checkpoint",
    b"\x89HDF": f"is an HDF5 file; {_SAVE_IT}",
}


@dataclass(frozen=True)
class Entry:
    """A tensor as a .safetensors header describes it. Its type may be one that cannot be read."""

    name: str
    dtype: str
    shape: list[int]
    offset: int  # From the start of the file.
    size: int  # In bytes.


@contextmanager
def at_path(path: str) -> Iterator[None]:
    """Puts `path` in front of the message of an error."""
    try:
        yield
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{path}: {error}") from None
    except OSError as error:
        raise InvalidArgumentError(f"{path}: cannot open: {error.strerror}") from None


def printable(text: str) -> str:
    """Text from a file, made short and safe for a terminal or a log."""
    data = text.encode(errors="surrogatepass")
    escaped = data[:120].decode("latin-1").encode("unicode_escape").decode()
    return re.sub("(['\"])", r"\\\1", escaped) + ("..." if len(data) > 120 else "")


def shape_text(shape: Sequence[int]) -> str:
    return f"[{', '.join(map(str, shape[:8]))}{', ...' if len(shape) > 8 else ''}]"


def list_largest(entries: Sequence[Entry]) -> str:
    """Lines to end an error with: the 20 largest tensors, with their types and shapes."""
    ranked = sorted(entries, key=lambda entry: (-entry.size, entry.name))
    lines = [
        f"{printable(e.name)}  {printable(e.dtype)} {shape_text(e.shape)}" for e in ranked[:20]
    ]
    if len(ranked) > 20:
        lines.append(f"and {len(ranked) - 20} more")
    return "".join(f"\n  {line}" for line in lines)


def file_size(path: str) -> int:
    """Refuses anything but a regular file. Opening a pipe would wait for a writer."""
    info = os.stat(path)
    if stat.S_ISDIR(info.st_mode):
        raise InvalidArgumentError("is a directory; name a .npy or .safetensors file")
    if not stat.S_ISREG(info.st_mode):
        raise InvalidArgumentError("is a pipe or a device; save the tensor to a file first")
    return info.st_size


def _require(size: int, needed: int) -> None:
    if size < needed:
        raise InvalidArgumentError(f"is truncated: it has {size} bytes and needs at least {needed}")


def _is_npy(path: str) -> bool:
    """False for a .safetensors file. For any other file, the error says what it is."""
    file_size(path)
    with open(path, "rb") as file:
        start = file.read(64)
    # Safetensors has no magic: look for the high half of a small length, and then JSON.
    if start.startswith(_NPY_START) or start[4:9] == b"\0\0\0\0{":
        return start.startswith(_NPY_START)
    if not start:
        raise InvalidArgumentError("is empty")
    for magic, description in _FOREIGN.items():
        if start.startswith(magic):
            raise InvalidArgumentError(description)
    raise InvalidArgumentError(
        "is text, not a .npy or .safetensors file; save the tensor with numpy.save"
        if re.fullmatch(rb"[ -~\s]*", start)
        else "is not a .npy or .safetensors file, or is truncated in its first bytes"
    )


def _parse_entry(name: str, fields: Any, data_at: int) -> Entry:
    dtype, shape, (start, end) = fields["dtype"], fields.get("shape", []), fields["data_offsets"]
    if not (isinstance(dtype, str) and dtype and isinstance(shape, list) and len(shape) <= 64):
        raise ValueError
    if not all(type(n) is int and 0 <= n < 2**63 for n in [*shape, start, end]) or start > end:
        raise ValueError
    return Entry(name, dtype, shape, data_at + start, end - start)


def read_entries(path: str) -> list[Entry]:
    """The tensors of a .safetensors file. Errors do not repeat the path."""
    if _is_npy(path):
        raise InvalidArgumentError("is not a .safetensors file")
    size = file_size(path)
    with open(path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > _MAX_HEADER_BYTES:
            raise InvalidArgumentError(
                f"has a .safetensors header of {length} bytes; the limit is {_MAX_HEADER_BYTES}"
            )
        _require(size, 8 + length)
        text = file.read(length)
    try:
        header = json.loads(text.decode())
        header.pop("__metadata__", None)
        entries = [_parse_entry(name, fields, 8 + length) for name, fields in header.items()]
    except (KeyError, RecursionError, TypeError, ValueError):
        raise InvalidArgumentError(
            "has a damaged .safetensors header; expected JSON with a dtype, a shape and "
            "data_offsets for each tensor"
        ) from None
    # A download that stopped early is reported even if the chosen tensor arrived.
    _require(size, max((entry.offset + entry.size for entry in entries), default=0))
    return entries


def _choose(entries: list[Entry], name: str) -> Entry:
    if not entries:
        raise InvalidArgumentError("holds no tensors")
    if not name:
        if len(entries) == 1:
            return entries[0]
        raise InvalidArgumentError(
            f"holds {len(entries)} tensors; choose one with FILE:TENSOR{list_largest(entries)}"
        )
    for entry in entries:
        if entry.name == name:
            return entry
    raise InvalidArgumentError(
        f"has no tensor '{printable(name)}'. Its largest are:{list_largest(entries)}"
    )


def _map_safetensors(path: str, name: str) -> Array:
    entry = _choose(read_entries(path), name)
    if entry.dtype not in _STORED_TYPES:
        raise InvalidArgumentError(
            f"tensor '{printable(entry.name)}' has type {printable(entry.dtype)}; expected F16, "
            "BF16, F32, F64 or a 32- or 64-bit integer type"
        )
    dtype = _STORED_TYPES[entry.dtype]
    if (needed := math.prod(entry.shape) * dtype.itemsize) != entry.size:
        raise InvalidArgumentError(
            f"tensor '{printable(entry.name)}' of {entry.dtype} {shape_text(entry.shape)} needs "
            f"{needed} bytes, but its data_offsets give {entry.size}"
        )
    data = np.memmap(path, np.uint8, "r")[entry.offset : entry.offset + entry.size]
    try:
        return data.view(dtype).reshape(entry.shape)
    except ValueError:  # An empty tensor can claim any sizes beside its 0.
        raise InvalidArgumentError(f"shape {shape_text(entry.shape)} is too large") from None


def _map_npy(path: str, name: str) -> Array:
    if name:
        raise InvalidArgumentError(f"is a .npy file, whose tensor has no name; leave out ':{name}'")
    try:
        array: Array = np.load(path, mmap_mode="r")
    except Exception as error:  # NumPy lets several kinds out of its header parser.
        raise InvalidArgumentError(f"cannot be read as .npy: {printable(str(error))}") from None
    # NumPy has no bfloat16; "V2" is what it writes for the one from ml_dtypes.
    return array.view(BFLOAT16) if array.dtype == np.dtype("V2") else array


def map_tensor(path: str, name: str) -> Array:
    """The tensor as it is stored. An empty `name` stands for the file's only tensor."""
    with at_path(path):
        array = _map_npy(path, name) if _is_npy(path) else _map_safetensors(path, name)
    if array.ndim > 2:
        hint = ", or keep each sequence's last position with [:, -1]" if array.ndim == 3 else ""
        raise InvalidArgumentError(
            f"{path}{':' if name else ''}{name}: has shape {shape_text(array.shape)}; "
            f"reshape it to [rows, columns]{hint}"
        )
    return array

"""Regions: memory that a server can map, and that can be taken back from it in place."""

import bisect
import contextlib
import ctypes
import functools
import itertools
import math
import mmap
import operator
import os
import threading
import weakref
from typing import Any

import numpy as np

from warpline._arrays import Array
from warpline._errors import InvalidArgumentError
from warpline._fork import watch_forks

CAN_SHARE = hasattr(os, "memfd_create")
_MAP_FIXED = 0x10  # The mmap module lacks it.
_numbers = itertools.count(1)


@functools.cache
def _libc_mmap() -> Any:
    function = ctypes.CDLL(None, use_errno=True).mmap
    function.restype = ctypes.c_void_p
    function.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    return function


def address_of(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


class Memfd:
    """The sealed file behind a region. Servers know it by `number`, which is never used again."""

    def __init__(self, size: int) -> None:
        import fcntl  # Windows lacks it.

        self.number = next(_numbers)
        self.descriptor = os.memfd_create("warpline", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        os.ftruncate(self.descriptor, size)
        fcntl.fcntl(self.descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)


class Region(mmap.mmap):
    """Zeroed memory, which is freed with the last array that views it. Thread-safe."""

    def __new__(cls, size: int) -> "Region":
        # This reserves the addresses, and unmaps whatever is at them in the end.
        return super().__new__(cls, -1, size, flags=mmap.MAP_PRIVATE)

    def __init__(self, size: int) -> None:
        self.address = address_of(self.view(0, size))
        self.memfd: Memfd | None = Memfd(size)  # None while it is ordinary memory.
        self._map(self.memfd, mmap.MAP_SHARED)
        self._mutex = threading.Lock()
        watch_forks(self)

    def view(self, offset: int, size: int) -> Array:
        return np.frombuffer(self, np.uint8, size, offset)

    def share_anew(self) -> None:
        """If it is ordinary memory, makes it shareable again. Nobody may write to it meanwhile."""
        with self._mutex:
            if self.memfd is None:
                memfd = Memfd(len(self))
                with mmap.mmap(memfd.descriptor, len(self)) as copy:
                    copy.write(self)
                self._map(memfd, mmap.MAP_SHARED)
                self.memfd = memfd

    def take_back(self, memfd: Memfd, offset: int, size: int) -> None:
        """Keeps a server's later writes to these bytes of `memfd` from showing in the region."""
        with self._mutex:
            if self.memfd is memfd:
                self.memfd = None
                self._map(memfd, mmap.MAP_PRIVATE)
        # A page of a private mapping follows the file until it is first written.
        data = self.view(offset, size)
        data[:1] |= 0
        data[-offset % mmap.PAGESIZE :: mmap.PAGESIZE] |= 0

    def forked(self) -> None:
        """A child's writes must not reach its parent, or its parent's server."""
        self._mutex = threading.Lock()
        if self.memfd:
            self.take_back(self.memfd, 0, 0)

    def _map(self, memfd: Memfd, sharing: int) -> None:
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, sharing | _MAP_FIXED
        mapped = _libc_mmap()(self.address, len(self), access, flags, memfd.descriptor, 0)
        if mapped != self.address:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class _Arrays:
    """The regions behind users' arrays, by address. Any client may use any of them."""

    def __init__(self) -> None:
        self._sorted: list[tuple[int, weakref.ref[Region]]] = []
        self.forked()
        watch_forks(self)

    def forked(self) -> None:
        self._mutex = threading.Lock()

    def add(self, region: Region) -> None:
        with self._mutex:
            entries = [entry for entry in self._sorted if entry[1]() is not None]
            bisect.insort(entries, (region.address, weakref.ref(region)), key=_ADDRESS)
            self._sorted = entries

    def locate(self, array: Array) -> tuple[Region, int] | None:
        """The region that a contiguous array is in, with the array's offset."""
        if not (entries := self._sorted) or not array.flags.c_contiguous:
            return None
        address = address_of(array)
        index = bisect.bisect(entries, address, key=_ADDRESS)
        if not index or (region := entries[index - 1][1]()) is None:
            return None
        offset = address - region.address
        return (region, offset) if offset + array.nbytes <= len(region) else None


_ADDRESS = operator.itemgetter(0)
_arrays = _Arrays()
locate = _arrays.locate


def share_if_whole(result: Array) -> None:
    """A region that was taken back is shared again once a call will overwrite all of it."""
    if (found := locate(result)) and result.nbytes == len(found[0]):
        with contextlib.suppress(OSError):  # It still works as ordinary memory.
            found[0].share_anew()


def new_array(shape: Any, dtype: Any, *, shared: bool) -> Array:
    """Zeros, in a region of their own if `shared`."""
    try:
        kind = np.dtype(dtype)
        if kind.hasobject:
            raise TypeError("Python objects cannot be shared")
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(f"dtype: {error}") from None
    try:
        sizes = [operator.index(size) for size in (shape if np.iterable(shape) else [shape])]
        if min(sizes, default=0) < 0:
            raise ValueError(f"{sizes} has a negative size")
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(f"shape: {error}") from None
    if not shared or not (size := math.prod(sizes) * kind.itemsize):
        return np.zeros(sizes, kind)
    _arrays.add(region := Region(size))
    return np.frombuffer(region, kind).reshape(sizes)

"""Allocating arrays, and aligned memory for arenas and weights."""

from __future__ import annotations

import math
import mmap
from contextlib import suppress

import numpy as np

from tensorkiln.errors import LimitError
from tensorkiln.graph.types import MAX_TENSOR_BYTES
from tensorkiln.runtime.text_format import format_bytes
from tensorkiln.tensor.dtypes import Array
from tensorkiln.tensor.memory import ALIGNMENT

_MAX_COPIED = 2**20  # bytes; a larger constant may be mapped from a file, and stays there
_MIN_MAPPED = 2**18  # bytes
_HUGE_PAGE = 2**21  # bytes


class _Pages(mmap.mmap):
    """A mapping that no file is behind."""


def allocate(shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> Array:
    nbytes = math.prod(max(size, 1) for size in shape) * dtype.itemsize
    try:
        if nbytes <= MAX_TENSOR_BYTES:
            return np.empty(shape, dtype)
    except MemoryError:
        pass
    raise _no_memory(nbytes)


def allocate_block(nbytes: int) -> Array:
    """Aligned bytes. Large ones go back to the system when freed, where malloc would keep them."""
    if nbytes < _MIN_MAPPED or nbytes > MAX_TENSOR_BYTES:
        return aligned_bytes(nbytes)
    if nbytes < _HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return np.frombuffer(_mapped(nbytes), np.uint8)
    # Linux aligns a mapping to huge pages if its length is. A last, partial one would be wasteful.
    whole, pages = nbytes - nbytes % _HUGE_PAGE, _mapped(nbytes + -nbytes % _HUGE_PAGE)
    with suppress(OSError):  # a kernel may be built without huge pages
        pages.madvise(mmap.MADV_NOHUGEPAGE)
        pages.madvise(mmap.MADV_HUGEPAGE, 0, whole)
    return np.frombuffer(pages, np.uint8, nbytes)


def require_memory(nbytes: int) -> None:
    """Raise unless this much can be allocated. For use before code that aborts without memory."""
    _mapped(nbytes).close()


def _mapped(nbytes: int) -> mmap.mmap:
    try:
        return _Pages(-1, nbytes, access=mmap.ACCESS_COPY)  # private, so a fork gets a copy
    except OSError:
        raise _no_memory(nbytes) from None


def _no_memory(nbytes: int) -> LimitError:
    return LimitError(f"there is not enough memory for another {format_bytes(nbytes)}")


def aligned_bytes(nbytes: int) -> Array:
    block = allocate((nbytes + ALIGNMENT,), np.dtype(np.uint8))
    start = -block.ctypes.data % ALIGNMENT
    return block[start : start + nbytes]


def is_mapped(array: Array) -> bool:
    """Whether the array is mapped from a file."""
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    return isinstance(owner, mmap.mmap) and not isinstance(owner, _Pages)


class WeightStore:
    """A bump allocator. Adjacent weights share huge pages, and prefetching continues across."""

    def __init__(self) -> None:
        self._free = aligned_bytes(0)
        self._taken = 0

    def take(self, shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> Array:
        nbytes = math.prod(shape) * dtype.itemsize
        room = nbytes + -nbytes % ALIGNMENT
        if room > len(self._free):
            self._free = aligned_bytes(max(room, self._taken))  # untouched pages cost nothing
        array = self._free[:nbytes].view(dtype).reshape(shape)
        self._free = self._free[room:]
        self._taken += room
        return array

    def copy(self, array: Array) -> Array:
        copied = self.take(array.shape, array.dtype)
        copied[...] = array
        return copied

    def keep(self, array: Array) -> Array:
        """The array itself if kernels can read it well, and otherwise a dense, aligned copy."""
        usable = array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative
        is_placed = array.nbytes > _MAX_COPIED or array.ctypes.data % ALIGNMENT == 0
        if usable and is_placed:
            return array
        return self.copy(array.astype(array.dtype.newbyteorder("="), copy=False))

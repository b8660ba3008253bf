"""Reading a table at a vector of indices. A small one is held in registers: gathers are slow."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from tensorkiln.backends.cpu.llvm import I8, I32, Type, Val
from tensorkiln.runtime.target import Target
from tensorkiln.tensor.dtypes import Array

_MAX_PIECES = 8  # beyond this, selecting among permutes costs as much as a gather
_LARGEST_PIECE = 128  # bytes
_SHUFFLED_BYTES = 16  # that `pshufb` picks from


def _piece_size(target: Target, element: Type) -> int:
    """How many entries one instruction picks from."""
    if target.has_avx512:
        return _LARGEST_PIECE // element.nbytes
    return 8 if "avx2" in target.features and element.bits == 32 else 1


def lookup_cycles(target: Target, element: Type, entries: int) -> float:
    """For each index."""
    pieces = max(entries // _piece_size(target, element), 1)
    return pieces * element.nbytes / target.vector_bytes if pieces <= _MAX_PIECES else 2


def padded(tables: Array) -> Array:
    """With room at the end, since a whole piece is loaded of even the smallest table."""
    return np.pad(tables.ravel(), (0, _LARGEST_PIECE // tables.itemsize))


def lookup(table: Val, entries: int, indices: Val) -> Val:
    """`entries` is a power of two. The indices fill a register, and have the entries' type."""
    f, vector, element = table.function, indices.type, indices.type.scalar
    size = _piece_size(f.target, element)
    if entries > size * _MAX_PIECES:
        return f.load(vector, table.offset(element, indices.resized(I32)))
    if entries > size:
        half = entries // 2
        low, high = (lookup(table.offset(element, it), half, indices) for it in (0, half))
        return (indices << (element.bits - half.bit_length()) < 0).select(high, low)
    if min(size, entries) == 1:
        return f.load(element, table, fixed=True).splat(vector.lanes)
    first = f.load(vector, table, fixed=True)
    if size == vector.lanes:
        return f.call("llvm.x86.avx2.permd", vector, first, indices, pure=True)
    second = f.load(vector, table.offset(vector, 1), fixed=True)
    name = f"llvm.x86.avx512.vpermi2var.{'d' if element.bits == 32 else 'q'}.512"
    return f.call(name, vector, first, indices, second, pure=True)


def byte_lanes(target: Target) -> int:
    """The indices that `byte_lookup` takes. 0 if the target has no instruction for it."""
    if "avx512vbmi" in target.features and target.vector_bytes == 64:
        return 64
    return 32 if "avx2" in target.features else 0


def byte_lookup_cycles(target: Target, entries: int) -> float:
    """For each vector."""
    return 1 if byte_lanes(target) == 64 else -(-entries // _SHUFFLED_BYTES)


def byte_lookup(table: Val, entries: int) -> Callable[[Val], Val]:
    """Loads a table of at most 128 bytes, and gives a function that reads it."""
    f = table.function
    vector = I8.times(byte_lanes(f.target))
    if vector.lanes == 64:
        first, second = (f.load(vector, table.offset(vector, it)) for it in (0, 1))
        return lambda at: f.call("llvm.x86.avx512.vpermi2var.qi.512", vector, first, at, second)
    starts = range(0, entries, _SHUFFLED_BYTES)
    halves = [f.load(I8.times(_SHUFFLED_BYTES), table + start) for start in starts]
    pieces = [half.followed_by(half) for half in halves]
    differences = [pieces[0], *(a ^ b for a, b in pairwise(pieces))]

    def read(at: Val) -> Val:
        """A shuffle gives 0 for a negative index, so only the pieces up to the right one count."""
        found = f.constant(vector, 0)
        for start, difference in zip(starts, differences, strict=True):
            found ^= f.call("llvm.x86.avx2.pshuf.b", vector, difference, at - start)
        return found

    return read

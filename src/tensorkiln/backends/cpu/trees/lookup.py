"""Reading a table at a vector of indices. A small one is held in registers: gathers are slow."""

from __future__ import annotations

import numpy as np

from tensorkiln.backends.cpu.llvm import I32, Type, Val
from tensorkiln.runtime.target import Target
from tensorkiln.tensor.dtypes import Array

_MAX_PIECES = 8  # beyond this, selecting among permutes costs as much as a gather
_LARGEST_PIECE = 128  # bytes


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

"""The memory layouts of nonzeros and of factor rows, for NumPy and for the kernels."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from tensorkiln.backends.cpu.casts import register_type
from tensorkiln.backends.cpu.llvm import I32, I64, Function, Operand, Type, Val
from tensorkiln.backends.cpu.target import chosen_target
from tensorkiln.runtime.storage import aligned_bytes, allocate
from tensorkiln.tensor.dtypes import Array, DType


class EntryLayout(NamedTuple):
    """An entry is one record, so that moving it touches one cache line."""

    modes: int
    dtype: DType

    @staticmethod
    def of(entries: Array) -> EntryLayout:
        return EntryLayout(entries["index"].shape[1], DType.of(entries["value"].dtype))

    @property
    def record(self) -> np.dtype[Any]:
        return np.dtype([("index", np.uint32, (self.modes,)), ("value", self.dtype.numpy)])

    @property
    def nbytes(self) -> int:
        return self.record.itemsize

    def allocate(self, count: int) -> Array:
        return allocate((count,), self.record)

    def load_index(self, entry: Val, mode: Operand) -> Val:
        return entry.function.load(I32, entry.offset(I32, mode)).resized(I64, signed=False)

    def load_value(self, entry: Val) -> Val:
        """The record may leave it unaligned."""
        type = register_type(self.dtype)
        words = entry.function.load(I32.times(type.bits // 32), entry.offset(I32, self.modes))
        return words.viewed(type)


class RowLayout(NamedTuple):
    """A row of `rank` numbers is padded with zeros to whole panels, which fit in registers."""

    dtype: DType
    rank: int
    lanes: int
    vectors: int  # in a panel
    panels: int

    @staticmethod
    def fitting(dtype: DType, rank: int) -> RowLayout:
        target = chosen_target()
        lanes = min(target.vector_bytes // dtype.itemsize, 1 << (rank - 1).bit_length())
        vectors = math.ceil(rank / lanes)
        panels = math.ceil(vectors / (target.registers // 4))
        return RowLayout(dtype, rank, lanes, math.ceil(vectors / panels), panels)

    @property
    def element(self) -> Type:
        return register_type(self.dtype)

    @property
    def vector(self) -> Type:
        return self.element.times(self.lanes)

    @property
    def panel_bytes(self) -> int:
        return self.vectors * self.vector.nbytes

    @property
    def nbytes(self) -> int:
        return self.panels * self.panel_bytes

    @property
    def width(self) -> int:
        return self.panels * self.vectors * self.lanes

    def allocate(self, rows: int) -> Array:
        return aligned_bytes(rows * self.nbytes).view(self.dtype.numpy).reshape(rows, self.width)

    def padded(self, matrix: Array) -> Array:
        rows = self.allocate(len(matrix))
        rows[:, : self.rank], rows[:, self.rank :] = matrix, 0
        return rows

    @contextmanager
    def each_panel(self, f: Function) -> Iterator[Operand]:
        """Loop over the panels of a row, yielding each one's offset in bytes."""
        if self.panels == 1:
            yield 0
            return
        with f.loop(0, self.nbytes, self.panel_bytes) as offset:
            yield offset

    def load_panel(self, address: Val) -> list[Val]:
        f, vector = address.function, self.vector
        return [f.load(vector, address.offset(vector, n)) for n in range(self.vectors)]

    def store_panel(self, vectors: list[Val], address: Val) -> None:
        for number, vector in enumerate(vectors):
            address.function.store(vector, address.offset(self.vector, number))

"""Contractions and stencils rewritten as plain reductions, which a map kernel can compute."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tensorkiln.graph import Size, Symbol, TensorType, sizes
from tensorkiln.operators.elementwise import Add, Cast, Mul
from tensorkiln.schedule import indexing
from tensorkiln.schedule.buffers import Buffer, ravel_index, unravel_index
from tensorkiln.schedule.formulas import (
    Accumulator,
    Apply,
    Formula,
    Load,
    Reduce,
    copy_formula,
    postorder,
)
from tensorkiln.schedule.kernels import Contraction, Map, Stencil, Weights
from tensorkiln.schedule.lowering import zero_padded
from tensorkiln.tensor.dtypes import Array


class WeightBuffers:
    """One buffer for weights that layers share."""

    def __init__(self) -> None:
        self._buffers: dict[object, Buffer] = {}

    def of(self, weights: Array) -> Buffer:
        key = (weights.ctypes.data, weights.shape, weights.strides, weights.dtype)
        return self._buffers.setdefault(key, Buffer(TensorType.of(weights), weights))


class Product(NamedTuple):
    """A contraction as an implicit GEMM: its taps and inner loop are merged into `step`."""

    kernel: Contraction
    step: Symbol
    left: Load
    margins: tuple[Size, ...]
    right: Formula

    @staticmethod
    def of(kernel: Contraction, weights: WeightBuffers) -> Product:
        tap, inner, right = kernel.tap, kernel.inner, kernel.right
        step = indexing.loop("step", tap.limit * inner.limit)
        places = (0, step) if tap.limit == 1 else unravel_index(step, (tap.limit, inner.limit))
        merged = dict(zip((tap, inner), places, strict=True))
        if isinstance(right, Weights):
            columns = right.array.transpose(0, 3, 1, 2)  # so a team's reads of a column coalesce
            offset = ravel_index((right.matrix, kernel.column, tap, inner), columns.shape)
            right = Load(right.dtype, weights.of(columns), indices=(offset,))
        offset = sizes.substitute(kernel.left.offset + inner, merged)
        left = Load(kernel.left.dtype, kernel.left.buffer, indices=(offset,))
        margins = tuple(sizes.substitute(margin, merged) for margin in kernel.margins)
        return Product(kernel, step, left, margins, _substituted(right, merged))

    @property
    def loops(self) -> tuple[Symbol, Symbol, Symbol]:
        return self.kernel.batch, self.kernel.row, self.kernel.column

    def as_map(self) -> Map:
        dtype = self.kernel.dtype
        factors = [zero_padded(self.left, self.margins), self.right]
        terms = Apply(
            dtype, Mul(), operands=[Apply(dtype, Cast(dtype), operands=[it]) for it in factors]
        )
        return summing(self.kernel.body, self.loops, terms, [self.step])


def stencil_as_map(kernel: Stencil) -> Map:
    counts = [window.taps for window in kernel.windows]
    taps = [indexing.loop(f"tap{axis}", count) for axis, count in enumerate(counts)]
    values: dict[Symbol, Size] = {kernel.tap: ravel_index(taps, counts)}
    margins = []
    axes = zip(kernel.places, kernel.windows, kernel.loops[1:], taps, strict=False)
    for place, window, position, tap in axes:
        values[place] = position * window.stride + tap * window.dilation - window.before
        margins += [values[place], place.limit - 1 - values[place]]
    source, weight = _substituted(kernel.source, values), _substituted(kernel.weights, values)
    terms = Apply(source.dtype, Mul(), operands=[zero_padded(source, margins), weight])
    return summing(kernel.body, kernel.loops, terms, taps)


def summing(
    epilogue: Formula, loops: Sequence[Symbol], terms: Formula, over: Sequence[Symbol]
) -> Map:
    """A map that runs an epilogue on the sum of some terms."""
    total = Reduce(terms.dtype, Add(), tuple(over), operands=[terms])
    body = copy_formula(epilogue)
    for part in postorder([body]):
        part.operands = [total if isinstance(it, Accumulator) else it for it in part.operands]
    used = sizes.symbols_in(index for part in postorder([body]) for index in part.indices)
    return Map(body, tuple(loop for loop in loops if loop in used or loop.limit != 1))


def _substituted(formula: Formula, values: Mapping[Symbol, Size]) -> Formula:
    twin = copy_formula(formula)
    for part in postorder([twin]):
        part.indices = tuple(sizes.substitute(index, values) for index in part.indices)
    return twin

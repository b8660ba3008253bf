"""Finding a tensor's top elements, its distinct slices, and places in sorted rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import field

import numpy as np

from tensorkiln.graph import Size, Symbol, TensorType, guards, sizes
from tensorkiln.graph.guards import Guard
from tensorkiln.operators.base import Op, Sample, common_dtype, operator
from tensorkiln.operators.indexing import Put
from tensorkiln.operators.movement import not_negative
from tensorkiln.operators.reductions import ArgSort, CumSum
from tensorkiln.operators.size_ops import NonZero
from tensorkiln.operators.terms import Term
from tensorkiln.tensor.dtypes import FLOATS, NUMBERS, Array, DType


@operator
class ArgTop(ArgSort):
    """The first `count` results of `ArgSort`."""

    count: Size = field(kw_only=True)
    samples = (
        Sample((3, 83), axis=1, count=5, descending=True),
        Sample((7, 2), axis=0, count=7),
        Sample((2, 3), axis=-1, count=0),
    )

    def infer(self, x: TensorType) -> TensorType:
        return super().infer(x).with_size(self.axis, self.count)

    def guards(self, x: TensorType) -> Iterator[Guard]:
        yield from not_negative([self.count])
        yield guards.at_most(self.count, x.shape[self.axis], "cannot take the top {} of {}")

    def reference(self, x: Array) -> Array:
        return super().reference(x).take(np.arange(*sizes.fixed([self.count])), self.axis)


@operator
class ArgSortRows(Op):
    """The positions that would sort a matrix's rows like words. Otherwise as `ArgSort`."""

    accepts = NUMBERS
    samples = (Sample((19, 3)), Sample(np.arange(74).reshape(37, 2) ** 2 % 5), Sample((3, 0)))

    def infer(self, x: TensorType) -> TensorType:
        x.require_rank(2)
        return TensorType(DType.int64, x.shape[:1])

    def reference(self, x: Array) -> Array:
        return np.lexsort(x.T[::-1]) if x.size else np.arange(len(x))


@operator
class SearchSorted(Op):
    """For each element of a row of `x`, how many of that row's ascending `edges` it has reached."""

    accepts = FLOATS
    samples = (
        Sample(
            np.array([[0, 1, 1, 4, 6]], np.float32),
            np.array([[1, -1, 9, 4, 5, np.nan]], np.float32),
        ),
    )

    def infer(self, edges: TensorType, x: TensorType) -> TensorType:
        common_dtype(edges, x)
        edges.require_rank(2, "the edges")
        x.require_rank(2)
        return x.with_dtype(DType.int64)

    def guards(self, edges: TensorType, x: TensorType) -> Iterator[Guard]:
        yield guards.equal(edges.shape[0], x.shape[0], "{} rows of edges are searched for {}")

    def reference(self, edges: Array, x: Array) -> Array:
        return np.asarray((edges[:, None] <= x[..., None]).sum(2))

    def decompose(self, edges: Term, x: Term) -> Term:
        return (edges.unsqueeze(1) <= x.unsqueeze(2)).astype(DType.int64).sum([2])


@operator
class Unique(Op):
    """The first index of each distinct slice, the inverse mapping, and the counts."""

    count: Symbol
    axis: int = 0
    sorted: bool = True
    takes_strings = True
    samples = (
        Sample(np.array([2, 1, 1, 3, 2], np.int32), count=Symbol("found"), sorted=False),
        Sample(
            np.array([[1, 0, 1, 1], [2, 5, -2, 2]], np.float32), count=Symbol("columns"), axis=1
        ),
    )

    @property
    def defines(self) -> tuple[Symbol, ...]:
        return (self.count,)

    def infer(self, x: TensorType) -> Sequence[TensorType]:
        lengths = (self.count, x.shape[x.axis(self.axis)], self.count)
        return [TensorType(DType.int64, (length,)) for length in lengths]

    def reference(self, x: Array) -> Sequence[Array]:
        if x.dtype == object:  # NumPy compares slices only of numbers
            x = np.unique(x, return_inverse=True)[1].reshape(x.shape)
        axis = self.axis if x.ndim > 1 else None
        _, first, inverse, counts = np.unique(x, True, True, True, axis)
        order = np.arange(len(first)) if self.sorted else np.argsort(first)
        return first[order], np.argsort(order)[inverse.reshape(-1)], counts[order]

    def measure(self, inputs: Sequence[Array], results: Sequence[Array]) -> Sequence[int]:
        return (len(results[0]),)

    def decompose(self, x: Term) -> Sequence[Term] | None:
        """Sorting makes runs of equal slices. NaNs are equal only in a vector, as in NumPy."""
        if x.dtype is DType.string:
            return None
        x = x.astype(DType.uint8) if x.dtype is DType.bool else x
        rows = x.moveaxis(self.axis, 0).merge_axes(1, x.rank)
        order = ArgSort(0)(rows.squeeze(1)) if rows.shape[1] == 1 else ArgSortRows()(rows)
        ranks, ordered = order.positions(0), rows.gather(order)
        previous = ordered.pad_axis(0, 1, 0).slice(0, 0, rows.shape[0])
        differs = ~ordered.equals(previous)
        differs = differs & previous.equals(previous) if x.rank == 1 else differs
        is_start = differs.max([1]) | ranks.equals(0)
        starts = NonZero(self.count)(is_start).squeeze(0)
        counts = starts.pad_axis(0, 0, 1, rows.shape[0]).slice(0, 1, self.count) - starts
        first, runs = order.gather(starts), CumSum(0)(is_start.astype(DType.int64)) - 1
        if not self.sorted:
            by_first = ArgSort(0)(first)
            first, counts = first.gather(by_first), counts.gather(by_first)
            runs = _unpermuted(by_first.positions(0), by_first).gather(runs)
        return first, _unpermuted(runs, order), counts


def _unpermuted(x: Term, order: Term) -> Term:
    return Put(distinct=True)(x.zeros(), x, order)

"""Gathers and scatters.

A negative index counts from the end. One that is out of range is an error, on every back end.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np

from tensorkiln.errors import DTypeError, GraphError, RunError
from tensorkiln.graph import Shape, TensorType, sizes
from tensorkiln.graph.guards import Guard
from tensorkiln.graph.types import MAX_TENSOR_BYTES, broadcast_guards, broadcast_shapes
from tensorkiln.operators.base import Op, Sample, common_dtype, operator, require_dtype
from tensorkiln.operators.reductions import ArgSort
from tensorkiln.operators.terms import Gradients, Term
from tensorkiln.tensor.dtypes import Array, DType

_INDEX_TYPES = frozenset({DType.int8, DType.int16, DType.int32, DType.int64})
_COMBINE = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def out_of_range(index: int, size: int) -> RunError:
    return RunError(f"index {index} is out of range for an axis of size {size}")


def _checked(indices: Array, size: int) -> Array:
    wide = indices.astype(np.int64, copy=False)
    wrong = wide[(wide < -size) | (wide >= size)]
    if wrong.size:
        raise out_of_range(wrong[0], size)
    return wide


def _checked_together(indices: Sequence[Array], x: Array) -> tuple[Array, ...]:
    return tuple(map(_checked, np.broadcast_arrays(*indices), x.shape))


def _selected_shape(x: TensorType, indices: Sequence[TensorType]) -> Shape:
    x.require_rank(len(indices), or_more=True)
    for index in indices:
        require_dtype(index, _INDEX_TYPES, "an index")
    return broadcast_shapes(*(index.shape for index in indices)) + x.shape[len(indices) :]


def _index_guards(indices: Sequence[TensorType]) -> Iterator[Guard]:
    shapes = [index.shape for index in indices]
    return broadcast_guards(shapes, broadcast_shapes(*shapes))


@operator
class Gather(Op):
    """`np.take`: the indices' axes stand in for `axis`."""

    axis: int = 0
    computes = False
    takes_strings = True
    samples = (
        Sample((9, 37), np.array([[0, 8, -1], [3, 3, -9]], np.int64)),
        Sample((3, 11), np.arange(37, dtype=np.int32) % 11, axis=1),
        Sample((2, 5, 3), np.array(4), axis=-2),
        Sample((0, 3), np.array([], np.int64)),
    )

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        require_dtype(indices, _INDEX_TYPES, "an index")
        axis = x.axis(self.axis)
        return x.with_shape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])

    def reference(self, x: Array, indices: Array) -> Array:
        before: list[Any] = [slice(None)] * (self.axis % x.ndim)
        return np.asarray(x[*before, _checked(indices, x.shape[self.axis])], x.dtype)

    def contents(self, x: Array, indices: Array) -> Array | None:
        return None if indices.dtype == object else self.reference(x, indices)

    def gradient(self, upstream: Term, y: Term, x: Term, indices: Term) -> Gradients:
        axis = x.type.axis(self.axis)
        if indices.rank == 0:  # without transposes, a loop can accumulate this in place
            leading = [x.writer.iota(x.shape[it]).along(it, axis) for it in range(axis)]
            return Put("add")(x.zeros(), upstream, *leading, indices)
        end = axis + indices.rank
        rows = upstream.transpose(*range(axis, end), *range(axis), *range(end, y.rank))
        return Put("add")(x.zeros().moveaxis(axis, 0), rows, indices).moveaxis(0, axis)


@operator
class Take(Op):
    """`x[i, j, ...]`: one tensor of indices for each leading axis, broadcast together."""

    computes = False
    takes_strings = True
    samples = (
        Sample((4, 5, 19), np.array([[3], [-4]], np.int64), np.array([0, 4, 2], np.int64)),
        Sample((4, 5), np.arange(37, dtype=np.int32) % 4, np.arange(37, dtype=np.int64) % 5),
    )

    def infer(self, x: TensorType, first: TensorType, *others: TensorType) -> TensorType:
        return x.with_shape(_selected_shape(x, (first, *others)))

    def guards(self, x: TensorType, *indices: TensorType) -> Iterator[Guard]:
        return _index_guards(indices)

    def reference(self, x: Array, *indices: Array) -> Array:
        return np.asarray(x[_checked_together(indices, x)], x.dtype)

    def gradient(self, upstream: Term, y: Term, x: Term, *indices: Term) -> Gradients:
        return Put("add")(x.zeros(), upstream, *indices)


@operator
class Put(Op):
    """A copy of `x` after `x[i, j, ...] = updates`, one position at a time, in order.

    `distinct` promises that no position comes twice, so that the order does not matter.
    """

    combine: Literal["replace", "add", "mul", "max", "min"] = "replace"
    distinct: bool = False
    takes_strings = True
    samples = (
        Sample((4, 37), (3, 37), np.array([3, -4, 3], np.int64)),
        Sample((41, 2), (37,), np.arange(37) * 7 % 41, np.array(1), distinct=True),
        Sample((4, 3), (3,), np.array(2), combine="mul", distinct=True),
        *(
            Sample((4, 5), (3,), np.array([1, 1, 0], np.int64), np.array(2), combine=how)
            for how in _COMBINE
        ),
    )

    @property
    def is_arithmetic(self) -> bool:
        """Half precision is widened as a whole only where roundings would otherwise add up."""
        return self.combine in ("add", "mul") and not self.distinct

    def infer(
        self, x: TensorType, updates: TensorType, first: TensorType, *others: TensorType
    ) -> TensorType:
        if self.combine != "replace" and self.combine not in _COMBINE:
            raise GraphError(f"{self.combine!r} is not a way to combine updates")
        if common_dtype(x, updates) is DType.string and self.combine != "replace":
            raise DTypeError(f"strings cannot be combined by {self.combine}")
        return x

    def guards(self, x: TensorType, updates: TensorType, *indices: TensorType) -> Iterator[Guard]:
        yield from _index_guards(indices)
        yield from broadcast_guards([updates.shape], _selected_shape(x, indices))

    def reference(self, x: Array, updates: Array, *indices: Array) -> Array:
        result, positions = x.copy(), _checked_together(indices, x)
        if self.combine == "replace":
            result[positions] = updates[()]  # NumPy would store an array of rank 0 as an object
        else:
            _COMBINE[self.combine].at(result, positions, updates)
        return result

    def selected_shape(self, x: TensorType, indices: Sequence[TensorType]) -> Shape:
        """The shape that the updates are broadcast to."""
        return _selected_shape(x, indices)

    def gradient(
        self, upstream: Term, y: Term, x: Term, updates: Term, *indices: Term
    ) -> Gradients:
        def taken(whole: Term) -> Term:
            return Take()(whole, *indices)

        def counted(in_x: Term, in_updates: Term) -> Term:
            return Put("add")(in_x.astype(x.dtype), in_updates.astype(x.dtype), *indices)

        if self.combine == "add":
            return upstream, taken(upstream)
        if self.combine == "replace":
            kept = taken(upstream)
            if not self.distinct:
                kept = _is_last_update(x, indices).where(kept, 0)
            return self(upstream, upstream.coerce(0), *indices), kept
        if self.combine == "mul":
            d_updates = taken(upstream) * taken(x)
            if self.distinct:
                return Put(distinct=True)(upstream, taken(upstream) * updates, *indices), d_updates
            factors = self(x.coerce(1).expand(x.shape), updates, *indices)
            others = _product_of_others(x, updates.expand(d_updates.shape), indices)
            return upstream * factors, d_updates * others
        x_wins, updates_win = x.equals(y), updates.equals(taken(y))
        share = upstream / counted(x_wins, updates_win)
        return x_wins.where(share, 0), updates_win.where(taken(share), 0)


def _is_last_update(x: Term, indices: Sequence[Term]) -> Term:
    """Whether no later update goes to the same position."""
    shape = broadcast_shapes(*(index.shape for index in indices))
    order = x.writer.iota(sizes.product(shape)).reshape(shape)
    last_order = Put()(order.coerce(0).expand(x.shape[: len(indices)]), order, *indices)
    is_last = Take()(last_order, *indices).equals(order)
    return is_last.reshape((*shape, *[1] * (x.rank - len(indices))))


def _product_of_others(x: Term, updates: Term, indices: Sequence[Term]) -> Term:
    """For each update, the product of the others with its target. Some may be 0, so no division."""
    grid = x.shape[: len(indices)]
    targets = Take()(x.writer.iota(sizes.product(grid)).reshape(grid), *indices)
    count = targets.type.size
    targets, rows = targets.reshape([count]), updates.reshape([count, *x.shape[len(indices) :]])
    order = ArgSort(0)(targets)
    targets, rows = targets.gather(order), rows.gather(order)
    before = _product_of_earlier(rows, targets)
    after = _product_of_earlier(rows.flip(0), targets.flip(0)).flip(0)
    return Put(distinct=True)(rows.zeros(), before * after, order).reshape(updates.shape)


def _product_of_earlier(rows: Term, targets: Term) -> Term:
    """An exclusive cumulative product within each run of equal targets, by recursive doubling."""
    (count,) = targets.shape

    def earlier(factors: Term, distance: int) -> Term:
        sources = targets.positions(0) - distance
        nearest = sources.clip(0, count)
        is_in_run = nearest.equals(sources) & targets.gather(nearest).equals(targets)
        return is_in_run.along(0, rows.rank).where(factors.gather(nearest), 1)

    product, reach = earlier(rows, 1), 1
    while reach < min(sizes.bounds(count)[1], MAX_TENSOR_BYTES):
        product, reach = product * earlier(product, reach), 2 * reach
    return product

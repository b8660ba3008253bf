"""Reading and writing at positions that come from data.

A negative position counts from the end. One that is out of range is an error, on every back end.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np

from tensorkiln.errors import GraphError, RunError
from tensorkiln.graph import Shape, TensorType
from tensorkiln.graph.guards import Guard
from tensorkiln.graph.types import broadcast_guards, broadcast_shapes
from tensorkiln.operators.base import Op, Sample, common_dtype, operator, require_dtype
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


@operator
class Take(Op):
    """`x[i, j, ...]`: one tensor of indices for each leading axis, broadcast together."""

    computes = False
    samples = (
        Sample((4, 5, 19), np.array([[3], [-4]], np.int64), np.array([0, 4, 2], np.int64)),
        Sample((4, 5), np.arange(37, dtype=np.int32) % 4, np.arange(37, dtype=np.int64) % 5),
    )

    def infer(self, x: TensorType, first: TensorType, *others: TensorType) -> TensorType:
        return x.with_shape(_selected_shape(x, (first, *others)))

    def guards(self, x: TensorType, *indices: TensorType) -> Iterator[Guard]:
        return _index_guards(indices)

    def reference(self, x: Array, *indices: Array) -> Array:
        return np.asarray(x[_checked_together(indices, x)])


@operator
class Put(Op):
    """A copy of `x` after `x[i, j, ...] = updates`, one position at a time, in order."""

    combine: Literal["replace", "add", "mul", "max", "min"] = "replace"
    samples = (
        Sample((4, 37), (3, 37), np.array([3, -4, 3], np.int64)),
        *(
            Sample((4, 5), (3,), np.array([1, 1, 0], np.int64), np.array(2), combine=how)
            for how in _COMBINE
        ),
    )

    def infer(
        self, x: TensorType, updates: TensorType, first: TensorType, *others: TensorType
    ) -> TensorType:
        if self.combine != "replace" and self.combine not in _COMBINE:
            raise GraphError(f"{self.combine!r} is not a way to combine updates")
        common_dtype(x, updates)
        return x

    def guards(self, x: TensorType, updates: TensorType, *indices: TensorType) -> Iterator[Guard]:
        yield from _index_guards(indices)
        yield from broadcast_guards([updates.shape], _selected_shape(x, indices))

    def reference(self, x: Array, updates: Array, *indices: Array) -> Array:
        result, positions = x.copy(), _checked_together(indices, x)
        if self.combine == "replace":
            result[positions] = updates
        else:
            _COMBINE[self.combine].at(result, positions, updates)
        return result

    def selected_shape(self, x: TensorType, indices: Sequence[TensorType]) -> Shape:
        """The shape that the updates are broadcast to."""
        return _selected_shape(x, indices)

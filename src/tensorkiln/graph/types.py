"""The type of a value: an element type and a shape."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tensorkiln.errors import LimitError, ShapeError
from tensorkiln.graph import guards, sizes
from tensorkiln.graph.sizes import Size, Symbol
from tensorkiln.tensor.dtypes import Array, DType

MAX_RANK = 32
MAX_TENSOR_BYTES = 2**40

Shape: TypeAlias = tuple[Size, ...]


@dataclass(frozen=True, slots=True)
class TensorType:
    dtype: DType
    shape: Shape

    @staticmethod
    def of(array: Array) -> TensorType:
        return TensorType(DType.of(array.dtype), array.shape)

    @staticmethod
    def of_result(array: Array) -> TensorType:
        """As `of`, but objects are strings."""
        return TensorType(DType.of_result(array), array.shape)

    def __repr__(self) -> str:
        return f"{self.dtype}{format_shape(self.shape)}"

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return sizes.product(self.shape)

    @property
    def nbytes(self) -> Size:
        return self.size * self.dtype.itemsize

    def with_shape(self, shape: Iterable[Size]) -> TensorType:
        return TensorType(self.dtype, tuple(shape))

    def with_size(self, axis: int, size: Size) -> TensorType:
        axis = self.axis(axis)
        return self.with_shape((*self.shape[:axis], size, *self.shape[axis + 1 :]))

    def with_dtype(self, dtype: DType) -> TensorType:
        return TensorType(dtype, self.shape)

    def substitute(self, values: Mapping[Symbol, Size]) -> TensorType:
        return self.with_shape(sizes.substitute(size, values) for size in self.shape)

    def axis(self, axis: int) -> int:
        """An axis counted from the front, given one that may count from the back."""
        return normalise_axis(axis, self.rank)

    def axes(self, axes: Iterable[int]) -> tuple[int, ...]:
        return normalise_axes(axes, self.rank)

    def require_rank(self, rank: int, role: str = "the input", or_more: bool = False) -> None:
        if self.rank < rank or (self.rank > rank and not or_more):
            wanted = f"{rank} or more" if or_more else rank
            raise ShapeError(f"{role} must have rank {wanted}, not {self.rank}")


def check_rank(rank: int) -> None:
    if rank > MAX_RANK:
        raise LimitError(f"rank {rank} is beyond the limit of {MAX_RANK}")


def check_limits(type: TensorType) -> None:
    check_rank(type.rank)
    nbytes = type.dtype.itemsize
    for size in type.shape:
        low, high = sizes.bounds(size)
        if high < 0:
            raise ShapeError(f"{type} has a negative size")
        nbytes *= max(low, 1)
    if nbytes > MAX_TENSOR_BYTES:
        raise LimitError(f"{type} is beyond the limit of {MAX_TENSOR_BYTES // 2**30} GiB a tensor")


def format_shape(shape: Iterable[Size]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def normalise_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ShapeError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def normalise_axes(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    normal = tuple(normalise_axis(axis, rank) for axis in axes)
    if len(set(normal)) < len(normal):
        raise ShapeError(f"axes {list(normal)} name one axis twice")
    return normal


def broadcast_shapes(*shapes: Shape) -> Shape:
    """NumPy's rule, for shapes that `broadcast_guards` accepts."""
    if all(shape in ((), shapes[0]) for shape in shapes):
        return shapes[0]
    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(sizes.broadcast(*column) for column in columns)[::-1]


def broadcast_guards(shapes: Sequence[Shape], target: Shape) -> Iterator[guards.Guard]:
    for shape in shapes:
        if len(shape) > len(target):
            raise ShapeError(f"{format_shape(shape)} does not broadcast to {format_shape(target)}")
        for size, wanted in zip(reversed(shape), reversed(target), strict=False):
            if size not in (1, wanted):
                yield guards.broadcasts_to(size, wanted)

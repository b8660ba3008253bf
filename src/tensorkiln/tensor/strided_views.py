"""Strided views that are checked to stay within their base array."""

from __future__ import annotations

import math
from collections.abc import Sequence

from numpy.lib.stride_tricks import as_strided

from tensorkiln.errors import ShapeError
from tensorkiln.tensor.dtypes import Array


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def strides_of(array: Array) -> tuple[int, ...]:
    """In elements, as all strides here are."""
    return tuple(stride // array.itemsize for stride in array.strides)


def require_within(
    shape: Sequence[int], strides: Sequence[int], offset: int, memory: range
) -> None:
    if len(strides) != len(shape):
        raise ShapeError(f"the shape {list(shape)} needs {len(shape)} strides, not {len(strides)}")
    wanted = span(shape, strides, offset)
    if wanted and (wanted[0] not in memory or wanted[-1] not in memory):
        held = f"elements {memory[0]} to {memory[-1]}" if memory else "no elements"
        raise ShapeError(
            f"the shape {list(shape)} with strides {list(strides)} reaches elements "
            f"{wanted[0]} to {wanted[-1]}, but the tensor's memory has {held}"
        )


def span(shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> range:
    """The range of offsets that a view touches."""
    if 0 in shape:
        return range(0)
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    lowest = offset + sum(reach for reach in reaches if reach < 0)
    return range(lowest, lowest + sum(map(abs, reaches)) + 1)


def restrided(array: Array, shape: Sequence[int], strides: Sequence[int], offset: int) -> Array:
    """`offset` counts from the array's first element. A view that overlaps itself is read-only."""
    require_within(shape, strides, offset, span(array.shape, strides_of(array)))
    raw, width = array.view(f"u{array.itemsize}"), array.itemsize  # as_strided lacks bfloat16
    first = raw if 0 in shape else as_strided(raw, (2,), (offset * width,))[1:]
    is_used = [size > 1 and 0 not in shape for size in shape]
    steps = [stride * width * used for stride, used in zip(strides, is_used, strict=True)]
    view = as_strided(first, shape, steps, writeable=not _may_overlap(shape, strides))
    return view.view(array.dtype)


def _may_overlap(shape: Sequence[int], strides: Sequence[int]) -> bool:
    covered = 1
    for stride, size in sorted(zip(map(abs, strides), shape, strict=True)):
        if size > 1 and stride < covered:
            return 0 not in shape
        covered += (size - 1) * stride
    return False

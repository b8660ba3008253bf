"""Buffers, and the offsets of their elements."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias

from tensorkiln.graph import Shape, Size, TensorType
from tensorkiln.tensor.dtypes import Array

Index: TypeAlias = tuple[Size, ...]
Order: TypeAlias = tuple[int, ...]  # axes, from the outermost in memory to the innermost


@dataclass(eq=False)
class Buffer:
    """Memory for one tensor, in any order of axes. A constant has its elements in `data`."""

    type: TensorType
    data: Array | None = None


@dataclass(eq=False)
class Offset:
    """A size that is an operand, as a buffer is, so that layers which differ in it share code."""

    size: Size


def natural_order(rank: int) -> Order:
    return tuple(range(rank))


@lru_cache(4096)
def offset_in(shape: Shape, order: Order, index: Index) -> Size:
    return ravel_index([index[axis] for axis in order], [shape[axis] for axis in order])


def ravel_index(index: Sequence[Size], shape: Sequence[Size]) -> Size:
    position: Size = 0
    for coord, size in zip(index, shape, strict=True):
        position = position * size + coord
    return position


def unravel_index(position: Size, shape: Sequence[Size]) -> Index:
    coords = []
    for size in reversed(shape[1:]):
        coords.append(position % size if size != 0 else 0)
        position = position // size if size != 0 else 0
    return (position, *reversed(coords)) if shape else ()

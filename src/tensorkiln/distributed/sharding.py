"""How a value is sharded: which axis holds the batch, of which each rank has its own examples."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from tensorkiln.errors import UnsupportedError
from tensorkiln.graph import Shape, Size, Symbol, sizes

BATCH = Symbol("batch")  # the number of examples on this rank


class Sharding(NamedTuple):
    """Along `axis`, examples alternate in blocks of `block` positions; None means any size fits.

    A value that `is_arange` along that axis starts at 0 on every rank. It is therefore valid only
    as an index into the batch axis of another value.
    """

    axis: int
    block: Size | None
    is_arange: bool = False


def unshardable(reason: str) -> UnsupportedError:
    return UnsupportedError(f"this cannot be divided among ranks: {reason}")


def batch_axis(shape: Shape) -> int | None:
    axes = [axis for axis, size in enumerate(shape) if BATCH in sizes.symbols_in([size])]
    if len(axes) > 1:
        raise unshardable("it pairs the examples with one another")
    if axes and _per_example(shape[axes[0]]) * BATCH != shape[axes[0]]:
        raise unshardable(f"its size, {shape[axes[0]]}, is not a multiple of the batch's")
    return axes[0] if axes else None


def default_sharding(shape: Shape) -> Sharding | None:
    """For a value that is the same for all examples, or has one position for each."""
    axis = batch_axis(shape)
    return None if axis is None else Sharding(axis, 1 if shape[axis] == BATCH else None)


def with_fixed_block(sharding: Sharding, shape: Shape) -> Sharding:
    """If any block size fits, give each example a single block."""
    if sharding.block or sharding.is_arange:
        return sharding
    return sharding._replace(block=_per_example(shape[sharding.axis]))


def common_block(shardings: Iterable[Sharding]) -> Size | None:
    blocks = {sharding.block for sharding in shardings} - {None}
    if len(blocks) > 1:
        raise unshardable("its inputs hold the examples in different orders")
    return next(iter(blocks), None)


def after_reshape(sharding: Sharding, old: Shape, new: Shape) -> Sharding:
    """A reshape keeps the elements in order, so each example's blocks must stay whole."""
    default = default_sharding(new)
    if default is not None:
        old_size = old[sharding.axis]
        old_inner = sizes.product(old[sharding.axis + 1 :])
        new_size = new[default.axis]
        new_inner = sizes.product(new[default.axis + 1 :])
        if (old_size, old_inner) == (new_size, new_inner):
            return sharding._replace(axis=default.axis)
        new_count, old_count = _per_example(new_size), _per_example(old_size)
        inner_part = _quotient(new_inner, old_inner)
        if not sharding.is_arange:
            if (
                sharding.block is None
                and inner_part
                and _quotient(old_count, new_count * inner_part)
            ):
                return default  # a part of an axis along which the value is constant
            block = _quotient((sharding.block or old_count) * old_inner, new_inner)
            if block and _quotient(new_count, block):
                return Sharding(default.axis, block)
    raise unshardable("the new shape does not keep the examples apart")


def _per_example(size: Size) -> Size:
    return sizes.substitute(size, {BATCH: 1})


def _quotient(dividend: Size, divisor: Size) -> Size | None:
    """None unless the division is exact."""
    if divisor == 0:
        return None
    quotient = sizes.floordiv(dividend, divisor)
    return quotient if quotient * divisor == dividend else None

"""Where the batch lies in a value, of which each rank then holds only its own examples."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from tensorkiln.errors import UnsupportedError
from tensorkiln.graph import Shape, Size, Symbol, sizes

BATCH = Symbol("batch")  # the number of examples on this rank


class Split(NamedTuple):
    """Along `axis`, each example has runs of `run` positions; any will do if that is None.

    The value `counts` if it is `arange` along that axis. As that starts at 0 on every rank, it
    is right only for picking from the same axis of another value.
    """

    axis: int
    run: Size | None
    counts: bool = False


def refusal(reason: str) -> UnsupportedError:
    return UnsupportedError(f"this cannot be divided among ranks: {reason}")


def batch_axis(shape: Shape) -> int | None:
    axes = [axis for axis, size in enumerate(shape) if BATCH in sizes.symbols_in([size])]
    if len(axes) > 1:
        raise refusal("it pairs the examples with one another")
    if axes and _per_example(shape[axes[0]]) * BATCH != shape[axes[0]]:
        raise refusal(f"its size, {shape[axes[0]]}, is not a multiple of the batch's")
    return axes[0] if axes else None


def uniform(shape: Shape) -> Split | None:
    """The split of a value that is alike for all examples, or that has one position for each."""
    axis = batch_axis(shape)
    return None if axis is None else Split(axis, 1 if shape[axis] == BATCH else None)


def settled(split: Split, shape: Shape) -> Split:
    """If any run will do, each example gets a single one."""
    if split.run or split.counts:
        return split
    return split._replace(run=_per_example(shape[split.axis]))


def common_run(splits: Iterable[Split]) -> Size | None:
    runs = {split.run for split in splits} - {None}
    if len(runs) > 1:
        raise refusal("its inputs hold the examples in different orders")
    return next(iter(runs), None)


def reshaped(split: Split, old: Shape, new: Shape) -> Split:
    """The elements stay in order, so an example's runs of them must stay whole."""
    fresh = uniform(new)
    if fresh is not None:
        old_size = old[split.axis]
        old_inner = sizes.product(old[split.axis + 1 :])
        new_size = new[fresh.axis]
        new_inner = sizes.product(new[fresh.axis + 1 :])
        if (old_size, old_inner) == (new_size, new_inner):
            return split._replace(axis=fresh.axis)
        new_spread, old_spread = _per_example(new_size), _per_example(old_size)
        inner_part = _quotient(new_inner, old_inner)
        if not split.counts:
            if split.run is None and inner_part and _quotient(old_spread, new_spread * inner_part):
                return fresh  # a part of an axis along which nothing changes
            run = _quotient((split.run or old_spread) * old_inner, new_inner)
            if run and _quotient(new_spread, run):
                return Split(fresh.axis, run)
    raise refusal("the new shape does not keep the examples apart")


def _per_example(size: Size) -> Size:
    return sizes.substitute(size, {BATCH: 1})


def _quotient(dividend: Size, divisor: Size) -> Size | None:
    """None unless the division is exact."""
    if divisor == 0:
        return None
    quotient = sizes.floordiv(dividend, divisor)
    return quotient if quotient * divisor == dividend else None

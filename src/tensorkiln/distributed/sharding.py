"""Which axis of a value holds the sharded batch, and how each primitive maps axes to axes."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from tensorkiln.errors import UnsupportedError
from tensorkiln.graph import Shape, Size, Symbol, TensorType, sizes
from tensorkiln.operators import Op
from tensorkiln.operators.collectives import Combination
from tensorkiln.operators.convolution import Conv
from tensorkiln.operators.elementwise import Elementwise
from tensorkiln.operators.indexing import Gather, Put, Take
from tensorkiln.operators.linalg import MatMul
from tensorkiln.operators.movement import Concat, Expand, Pad, Slice, Transpose
from tensorkiln.operators.reductions import ArgSort, Cumulative, Reduction
from tensorkiln.operators.windows import Fold, Unfold

BATCH = Symbol("batch")  # the number of examples on this rank

Labels: TypeAlias = list[Hashable]  # None marks an axis that cannot be sharded

_COMBINE: dict[str, Combination] = {"add": "sum", "mul": "prod", "max": "max", "min": "min"}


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


# Einsum-like labels, which say which axes of a primitive's inputs and result correspond


class Axes(NamedTuple):
    """`combined` is the reduction over the labels that the result lacks."""

    inputs: list[Labels]
    result: Labels
    combined: Combination | None = None


def axes_of(op: Op, inputs: Sequence[TensorType], result: TensorType) -> Axes | None:
    """None if the operator has no rule. An axis that is indexed by data has the label None."""
    x, rank = inputs[0], result.rank
    match op:
        case Elementwise() | Expand():
            return Axes([_broadcast(it.rank) for it in inputs], _broadcast(rank))
        case Transpose():
            return Axes([list(range(rank))], list(op.perm))
        case Reduction():
            reduced = x.axes(op.axes)
            labels = [it for it in _all_but(x.rank, reduced) if op.keepdims or it is not None]
            return Axes([list(range(x.rank))], labels, _COMBINE[op.combine.name.lower()])
        case MatMul():
            left, right, made = (_broadcast(it.rank - 2) for it in (*inputs[:2], result))
            factors = [[*left, "row", "inner"], [*right, "inner", "column"]]
            return Axes(factors, [*made, "row", "column"], "sum")
        case Slice() if (op.start, op.count, op.step) == (0, x.shape[op.axis], 1):
            return Axes([_all_but(rank, ())], _all_but(rank, ()))
        case Slice() | Concat() | Cumulative() | ArgSort():
            labels = _all_but(rank, [x.axis(op.axis)])
            return Axes([labels.copy() for _ in inputs], labels)
        case Pad():
            padded = [axis for axis in range(rank) if (op.before[axis], op.after[axis]) != (0, 0)]
            return Axes([_all_but(rank, padded), []], _all_but(rank, padded))
        case Conv():
            return Axes([_first(1, rank), _first(0, rank)], _first(1, rank))
        case Unfold() | Fold():
            return Axes([_first(2, x.rank)], _first(2, rank))
        case Gather():
            axis, picked = x.axis(op.axis), _broadcast(inputs[1].rank)
            labels = _all_but(x.rank, [axis])
            return Axes([labels, picked], [*labels[:axis], *picked, *labels[axis + 1 :]])
        case Take():
            labels, indices, selected = _selection(x, inputs[1:])
            return Axes([labels, *indices], selected)
        case Put():
            labels, indices, selected = _selection(x, inputs[2:])
            updates = selected[len(selected) - inputs[1].rank :]
            # The result shares its list of labels with the first input, so both change at once.
            return Axes([labels, updates, *indices], labels, _COMBINE.get(op.combine))
    return None


def indexed_axes(op: Op, inputs: Sequence[TensorType]) -> dict[int, int]:
    """For each input that holds indices, the axis of the first input that it indexes."""
    match op:
        case Gather():
            return {1: inputs[0].axis(op.axis)}
        case Take() | Put():
            first = 2 if isinstance(op, Put) else 1
            return {port: port - first for port in range(first, len(inputs))}
    return {}


def _broadcast(rank: int) -> Labels:
    """Labels counted from the end, as broadcasting aligns axes."""
    return list(range(-rank, 0))


def _all_but(rank: int, excluded: Collection[int]) -> Labels:
    return [None if axis in excluded else axis for axis in range(rank)]


def _first(count: int, rank: int) -> Labels:
    return _all_but(rank, range(count, rank))


def _selection(x: TensorType, indices: Sequence[TensorType]) -> tuple[Labels, list[Labels], Labels]:
    """The labels of `x`, of the indices, and of `x[*indices]`."""
    labels = _all_but(x.rank, range(len(indices)))
    picked = max(it.rank for it in indices)
    selected = [*_broadcast(picked), *labels[len(indices) :]]
    return labels, [_broadcast(it.rank) for it in indices], selected

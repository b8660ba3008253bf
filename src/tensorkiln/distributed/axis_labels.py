"""Einsum-like labels that say which axes of a primitive's inputs and result correspond."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple, TypeAlias

from tensorkiln.graph import TensorType
from tensorkiln.operators import Op
from tensorkiln.operators.collectives import Combination
from tensorkiln.operators.convolution import Conv
from tensorkiln.operators.elementwise import Elementwise
from tensorkiln.operators.indexing import Gather, Put, Take
from tensorkiln.operators.linalg import MatMul
from tensorkiln.operators.movement import Concat, Expand, Pad, Slice, Transpose
from tensorkiln.operators.reductions import (
    ArgSort,
    Cumulative,
    ReduceMax,
    ReduceMin,
    ReduceProd,
    ReduceSum,
    Reduction,
)
from tensorkiln.operators.windows import Fold, Unfold

Labels: TypeAlias = list[Hashable]  # None marks an axis that cannot be sharded

_REDUCTIONS: dict[type[Op], Combination] = {
    ReduceSum: "sum",
    ReduceProd: "prod",
    ReduceMax: "max",
    ReduceMin: "min",
}
_UPDATES: dict[str, Combination] = {"add": "sum", "mul": "prod", "max": "max", "min": "min"}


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
            return Axes([list(range(x.rank))], labels, _REDUCTIONS[type(op)])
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
            return Axes([labels, updates, *indices], labels, _UPDATES.get(op.combine))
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

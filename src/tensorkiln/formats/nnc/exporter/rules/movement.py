"""Operators that rearrange elements, as NNC's commands."""

from __future__ import annotations

import numpy as np

from tensorkiln.formats.nnc.codes import NHWC
from tensorkiln.formats.nnc.exporter.lowering import (
    Inexpressible,
    command,
    lowers,
    operator_for,
    require_float32,
)
from tensorkiln.formats.nnc.exporter.rules.arithmetic import broadcasting
from tensorkiln.graph import sizes
from tensorkiln.operators import Term
from tensorkiln.operators.indexing import Gather
from tensorkiln.operators.movement import Concat, Expand, Pad, Slice, Transpose
from tensorkiln.operators.terms import concatenate
from tensorkiln.passes.rewriter import scalar_of
from tensorkiln.tensor.dtypes import DType


@lowers(Transpose)
def transpose(op: Transpose, x: Term) -> Term:
    """TRANSPOSE swaps two axes, so each axis in turn is swapped with the block that precedes it."""
    order, shape = list(range(x.rank)), x.shape
    for place, axis in enumerate(op.perm):
        found = order.index(axis)
        runs = (order[:place], order[place:found], [axis], order[found + 1 :])
        before, passed, own, after = (sizes.product(shape[it] for it in run) for run in runs)
        if passed != 1 and own != 1:
            grid = x.reshape((before, passed, own, after))
            x = command("TRANSPOSE", (before, own, passed, after), [grid], NHWC, axes=(1, 2))
        order.insert(place, order.pop(found))
    return x


@lowers(Expand)
def expand(op: Expand, x: Term) -> Term:
    require_float32(x)
    size = sizes.product(op.shape)
    if x.type.size == size:
        return x
    number, types = scalar_of(x), (x.type.with_shape([size]),)
    (filled,) = x.writer.apply(operator_for("SET", (), types, a0=1 if number is None else number))
    return broadcasting("MUL", x, filled.reshape(op.shape), a0=1) if number is None else filled


@lowers(Pad)
def pad(op: Pad, x: Term, fill: Term) -> Term:
    for axis, counts in enumerate(zip(op.before, op.after, strict=True)):
        before, after = (
            [fill.expand(x.type.with_size(axis, count).shape)] if count else [] for count in counts
        )
        x = concatenate([*before, x, *after], axis) if before or after else x
    return x


@lowers(Concat)
def concat(op: Concat, *pieces: Term) -> None:
    """Only refuses other types: float32 pieces are written through aliases, and need no rule."""
    require_float32(*pieces)


@lowers(Slice)
def backward_slice(op: Slice, x: Term) -> Term:
    """Only for negative steps, since a forward slice is an alias."""
    start, count, step = sizes.fixed((op.start, op.count, op.step))
    return x.gather(x.writer.constant(start + step * np.arange(count)), op.axis)


@lowers(Gather)
def gather(op: Gather, x: Term, indices: Term) -> Term:
    require_float32(x)
    axis, count = x.type.axis(op.axis), indices.type.size
    if (known := indices.value.array) is not None:
        (size,) = sizes.fixed([x.shape[axis]])
        if np.any((known < -size) | (known >= size)):
            raise Inexpressible("an index is out of range")
        indices = x.writer.constant(known.astype(np.int64) % size, DType.int32)
    if indices.dtype is not DType.int32:
        raise Inexpressible(f"NNC's indices are int32, not {indices.dtype}")
    first = x.moveaxis(axis, 0)
    table = first.merge_axes(1, x.rank)
    operands = [table, indices.reshape([count])]
    types = (table.type.with_size(0, count),)
    rows = operator_for("INDEX_SELECT", operands, types, (NHWC, NHWC))(*operands)
    return rows.reshape((count, *first.shape[1:])).moveaxis(0, axis)

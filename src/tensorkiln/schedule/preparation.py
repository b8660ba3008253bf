"""Rewrites that bring products, convolutions and reductions into the forms that kernels take."""

from __future__ import annotations

import dataclasses
import math

from tensorkiln.graph import sizes
from tensorkiln.graph.types import broadcast_shapes
from tensorkiln.operators import Term
from tensorkiln.operators.absorbing_products import (
    Absorbing,
    AbsorbingConv,
    AbsorbingMatMul,
    AbsorbingMul,
)
from tensorkiln.operators.convolution import Conv
from tensorkiln.operators.elementwise import Mul
from tensorkiln.operators.linalg import MatMul
from tensorkiln.operators.movement import Pad
from tensorkiln.operators.reductions import ReduceMax, ReduceMin, ReduceSum, Reduction
from tensorkiln.operators.terms import match_producer
from tensorkiln.operators.trees import TreeEnsemble
from tensorkiln.operators.windows import Fold, Unfold, Window
from tensorkiln.passes.rewriter import Outcome, Rewrites, scalar_of
from tensorkiln.schedule.primitives import ConstantTrees, Contract, Copy, Depthwise
from tensorkiln.tensor.dtypes import DType

FEW_CHANNELS = 12
_LONG_ROW = 64
_FEW_COORDINATES = 4

prepare = Rewrites()
own_kernels = Rewrites()  # for a back end that has the kernels of `Standalone` operators


@prepare.on(MatMul, AbsorbingMatMul)
def sum_products_of_a_vector(op: MatMul, a: Term, b: Term) -> Outcome:
    """With one row, packing a matrix that is not constant costs more than the product."""
    times = AbsorbingMul() if isinstance(op, Absorbing) else Mul()
    if b.shape[-1] == 1:
        return times(a, b.transposed().expand((*b.shape[:-2], 1, a.shape[-1]))).sum([-1], True)
    one_row_each = a.shape[-2] == 1 and (b.rank > 2 or a.type.size == a.shape[-1])
    if one_row_each and not b.value.is_constant:
        return times(a.transposed().expand((*a.shape[:-2], b.shape[-2], 1)), b).sum([-2], True)
    return None


@prepare.on(MatMul)
def sum_few_products(op: MatMul, a: Term, b: Term) -> Outcome:
    """An outer product, or points times a tiny matrix, would leave a GEMM's tiles nearly empty."""
    if a.shape[-1] == b.shape[-2] == 1:
        return a * b
    is_tiny = all(size in range(1, _FEW_COORDINATES + 1) for size in (*b.shape[-2:], a.shape[-1]))
    if not is_tiny or sizes.at_most(a.shape[-2], _LONG_ROW):
        return None
    return (a.unsqueeze(-1) * b.unsqueeze(-3)).sum([-2])


@prepare.on(MatMul, AbsorbingMatMul)
def contract_matrices(op: MatMul, a: Term, b: Term) -> Outcome:
    return product(op, _at_least_32_bits(a), _at_least_32_bits(b)).astype(a.dtype)


@prepare.on(Conv, AbsorbingConv)
def contract_channels(op: Conv, x: Term, w: Term) -> Outcome:
    return convolution(op, _at_least_32_bits(x), _at_least_32_bits(w)).astype(x.dtype)


def product(op: MatMul, a: Term, b: Term) -> Term:
    """As a Contract. The operands may be narrow, and their types may differ."""
    contract = Contract((), _sum_type(a), absorbing=isinstance(op, Absorbing))
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if set(b.shape[:-2]) <= {1}:
        y = contract(a, b.reshape((1, *b.shape[-2:])))
    else:
        matrices = b.reshape((*[1] * (len(batch) + 2 - b.rank), *b.shape)).unsqueeze(-3)
        y = contract(a.expand(batch + a.shape[-2:]), matrices)
    return y.reshape((*batch, a.shape[-2], b.shape[-1]))


def convolution(op: Conv, x: Term, w: Term, *fill: Term) -> Term:
    """Like `product`, for a convolution whose padding holds 0 or the scalar `fill`."""
    x, windows = absorb_padding(x, op.windows, scalar_of(fill[0]) if fill else 0)
    kind = Depthwise if is_depthwise(op, w) else Contract
    sums = kind(windows, _sum_type(x), absorbing=isinstance(op, Absorbing))
    if isinstance(sums, Depthwise):
        y = _depthwise(sums, x, w, op.groups, *fill)
    elif op.groups > 1:
        y = _grouped(sums, x, w, op.groups, *fill)
    else:
        y = _dense(sums, x, w, *fill)
    return y.moveaxis(-1, 1)


def is_depthwise(op: Conv, w: Term) -> bool:
    return op.groups > 1 and w.shape[1] == 1


def _depthwise(op: Depthwise, x: Term, w: Term, groups: int, *fill: Term) -> Term:
    x = x.moveaxis(1, -1)
    if w.shape[0] != groups:
        x = x.repeated(x.rank - 1, w.shape[0] // groups, whole=False)
    return op(x, w.merge_axes(1, w.rank).transposed(), *fill)


def _grouped(op: Contract, x: Term, w: Term, groups: int, *fill: Term) -> Term:
    x = x.moveaxis(1, -1).split_axis(-1, (groups, w.shape[1])).moveaxis(-2, 0)
    filters = w.merge_axes(2, w.rank).split_axis(0, (groups, w.shape[0] // groups))
    y = op(x, filters.transpose(0, 3, 2, 1), *fill).moveaxis(0, -2)
    return y.merge_axes(y.rank - 2, y.rank)


def _dense(op: Contract, x: Term, w: Term, *fill: Term) -> Term:
    *outer, last = op.windows
    channels = w.shape[1]
    has_few_channels = isinstance(channels, int) and channels < FEW_CHANNELS
    if not has_few_channels or last.taps == 1 or last.dilation > 1:
        return op(x.moveaxis(1, -1), w.merge_axes(2, w.rank).transpose(2, 1, 0), *fill)
    # With few channels, the taps of the last axis are merged into them, for a longer inner loop.
    # Bytes are multiplied four at a time, so they get more taps, of weight 0, to fill a step.
    extra = -last.taps % (4 // math.gcd(4, *sizes.fixed([channels]))) if x.dtype.bits == 8 else 0
    last = last._replace(taps=last.taps + extra, after=last.after + extra)
    w = w.pad_axis(-1, 0, extra) if extra else w
    filters = w.merge_axes(2, w.rank).transpose(2, 1, 0)
    padded = Unfold((*outer, last)).padded(x, fill[0] if fill else 0)
    padded = Copy()(padded.moveaxis(1, -1)).moveaxis(-1, 1)
    unfolded = Unfold((*[Window(1)] * len(outer), last.unpadded()))(padded)
    unfolded = unfolded.reshape((*unfolded.shape[: x.rank], last.taps)).moveaxis(1, -1)
    shape = (math.prod(window.taps for window in outer), last.taps * channels, w.shape[0])
    contract = dataclasses.replace(op, windows=(*map(Window.unpadded, outer), Window(1)))
    return contract(unfolded.merge_axes(x.rank - 1, x.rank + 1), filters.reshape(shape))


def absorb_padding(
    x: Term, windows: tuple[Window, ...], fill: float | None
) -> tuple[Term, tuple[Window, ...]]:
    """Fold an explicit Pad with the same fill into the windows' own padding."""
    if fill is None or not (producer := match_producer(x, Pad)):
        return x, windows
    pad, (source, given) = producer
    if scalar_of(given) != fill or set(pad.before[:2] + pad.after[:2]) != {0}:
        return x, windows
    ends = zip(windows, pad.before[2:], pad.after[2:], strict=True)
    return source, tuple(it._replace(before=it.before + a, after=it.after + b) for it, a, b in ends)


@prepare.on(Fold)
def interleave_windows_that_tile(op: Fold, x: Term) -> Outcome:
    if any(window != Window(window.taps, window.taps) for window in op.windows):
        return None
    rank = len(op.windows)
    pairs = [axis for position in range(2, 2 + rank) for axis in (position, position + rank)]
    return x.transpose(0, 1, *pairs).reshape(op.infer(x.type).shape)


@prepare.on(ReduceSum, ReduceMax, ReduceMin)
def reduce_rows_first(op: Reduction, x: Term) -> Outcome:
    """Split a reduction to one element in two, so that threads can divide the rows."""
    has_rows = x.rank > 1 and x.shape[-1] != x.type.size and sizes.at_most(_LONG_ROW, x.shape[-1])
    if len(op.axes) < x.rank or not has_rows:
        return None
    return op(Copy()(type(op)((x.rank - 1,), keepdims=True)(x)))


@own_kernels.on(TreeEnsemble)
def bind_tables(op: TreeEnsemble, x: Term, *tables: Term) -> Outcome:
    is_constant = all(table.value.is_constant for table in tables)
    return ConstantTrees(**op.attributes)(x, *tables) if is_constant else None


def _at_least_32_bits(x: Term) -> Term:
    """Integer sums wrap around, so their low bits do not depend on the width."""
    return x.astype(_sum_type(x))


def _sum_type(x: Term) -> DType:
    return DType.int32 if x.dtype.bits < 32 else x.dtype

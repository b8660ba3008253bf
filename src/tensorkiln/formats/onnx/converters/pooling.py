"""Pooling, and its reverse."""

from __future__ import annotations

from functools import reduce

from tensorkiln.formats.onnx.context import NodeContext
from tensorkiln.formats.onnx.converters.convolution import (
    WINDOW_ATTRIBUTES,
    padding_mode,
    stated_windows,
    windows_over,
)
from tensorkiln.formats.onnx.registry import converts
from tensorkiln.graph import Size, guards, sizes
from tensorkiln.operators import Term
from tensorkiln.operators.elementwise import Mul, Pow
from tensorkiln.operators.indexing import Put
from tensorkiln.operators.windows import Fold, MaxPool, SumPool, Window
from tensorkiln.tensor.dtypes import DType

# The standard's reference counts what hangs over the padding. PyTorch and ONNX Runtime do not, and
# are followed; but PyTorch cannot export a dilated window, so nothing tells what one should mean.
_DILATED_OVERHANG = (
    "count_include_pad is not supported where ceil_mode lets a dilated window overhang the padding"
)


def _rounded_up(ctx: NodeContext, x: Term, ceil_mode: int) -> tuple[Window, ...]:
    """With `ceil_mode` a last, partial window counts, unless it starts in the padding."""
    windows = windows_over(ctx, x)
    if not ceil_mode or padding_mode(ctx).startswith("SAME"):
        return windows

    def extended(window: Window, size: Size) -> Window:
        last = sizes.ceildiv(size + window.before + window.after - window.span, window.stride)
        last = sizes.minimum(last, (size + window.before - 1) // window.stride)
        needed = last * window.stride + window.span - size - window.before
        return window._replace(after=sizes.maximum(needed, 0))

    return tuple(map(extended, windows, x.shape[2:]))


@converts("MaxPool", ignoring=WINDOW_ATTRIBUTES)
def max_pool(
    ctx: NodeContext, x: Term, *, ceil_mode: int = 0, storage_order: int = 0
) -> tuple[Term, ...]:
    pool = MaxPool(_rounded_up(ctx, x, ceil_mode))
    peaks = pool(x)
    if not ctx.has_output(1):
        return (peaks,)
    counter = ctx.writer.iota(x.type.size)
    places = pool.unfolded(counter.reshape(x.shape), -1)
    values = pool.unfolded(x, x.dtype.lowest)
    found = values.equals(peaks.unsqueeze(*pool.tap_axes)) | ~values.equals(values)
    first = (found & (places >= 0)).where(places, 2**62).min(pool.tap_axes)
    if storage_order:
        by_columns = counter.reshape((*x.shape[:2], *x.shape[:1:-1]))
        renumbered = by_columns.transpose(0, 1, *range(x.rank - 1, 1, -1))
        first = renumbered.merge_axes(0, x.rank).gather(first)
    return peaks, first


@converts("AveragePool", ignoring=WINDOW_ATTRIBUTES)
def average_pool(ctx: NodeContext, x: Term, *, count_include_pad: int, ceil_mode: int = 0) -> Term:
    windows, wide = _rounded_up(ctx, x, ceil_mode), x.widened()
    counts = []
    for axis, (window, stated) in enumerate(zip(windows, windows_over(ctx, x), strict=True), 2):
        size = x.shape[axis]
        if count_include_pad:
            size += stated.before + stated.after
            window = window._replace(before=0, after=sizes.maximum(window.after - stated.after, 0))
            if window.dilation > 1:
                ctx.writer.require(guards.at_most(window.after, 0, _DILATED_OVERHANG))
        if window == window.unpadded():
            counts.append(wide.coerce(window.taps))
        else:
            ones = wide.coerce(1).expand((1, 1, size))
            counts.append(SumPool((window,))(ones).along(axis, x.rank))
    return (SumPool(windows)(wide) / reduce(Mul(), counts)).astype(x.dtype)


@converts("LpPool", ignoring=WINDOW_ATTRIBUTES)
def lp_pool(ctx: NodeContext, x: Term, *, p: int, ceil_mode: int = 0) -> Term:
    pooled = SumPool(_rounded_up(ctx, x, ceil_mode))(Pow()(abs(x.widened()), p))
    return Pow()(pooled, 1 / p).astype(x.dtype)


@converts("GlobalAveragePool")
def global_average_pool(ctx: NodeContext, x: Term) -> Term:
    return x.mean(range(2, x.rank), keepdims=True)


@converts("GlobalMaxPool")
def global_max_pool(ctx: NodeContext, x: Term) -> Term:
    return x.max(range(2, x.rank), keepdims=True)


@converts("GlobalLpPool")
def global_lp_pool(ctx: NodeContext, x: Term, *, p: int) -> Term:
    pooled = Pow()(abs(x.astype(DType.float64)), p).sum(range(2, x.rank), keepdims=True)
    return Pow()(pooled, 1 / p).astype(x.dtype)


@converts("MaxUnpool", ignoring=WINDOW_ATTRIBUTES)
def max_unpool(ctx: NodeContext, x: Term, indices: Term, output_shape: Term | None = None) -> Term:
    if output_shape is None:
        shape = [*x.shape[:2], *Fold(tuple(stated_windows(ctx))).output_sizes(x.shape[2:])]
    else:
        shape = ctx.shape(output_shape)
    blank = x.coerce(0).expand([sizes.product(shape)])
    return Put()(blank, x, indices).reshape(shape)

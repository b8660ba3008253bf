"""Convolution and pooling, and the attributes that describe their sliding windows."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import numpy as np

from tensorkiln.errors import ShapeError
from tensorkiln.formats.onnx.context import NodeContext, choice
from tensorkiln.formats.onnx.registry import MICROSOFT, converts
from tensorkiln.formats.onnx.schemas import float_schema
from tensorkiln.graph import Size, sizes
from tensorkiln.operators import Term
from tensorkiln.operators.activations import Sigmoid
from tensorkiln.operators.convolution import Conv, ConvTranspose
from tensorkiln.operators.elementwise import Add, Mul, Pow
from tensorkiln.operators.indexing import Put
from tensorkiln.operators.reductions import CumSum
from tensorkiln.operators.terms import concatenate
from tensorkiln.operators.windows import Fold, MaxPool, SumPool, Window
from tensorkiln.tensor.dtypes import DType

WINDOW_ATTRIBUTES = ("kernel_shape", "strides", "dilations", "pads", "auto_pad")
WINDOW_SCHEMA = (
    "kernel_shape?: ints, strides?: ints, dilations?: ints, pads?: ints, auto_pad?: string"
)
_DYNAMIC_PADS = float_schema(
    "X: T, W: T, Pads?: int64, B?: T", f"{WINDOW_SCHEMA}, group: int = 1, output_padding?: ints"
)
_MASKED_POOL = float_schema("X: T, M: int32", f"{WINDOW_SCHEMA}, storage_order?: int")


def _declared_windows(ctx: NodeContext, taps: Sequence[Size] = ()) -> list[Window]:
    """The windows that the attributes declare. `taps` is the default of `kernel_shape`."""

    def listed(name: str, default: list[int]) -> list[int]:
        given = list(ctx.attributes[name].ints) if name in ctx.attributes else []
        if given and default and len(given) != len(default):
            raise ShapeError(f"{name} has {len(given)} entries, not {len(default)}")
        return given or default

    kernel = listed("kernel_shape", []) or list(map(ctx.fixed, taps))
    ones, pads = [1] * len(kernel), listed("pads", [0] * 2 * len(kernel))
    columns = (kernel, listed("strides", ones), listed("dilations", ones))
    if not kernel or min(min(column) for column in columns) < 1:
        raise ShapeError("kernel sizes, strides and dilations must be positive")
    return list(map(Window, *columns, pads, pads[len(kernel) :]))


def _auto_pad(ctx: NodeContext) -> str:
    given = ctx.attributes["auto_pad"].s if "auto_pad" in ctx.attributes else b""
    modes = {mode: mode for mode in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")}
    return choice(modes, given.decode(errors="replace") or "NOTSET", "auto_pad")


def windows_over(ctx: NodeContext, x: Term, taps: Sequence[Size] = ()) -> tuple[Window, ...]:
    windows, mode = _declared_windows(ctx, taps), _auto_pad(ctx)
    x.type.require_rank(len(windows) + 2)
    if mode in ("NOTSET", "VALID"):
        return tuple(window.unpadded() if mode == "VALID" else window for window in windows)
    return tuple(
        window.same_padded(size, mode == "SAME_UPPER")
        for window, size in zip(windows, x.shape[2:], strict=True)
    )


@converts("Conv", ignoring=WINDOW_ATTRIBUTES)
def conv(ctx: NodeContext, x: Term, w: Term, bias: Term | None = None, *, group: int) -> Term:
    return Conv(windows_over(ctx, x, w.shape[2:]), group)(x, w, *([bias] if bias else []))


@converts("ConvTranspose", ignoring=WINDOW_ATTRIBUTES)
def conv_transpose(
    ctx: NodeContext,
    x: Term,
    w: Term,
    bias: Term | None = None,
    *,
    group: int,
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    windows: Sequence[Window] = (),
) -> Term:
    windows, mode = list(windows or _declared_windows(ctx, w.shape[2:])), _auto_pad(ctx)
    x.type.require_rank(len(windows) + 2)
    for axis, (window, size) in enumerate(zip(windows, x.shape[2:], strict=True)):
        extra: Size = output_padding[axis] if output_padding else 0
        whole = (size - 1) * window.stride + window.span + extra
        if output_shape or mode.startswith("SAME"):
            wanted = output_shape[axis - len(windows)] if output_shape else size * window.stride
            window = window.padded_by(sizes.maximum(whole - wanted, 0), mode == "SAME_UPPER")
            extra += sizes.maximum(wanted - whole, 0) if output_shape else 0
        elif mode == "VALID":
            window = window.unpadded()
        windows[axis] = window._replace(after=window.after - extra)
    return ConvTranspose(tuple(windows), group)(x, w, *([bias] if bias else []))


@converts(
    "ConvTransposeWithDynamicPads",
    domain=MICROSOFT,
    schema=_DYNAMIC_PADS,
    ignoring=WINDOW_ATTRIBUTES,
)
def conv_transpose_with_pads(
    ctx: NodeContext,
    x: Term,
    w: Term,
    pads: Term | None = None,
    bias: Term | None = None,
    *,
    group: int,
    output_padding: Sequence[int] = (),
) -> Term:
    windows = _declared_windows(ctx, w.shape[2:])
    if pads is not None:
        ends, rank = ctx.lengths(pads), len(windows)
        if len(ends) != 2 * rank:
            raise ShapeError(f"there are {len(ends)} pads for {rank} axes")
        windows = [
            it._replace(before=ends[n], after=ends[n + rank]) for n, it in enumerate(windows)
        ]
    return conv_transpose(
        ctx, x, w, bias, group=group, output_padding=output_padding, windows=windows
    )


@converts("CausalConvWithState")
def causal_conv(
    ctx: NodeContext,
    x: Term,
    w: Term,
    bias: Term | None = None,
    past: Term | None = None,
    *,
    activation: str,
    dilation: int = 1,
) -> tuple[Term, Term]:
    gates = choice({"none": False, "silu": True, "swish": True}, activation, "the activation")
    for term, role in (x, "the input"), (w, "the weights"):
        term.type.require_rank(3, role)
    batch, channels, length = x.shape
    window = Window(ctx.fixed(w.shape[2]), dilation=dilation, after=1)  # fits an empty input too
    state = (batch, channels, window.span - 1)
    padded = concatenate([past.ensure_shape(state) if past else x.coerce(0).expand(state), x], 2)
    y = Conv((window,), ctx.fixed(w.shape[0]))(padded, w, *([bias] if bias else []))
    y = y.slice(2, 0, length)
    return y * Sigmoid()(y) if gates else y, padded.slice(2, length, window.span - 1)


@converts("Col2Im", ignoring=WINDOW_ATTRIBUTES)
def columns_to_image(ctx: NodeContext, x: Term, image_shape: Term, block_shape: Term) -> Term:
    image, taps = ctx.shape(image_shape), ctx.integers(block_shape)
    windows, rank = _declared_windows(ctx, taps), len(taps)
    counts = [window.positions(size) for window, size in zip(windows, image, strict=True)]
    covered = Fold(tuple(windows)).output_sizes(tuple(counts))
    exact = [
        window._replace(after=window.after + reached - size)
        for window, reached, size in zip(windows, covered, image, strict=True)
    ]
    blocks = x.reshape((x.shape[0], x.shape[1] // sizes.product(taps), *taps, *counts))
    order = (0, 1, *range(2 + rank, 2 + 2 * rank), *range(2, 2 + rank))
    blocks = blocks.astype(DType.int32) if x.dtype is DType.bool else blocks
    return Fold(tuple(exact))(blocks.transpose(*order)).astype(x.dtype)


def pool_windows(ctx: NodeContext, x: Term, ceil_mode: int) -> tuple[Window, ...]:
    """With `ceil_mode` a last, partial window counts, unless it starts in the padding."""
    windows = windows_over(ctx, x)
    if not ceil_mode or _auto_pad(ctx).startswith("SAME"):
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
    pool = MaxPool(pool_windows(ctx, x, ceil_mode))
    maxima = pool(x)
    if not ctx.has_output(1):
        return (maxima,)
    counter = ctx.writer.iota(x.type.size)
    indices = pool.unfolded(counter.reshape(x.shape), -1)
    values = pool.unfolded(x, x.dtype.lowest)
    found = values.equals(maxima.unsqueeze(*pool.tap_axes)) | ~values.equals(values)
    first = (found & (indices >= 0)).where(indices, 2**62).min(pool.tap_axes)
    if storage_order:
        by_columns = counter.reshape((*x.shape[:2], *x.shape[:1:-1]))
        renumbered = by_columns.transpose(0, 1, *range(x.rank - 1, 1, -1))
        first = renumbered.merge_axes(0, x.rank).gather(first)
    return maxima, first


@converts(
    "MaxpoolWithMask",
    domain=MICROSOFT,
    schema=_MASKED_POOL,
    ignoring=[*WINDOW_ATTRIBUTES, "storage_order"],
)
def masked_max_pool(ctx: NodeContext, x: Term, mask: Term) -> Term:
    """Each row of a window ends at the mask's first 0. An image's first pixel always counts."""
    pool, lowest = MaxPool(windows_over(ctx, x)), float(np.finfo(np.float32).min)
    mask.type.require_rank(x.rank, "the mask")
    is_open = ~mask.equals(0).expand((*mask.shape[:2], *x.shape[2:]))
    if x.rank > 3:
        is_open |= reduce(Add(), map(x.positions, range(2, x.rank))).equals(0)
    stops = CumSum(x.rank + len(pool.taps) - 1)(pool.unfolded((~is_open).astype(DType.int32), 0))
    values = pool.unfolded(x, lowest)
    return (stops > 0).expand(values.shape).where(lowest, values).max(pool.tap_axes)


@converts("AveragePool", ignoring=WINDOW_ATTRIBUTES)
def average_pool(ctx: NodeContext, x: Term, *, count_include_pad: int, ceil_mode: int = 0) -> Term:
    """What `ceil_mode` lets hang over the padding never counts, as in PyTorch and ONNX Runtime."""
    windows, wide = pool_windows(ctx, x, ceil_mode), x.widened()
    counts = []
    for axis, (window, stated) in enumerate(zip(windows, windows_over(ctx, x), strict=True), 2):
        size = x.shape[axis]
        if count_include_pad:
            size += stated.before + stated.after
            window = window._replace(before=0, after=sizes.maximum(window.after - stated.after, 0))
        if window == window.unpadded():
            counts.append(wide.coerce(window.taps))
        else:
            ones = wide.coerce(1).expand((1, 1, size))
            counts.append(SumPool((window,))(ones).along(axis, x.rank))
    return (SumPool(windows)(wide) / reduce(Mul(), counts)).astype(x.dtype)


@converts("LpPool", ignoring=WINDOW_ATTRIBUTES)
def lp_pool(ctx: NodeContext, x: Term, *, p: int, ceil_mode: int = 0) -> Term:
    pooled = SumPool(pool_windows(ctx, x, ceil_mode))(Pow()(abs(x.widened()), p))
    return Pow()(pooled, 1 / p).astype(x.dtype)


@converts("GlobalAveragePool", "GlobalMaxPool")
def global_pool(ctx: NodeContext, x: Term) -> Term:
    pool = x.max if ctx.op_type == "GlobalMaxPool" else x.mean
    return pool(range(2, x.rank), keepdims=True)


@converts("GlobalLpPool")
def global_lp_pool(ctx: NodeContext, x: Term, *, p: int) -> Term:
    pooled = Pow()(abs(x.astype(DType.float64)), p).sum(range(2, x.rank), keepdims=True)
    return Pow()(pooled, 1 / p).astype(x.dtype)


@converts("MaxUnpool", ignoring=WINDOW_ATTRIBUTES)
def max_unpool(ctx: NodeContext, x: Term, indices: Term, output_shape: Term | None = None) -> Term:
    if output_shape is None:
        shape = [*x.shape[:2], *Fold(tuple(_declared_windows(ctx))).output_sizes(x.shape[2:])]
    else:
        shape = ctx.shape(output_shape)
    blank = x.coerce(0).expand([sizes.product(shape)])
    return Put()(blank, x, indices).reshape(shape)

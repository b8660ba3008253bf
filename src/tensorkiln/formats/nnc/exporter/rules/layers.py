"""Products, convolutions, pooling and normalisation, as NNC's commands."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from tensorkiln.formats.nnc.codes import MAX_SIZE, NCHW, NHWC
from tensorkiln.formats.nnc.exporter.lowering import (
    Inexpressible,
    command,
    lowers,
    operator_for,
    require_float32,
)
from tensorkiln.formats.nnc.parameters import Hint
from tensorkiln.graph import sizes
from tensorkiln.graph.types import broadcast_shapes
from tensorkiln.operators import Term
from tensorkiln.operators.convolution import Conv, ConvTranspose
from tensorkiln.operators.linalg import Gemm, MatMul
from tensorkiln.operators.normalization import BatchNorm, Normalize
from tensorkiln.operators.windows import MaxPool, Pool, SumPool, Window, Windowed
from tensorkiln.tensor.dtypes import Array


def _gemm(a: Term, b: Term, *bias: Term, transposes: tuple[bool, bool] = (False, False)) -> Term:
    shape = (
        *a.shape[:-2],
        a.shape[-1 if transposes[0] else -2],
        b.shape[-2 if transposes[1] else -1],
    )
    first, second = ((0, int(flip)) for flip in transposes)
    operands = (a, b, *bias)
    return command("GEMM", shape, operands, NHWC, transpose_a=first, transpose_b=second, a0=1, a1=1)


@lowers(MatMul)
def matmul(op: MatMul, a: Term, b: Term) -> Term | None:
    if min(a.rank, b.rank) == 1:
        return None
    if b.rank == 2:
        return _gemm(a.merge_axes(0, a.rank - 1), b)
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return _gemm(*(x.expand(batch + x.shape[-2:]).merge_axes(0, len(batch)) for x in (a, b)))


@lowers(Gemm)
def gemm(op: Gemm, a: Term, b: Term, c: Term | None = None) -> Term:
    transposes = (op.transpose_a, op.transpose_b)
    columns = op.infer(a.type, b.type).shape[1:]
    if c and op.alpha == op.beta == 1 and c.shape in (columns, (1, *columns)):
        return _gemm(a, b, c.reshape(columns), transposes=transposes)
    product = _gemm(a, b, transposes=transposes)
    product = product if op.alpha == 1 else product * op.alpha
    return product + c * op.beta if c else product


def _hint(op: Windowed) -> Hint:
    if len(op.windows) != 2:
        raise Inexpressible("NNC's windows have at most two axes")
    if any(abs(it) > MAX_SIZE for window in op.windows for it in sizes.fixed(window)):
        raise Inexpressible("NNC's strides, dilations and padding are int32")
    columns = zip(*((it.stride, it.before, it.after) for it in op.windows), strict=True)
    return Hint(*map(sizes.fixed, columns))


def _pads_beyond_window(op: Windowed) -> bool:
    """ccv assumes that every window overlaps the image."""
    return any(max(sizes.fixed((it.before, it.after))) >= it.span for it in op.windows)


@lowers(Conv)
def convolution(op: Conv, x: Term, w: Term, *bias: Term) -> Term:
    if len(op.windows) == 1:
        return Conv((Window(1), *op.windows), op.groups)(x.unsqueeze(2), w.unsqueeze(2), *bias)
    if _pads_beyond_window(op):
        unpadded = tuple(window.unpadded() for window in op.windows)
        return Conv(unpadded, op.groups)(op.padded(x, 0), w, *bias)
    return command(
        "CONVOLUTION",
        op.infer(x.type, w.type).shape,
        (x, w, *bias),
        format=NCHW,
        hint=_hint(op),
        size=(*op.taps, w.shape[1]),
        count=w.shape[0],
        groups=op.groups,
        dilation=[window.dilation for window in op.windows],
    )


@lowers(ConvTranspose)
def transposed_convolution(op: ConvTranspose, x: Term, w: Term, *bias: Term) -> Term:
    """A plain convolution with flipped filters, over the input dilated with zeros."""
    filters = w.split_axis(0, (op.groups, w.shape[0] // op.groups)).moveaxis(2, 1).merge_axes(0, 2)
    counts = op.infer(x.type, w.type).shape
    for axis, window in enumerate(op.windows, 2):
        filters, margin = filters.flip(axis), window.span - 1
        x = x.unsqueeze(axis + 1).pad_axis(axis + 1, 0, window.stride - 1)
        before, after = (sizes.maximum(-pad, 0) + margin for pad in (window.before, window.after))
        x = x.merge_axes(axis, axis + 2).pad_axis(axis, before, after)
        x = x.slice(axis, sizes.maximum(window.before, 0), counts[axis] + margin)
    windows = tuple(Window(window.taps, 1, window.dilation) for window in op.windows)
    return Conv(windows, op.groups)(x, filters, *bias)


@lowers(MaxPool, SumPool)
def pool(op: Pool, x: Term) -> Term:
    """ccv pools one image, with its channels last. So a batch becomes more channels."""
    require_float32(x)
    if len(op.windows) == 1:
        return dataclasses.replace(op, windows=(Window(1), *op.windows))(x.unsqueeze(2))
    if len(op.windows) > 2 and op.windows[-2:] == (Window(1), Window(1)):
        return dataclasses.replace(op, windows=op.windows[:-1])(x.merge_axes(x.rank - 2, x.rank))
    if _pads_beyond_window(op) or any(window.dilation > 1 for window in op.windows):
        raise Inexpressible("NNC's pools have no dilation, and no window in the padding alone")
    hint = _hint(op)
    planes = x.shape[0] * x.shape[1]
    counts = op.positions(x.type)
    name = "MAX_POOL" if isinstance(op, MaxPool) else "AVERAGE_POOL"
    image = _reformatted(x.reshape((1, planes, *x.shape[2:])), NCHW, NHWC, (0, 2, 3, 1))
    pooled = command(name, (1, *counts, planes), [image], NHWC, hint, size=(*op.taps, 1))
    y = _reformatted(pooled, NHWC, NCHW, (0, 3, 1, 2))
    return y if isinstance(op, MaxPool) else y * x.writer.constant(_window_sizes(op, x))


def _window_sizes(op: Pool, x: Term) -> Array:
    """The divisor of ccv's average. Axes along which it is constant get size 1."""
    counts = SumPool(op.windows).reference(np.ones((1, 1, *sizes.fixed(x.shape[2:])), np.float32))
    for axis in 2, 3:
        if not np.ptp(counts, axis).any():
            counts = counts.take([0], axis)
    return counts


def _reformatted(x: Term, source: int, target: int, order: tuple[int, ...]) -> Term:
    type = x.type.with_shape(x.shape[axis] for axis in order)
    return operator_for("FORMAT_TRANSFORM", [x], (type,), (source, target))(x)


@lowers(BatchNorm)
def batch_norm(op: BatchNorm, x: Term, *parameters: Term) -> Term:
    """ccv would add epsilon to the deviation, so it is added to the variance beforehand."""
    x = x if x.rank == 4 else x.merge_axes(2, x.rank).unsqueeze(3)
    *others, variance = (parameter.reshape((1, x.shape[1], 1, 1)) for parameter in parameters)
    operands = (x, *others, variance + op.epsilon)
    return command("BATCH_NORM", x.shape, operands, NCHW, axes=(0, 2, 3), is_test=1)


@lowers(Normalize)
def normalize(op: Normalize, x: Term, *parameters: Term) -> Term | None:
    require_float32(x)
    first = x.rank - len(op.axes)
    is_by_row = sorted(x.type.axes(op.axes)) == list(range(first, x.rank))
    fits = all(parameter.shape == x.shape[first:] for parameter in parameters)
    if not is_by_row or not fits or len(parameters) != 1 + op.center:
        return None
    rows = x.merge_axes(first, x.rank).merge_axes(0, first)
    operands = [rows, *(parameter.reshape((1, rows.shape[1])) for parameter in parameters)]
    types = (rows.type, *[rows.type.with_size(1, 1)] * len(parameters))
    shared: dict[str, Any] = {"axes": [1], "epsilon": op.epsilon}
    if op.center:
        norm = operator_for("LAYER_NORM", operands, types, (NHWC, NHWC), affine=1, **shared)
    else:
        norm = operator_for("RMSNORM", operands, types, (NHWC, NHWC), **shared)
    return norm.results(*operands)[0]

"""Quantised operators."""

from __future__ import annotations

from tensorkiln.formats.onnx.context import NodeContext
from tensorkiln.formats.onnx.converters.convolution import WINDOW_ATTRIBUTES, windows_over
from tensorkiln.formats.onnx.registry import converts
from tensorkiln.formats.onnx.tensors import element_type
from tensorkiln.graph.types import broadcast_guards
from tensorkiln.operators import Term
from tensorkiln.operators.convolution import Conv
from tensorkiln.operators.elementwise import Bitcast, Max, Min, Round, Xor
from tensorkiln.operators.linalg import ByteMatMul
from tensorkiln.tensor.dtypes import DType


def _broadcast_parameter(parameter: Term, x: Term, axis: int, block_size: int = 0) -> Term:
    """A scale or zero point, shaped to broadcast over the tensor that it belongs to."""
    if block_size:
        blocks = x.writer.iota(x.shape[x.type.axis(axis)]) / block_size
        shaped = parameter.gather(blocks, axis)
    else:
        shaped = (
            parameter.reshape(()) if parameter.type.size == 1 else parameter.along(axis, x.rank)
        )
    for guard in broadcast_guards([shaped.shape], x.shape):
        x.writer.require(guard)
    return shaped


def _quantized(scaled: Term, zero: Term) -> Term:
    """Rounded, and shifted by the zero point. The cast to the zero point's type saturates."""
    rounded = Round()(scaled.widened())
    return (rounded + zero.astype(rounded.dtype)).astype(zero.dtype)


def _minus_zero_point(x: Term, zero: Term | None, axis: int) -> Term:
    wide = x.astype(DType.int32)
    return wide if zero is None else wide - _broadcast_parameter(zero, x, axis).astype(DType.int32)


@converts("QuantizeLinear", ignoring=["saturate"])
def quantize(
    ctx: NodeContext,
    x: Term,
    scale: Term,
    zero: Term | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
) -> Term:
    working = element_type(precision) if precision else scale.dtype
    working = working if working.is_float else DType.float64
    scaled = x.astype(working) / _broadcast_parameter(scale, x, axis, block_size).astype(working)
    if zero is None:
        dtype = element_type(output_dtype) if output_dtype else DType.uint8
        return _quantized(scaled, ctx.scalar(0, dtype))
    return _quantized(scaled, _broadcast_parameter(zero, x, axis, block_size))


@converts("DequantizeLinear")
def dequantize(
    ctx: NodeContext,
    x: Term,
    scale: Term,
    zero: Term | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Term:
    steps = x.astype(DType.int32)
    if zero is not None:
        exact = DType.int64 if x.dtype.bits > 16 else DType.int32
        steps = x.astype(exact) - _broadcast_parameter(zero, x, axis, block_size).astype(exact)
    wide = _broadcast_parameter(scale, x, axis, block_size).widened()
    dtype = element_type(output_dtype) if output_dtype else scale.dtype
    return (steps.astype(wide.dtype) * wide).astype(dtype)


@converts("DynamicQuantizeLinear")
def dynamic_quantize(ctx: NodeContext, x: Term) -> tuple[Term, Term, Term]:
    low = Min()(x.min(range(x.rank)), 0)
    high = Max()(x.max(range(x.rank)), 0)
    scale = high.equals(low).where(1, (high - low) / 255)
    zero = Round()(-low / scale).astype(DType.uint8)
    return _quantized(x / scale, zero), scale, zero


def _as_bytes(x: Term, zero: Term | None, dtype: DType) -> tuple[Term, Term]:
    """Convert to this 8-bit type, and shift the zero point so that `x - zero` is unchanged."""
    offset = x.writer.constant(0, DType.int32) if zero is None else zero.astype(DType.int32)
    offset = offset.reshape(()) if offset.type.size == 1 else offset
    if x.dtype is dtype:
        return x, offset
    flipped = Xor()(Bitcast(DType.uint8)(x), 128)
    return Bitcast(dtype)(flipped), offset + (128 if dtype is DType.uint8 else -128)


@converts("MatMulInteger")
def matmul_integer(
    ctx: NodeContext, a: Term, b: Term, a_zero: Term | None = None, b_zero: Term | None = None
) -> Term:
    """The zero points are multiplied out, so that the product itself is of plain bytes."""
    if b.rank == 1:
        return matmul_integer(ctx, a, b.unsqueeze(1), a_zero, b_zero).squeeze(-1)
    if a.rank == 1:
        return matmul_integer(ctx, a.unsqueeze(0), b, a_zero, b_zero).squeeze(-2)
    a, a_zero = _as_bytes(a, a_zero, DType.uint8)
    b, b_zero = _as_bytes(b, b_zero, DType.int8)
    a_zero = a_zero.unsqueeze(1) if a_zero.rank == 1 else a_zero
    column_sums = b.astype(DType.int32).sum([-2], keepdims=True)
    product = ByteMatMul()(a, b) - a_zero * (column_sums - b_zero * a.shape[-1])
    if b_zero.value.array is not None and not b_zero.value.array.any():
        return product
    return product - a.astype(DType.int32).sum([-1], keepdims=True) * b_zero


@converts("QLinearMatMul")
def quantized_matmul(ctx: NodeContext, *inputs: Term) -> Term:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = inputs
    total = matmul_integer(ctx, a, b, a_zero, b_zero).astype(DType.float32)
    a_scale, y_scale, y_zero = (_per_row(it) for it in (a_scale, y_scale, y_zero))
    return _quantized(total * (a_scale.widened() * b_scale.widened() / y_scale.widened()), y_zero)


def _per_row(parameter: Term) -> Term:
    if parameter.type.size == 1:
        return parameter.reshape(())
    return parameter.unsqueeze(1) if parameter.rank == 1 else parameter


@converts("ConvInteger", ignoring=WINDOW_ATTRIBUTES)
def conv_integer(
    ctx: NodeContext,
    x: Term,
    w: Term,
    x_zero: Term | None = None,
    w_zero: Term | None = None,
    *,
    group: int,
) -> Term:
    conv = Conv(windows_over(ctx, x, w.shape[2:]), group)
    return conv(_minus_zero_point(x, x_zero, 1), _minus_zero_point(w, w_zero, 0))


@converts("QLinearConv", ignoring=WINDOW_ATTRIBUTES)
def quantized_conv(ctx: NodeContext, *inputs: Term, group: int) -> Term:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *bias = inputs
    total = conv_integer(ctx, x, w, x_zero, w_zero, group=group)
    total = total + bias[0].along(1, x.rank) if any(bias) else total
    factor = _broadcast_parameter(x_scale * w_scale / y_scale, total, 1)
    return _quantized(total.astype(DType.float32) * factor, y_zero.reshape(()))

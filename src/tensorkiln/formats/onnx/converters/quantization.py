"""From numbers to codes and back: QuantizeLinear, DequantizeLinear and DynamicQuantizeLinear."""

from __future__ import annotations

from tensorkiln.errors import DTypeError
from tensorkiln.formats.onnx.context import NodeContext
from tensorkiln.formats.onnx.converters.float8 import from_float8, to_float8
from tensorkiln.formats.onnx.converters.granularity import per_axis, per_block
from tensorkiln.formats.onnx.registry import MICROSOFT, converts
from tensorkiln.formats.onnx.schemas import Schema
from tensorkiln.formats.onnx.tensors import CodeType, code_type, element_type
from tensorkiln.graph import guards
from tensorkiln.operators import Term
from tensorkiln.operators.base import require_dtype
from tensorkiln.operators.elementwise import Max, Min, Round
from tensorkiln.operators.quantization import CODES, Dequantize, Quantize
from tensorkiln.tensor.dtypes import FLOATS, DType

_MICROSOFT_SCHEMA = Schema.parse("x, scale: float | float16, zero_point?", "y", "axis: int = 1")


def check_zero_point(ctx: NodeContext, zero: Term | None, codes: CodeType) -> None:
    if zero is not None and (given := ctx.code_type(zero)) != codes:
        raise DTypeError(f"the zero point of {codes} codes cannot be {given}")


def _shaped(
    x: Term, scale: Term, zero: Term | None, dtype: DType, axis: int, block_size: int
) -> tuple[Term, Term]:
    """The scale and the zero point, which broadcast to `x`. The codes are of this `dtype`."""

    def shaped(parameter: Term, role: str) -> Term:
        if block_size:
            return per_block(parameter, x, axis, block_size, role)
        return per_axis(parameter, x, axis, role)

    if zero is None:
        return shaped(scale, "the scale"), x.writer.constant(0, dtype)
    parameters = shaped(scale, "the scale"), shaped(zero, "the zero point")
    message = "the numbers of scales and of zero points differ: {} and {}"
    x.writer.require(guards.equal(scale.type.size, zero.type.size, message))
    return parameters


@converts("QuantizeLinear")
@converts("QuantizeLinear", domain=MICROSOFT, schema=_MICROSOFT_SCHEMA)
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
    saturate: int = 1,
) -> Term:
    for term, role in (x, "the input"), (scale, "the scale"):
        require_dtype(term.type, FLOATS | {DType.int32}, role)
    implied = ctx.code_type(zero) if zero else CodeType(DType.uint8)
    codes = code_type(output_dtype) if output_dtype else implied
    check_zero_point(ctx, zero, codes)
    working = (element_type(precision) if precision else scale.dtype).widened
    scale, zero = _shaped(x, scale, zero, codes.dtype, axis, block_size)
    if codes.float8:
        steps = x.astype(working) / scale.astype(working)
        return to_float8(ctx, steps + from_float8(zero, codes).astype(working), codes, saturate)
    if working is not DType.float32:  # float32 holds every rounded quotient that does not saturate
        x = Round()(x.astype(DType.float64) / scale.astype(DType.float64))
        scale = ctx.scalar(1, DType.float32)
    y = Quantize(codes.bits)(x.astype(DType.float32), scale.astype(DType.float32), zero)
    ctx.scope.model.record_type(y.value, codes)
    return y


@converts("DequantizeLinear")
@converts("DequantizeLinear", domain=MICROSOFT, schema=_MICROSOFT_SCHEMA)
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
    require_dtype(x.type, CODES | {DType.int32}, "the input")
    require_dtype(scale.type, FLOATS, "the scale")
    codes = ctx.code_type(x)
    check_zero_point(ctx, zero, codes)
    dtype = element_type(output_dtype) if output_dtype else scale.dtype
    if not dtype.is_float:
        raise DTypeError(f"the output cannot be {dtype}")
    may_wrap = x.dtype is DType.int32 and not _is_zero(zero)
    scale, zero = _shaped(x, scale.widened(), zero, x.dtype, axis, block_size)
    if codes.float8:
        steps = from_float8(x, codes) - from_float8(zero, codes)
        return (steps.astype(scale.dtype) * scale).astype(dtype)
    if may_wrap or scale.dtype is DType.float64:
        steps = x.astype(DType.int64) - zero.astype(DType.int64)
        return (steps.astype(scale.dtype) * scale).astype(dtype)
    return Dequantize()(x, scale, zero).astype(dtype)


def _is_zero(zero: Term | None) -> bool:
    return zero is None or (zero.value.array is not None and not zero.value.array.any())


@converts("DynamicQuantizeLinear")
def dynamic_quantize(ctx: NodeContext, x: Term) -> tuple[Term, Term, Term]:
    return dynamically_quantized(x.widened())


def dynamically_quantized(x: Term) -> tuple[Term, Term, Term]:
    """uint8 codes, and the scale and zero point with which they span 0 and all of `x`."""
    require_dtype(x.type, Quantize.accepts, "the input")
    low = Min()(x.min(range(x.rank)), 0)
    high = Max()(x.max(range(x.rank)), 0)
    scale = high.equals(low).where(1, (high - low) / 255)
    zero = Round()(-low / scale).astype(DType.uint8)
    return Quantize()(x, scale, zero), scale, zero

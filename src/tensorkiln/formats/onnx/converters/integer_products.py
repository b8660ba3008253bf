"""Products and convolutions of bytes: exact int32 sums, which some operators go on to scale."""

from __future__ import annotations

from tensorkiln.errors import FormatError
from tensorkiln.formats.onnx.context import NodeContext
from tensorkiln.formats.onnx.converters.convolution import (
    WINDOW_ATTRIBUTES,
    WINDOW_SCHEMA,
    windows_over,
)
from tensorkiln.formats.onnx.converters.granularity import (
    biased,
    broadcasting,
    per_axis,
    per_column,
    per_row,
    per_tensor,
)
from tensorkiln.formats.onnx.converters.quantization import dynamically_quantized
from tensorkiln.formats.onnx.converters.requirements import with_shape
from tensorkiln.formats.onnx.registry import MICROSOFT, converts
from tensorkiln.formats.onnx.schemas import Schema
from tensorkiln.operators import Term
from tensorkiln.operators.base import require_dtype
from tensorkiln.operators.convolution import Conv
from tensorkiln.operators.quantization import BYTES, Dequantize, Quantize, centred
from tensorkiln.tensor.dtypes import FLOATS, DType

_BYTE_TYPES = "TA: uint8 | int8, TB: uint8 | int8, TY: uint8 | int8"


def _operand(codes: Term, zero: Term | None) -> Term:
    require_dtype(codes.type, BYTES, "an operand")
    if zero is not None:
        require_dtype(zero.type, frozenset({codes.dtype}), f"the zero point of {codes.dtype} codes")
    return centred(codes, zero)


def _scale(scale: Term) -> Term:
    require_dtype(scale.type, FLOATS - {DType.float64}, "a scale")
    return scale.widened()


def _scaled(sums: Term, scale: Term, bias: Term | None = None) -> Term:
    """`(sums + bias) * scale`, where the bias is added exactly."""
    if bias is None:
        return Dequantize()(sums, scale, sums.coerce(0))
    require_dtype(bias.type, frozenset({DType.int32}), "the bias")
    return Dequantize()(sums, scale, -bias)


def _requantized(y: Term, scale: Term, zero: Term) -> Term:
    require_dtype(zero.type, BYTES, "the output's zero point")
    scale = per_tensor(_scale(scale), "the output's scale")
    return Quantize()(y, scale, per_tensor(zero, "the output's zero point"))


# Matrix products


def _sums(a: Term, b: Term, a_zero: Term | None = None, b_zero: Term | None = None) -> Term:
    a_zero = a_zero and per_row(a_zero, a, "the first zero point")
    b_zero = b_zero and per_column(b_zero, b, "the second zero point")
    return _operand(a, a_zero) @ _operand(b, b_zero)


@converts("MatMulInteger")
def matmul_integer(ctx: NodeContext, *inputs: Term) -> Term:
    return _sums(*inputs)


@converts("QLinearMatMul")
def qlinear_matmul(ctx: NodeContext, *inputs: Term) -> Term:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = inputs
    sums = _sums(a, b, a_zero, b_zero)
    a_scale = per_row(_scale(a_scale), a, "the first scale")
    b_scale = per_column(_scale(b_scale), b, "the second scale")
    scale = a_scale * b_scale
    if scale.rank > 1 and 1 in (a.rank, b.rank):  # a product with a vector lacks that axis
        scale = scale.squeeze(-2 if a.rank == 1 else -1)
    require_dtype(y_zero.type, BYTES, "the output's zero point")
    y_scale = per_row(_scale(y_scale), sums, "the output's scale")
    y_zero = per_row(y_zero, sums, "the output's zero point")
    return Quantize()(_scaled(sums, scale), y_scale, y_zero)


@converts(
    "QGemm",
    domain=MICROSOFT,
    schema=Schema.parse(
        inputs="A: TA, a_scale: float, a_zero_point: TA, B: TB, b_scale: float, b_zero_point: TB,"
        "C?: int32, y_scale?: float, y_zero_point?: TY",
        outputs="Y",
        attributes="alpha: float = 1, transA: int = 0, transB: int = 0",
        types=_BYTE_TYPES,
    ),
)
def qgemm(
    ctx: NodeContext,
    a: Term,
    a_scale: Term,
    a_zero: Term,
    b: Term,
    b_scale: Term,
    b_zero: Term,
    bias: Term | None = None,
    y_scale: Term | None = None,
    y_zero: Term | None = None,
    *,
    alpha: float,
    transA: int,
    transB: int,
) -> Term:
    if (y_scale is None) != (y_zero is None):
        raise FormatError("the output needs both a scale and a zero point, or neither")
    a.type.require_rank(2, "the first input")
    b.type.require_rank(2, "the second input")
    a, b = a.transposed() if transA else a, b.transposed() if transB else b
    sums = _sums(a, b, per_tensor(a_zero, "the first zero point"), b_zero)
    a_scale = per_tensor(a_scale, "the first scale")
    a_scale = a_scale if alpha == 1 else a_scale * alpha
    y = _scaled(sums, a_scale * per_column(b_scale, b, "the second scale"), bias)
    return _requantized(y, y_scale, y_zero) if y_scale and y_zero else y


@converts(
    "MatMulIntegerToFloat",
    domain=MICROSOFT,
    schema=Schema.parse(
        inputs="A: TA, B: TB, a_scale: T, b_scale: T, a_zero_point?: TA, b_zero_point?: TB,"
        "bias?: T",
        outputs="Y",
        types=f"{_BYTE_TYPES}, T: float | float16",
    ),
)
def matmul_integer_to_float(
    ctx: NodeContext,
    a: Term,
    b: Term,
    a_scale: Term,
    b_scale: Term,
    a_zero: Term | None = None,
    b_zero: Term | None = None,
    bias: Term | None = None,
) -> Term:
    """Both scales broadcast to the result: ONNX Runtime's fusion gives them in either order."""
    sums = _sums(a, b, a_zero and per_tensor(a_zero, "the first zero point"), b_zero)
    y = _scaled(sums, broadcasting(_scale(a_scale), sums) * broadcasting(_scale(b_scale), sums))
    return biased(y, bias).astype(b_scale.dtype)


@converts(
    "DynamicQuantizeMatMul",
    domain=MICROSOFT,
    schema=Schema.parse(
        inputs="A: float, B: TB, b_scale: float, b_zero_point?: TB, bias?: float",
        outputs="Y",
        types=_BYTE_TYPES,
    ),
)
def dynamic_quantize_matmul(
    ctx: NodeContext,
    a: Term,
    b: Term,
    b_scale: Term,
    b_zero: Term | None = None,
    bias: Term | None = None,
) -> Term:
    return biased(dynamic_product(a, b, b_scale, b_zero), bias)


def dynamic_product(a: Term, b: Term, b_scale: Term, b_zero: Term | None = None) -> Term:
    """Floats times bytes. The floats are quantised first, with one scale for them all."""
    codes, a_scale, a_zero = dynamically_quantized(a)
    sums = _sums(codes, b, a_zero, b_zero)
    return _scaled(sums, a_scale * broadcasting(b_scale, sums))


# Convolutions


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
    x_zero = x_zero and per_tensor(x_zero, "the input's zero point")
    w_zero = w_zero and per_axis(w_zero, w, 0, "the weights' zero point")
    return conv(_operand(x, x_zero), _operand(w, w_zero))


@converts("QLinearConv", ignoring=WINDOW_ATTRIBUTES)
@converts(
    "QLinearConv",
    domain=MICROSOFT,
    schema=Schema.parse(
        inputs="x: TA, x_scale: float, x_zero_point: TA, w: TB, w_scale: float, w_zero_point: TB,"
        "y_scale: float, y_zero_point: TY, B?: int32",
        outputs="y",
        attributes=f"{WINDOW_SCHEMA}, group: int = 1, channels_last: int = 0",
        types=_BYTE_TYPES,
    ),
    ignoring=WINDOW_ATTRIBUTES,
)
def qlinear_conv(ctx: NodeContext, *inputs: Term, group: int, channels_last: int = 0) -> Term:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *rest = inputs
    x = x.moveaxis(-1, 1) if channels_last else x
    sums = conv_integer(ctx, x, w, x_zero, w_zero, group=group)
    x_scale = per_tensor(_scale(x_scale), "the input's scale")
    w_scale = per_axis(_scale(w_scale), sums, 1, "the weights' scale")
    bias = with_shape(rest[0], w.shape[:1], "the bias").along(1, x.rank) if any(rest) else None
    y = _requantized(_scaled(sums, x_scale * w_scale, bias), y_scale, y_zero)
    return y.moveaxis(1, -1) if channels_last else y

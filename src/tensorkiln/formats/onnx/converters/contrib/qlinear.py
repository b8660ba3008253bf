"""ONNX Runtime's other operators on bytes: each is a float operator between two conversions."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tensorkiln.errors import FormatError
from tensorkiln.formats.onnx.context import NodeContext
from tensorkiln.formats.onnx.converters.convolution import (
    WINDOW_ATTRIBUTES,
    WINDOW_SCHEMA,
    average_pool,
    global_pool,
    max_pool,
    pool_windows,
)
from tensorkiln.formats.onnx.converters.granularity import per_tensor
from tensorkiln.formats.onnx.converters.quantization import check_zero_point
from tensorkiln.formats.onnx.registry import MICROSOFT, converts
from tensorkiln.formats.onnx.schemas import Schema
from tensorkiln.operators import Term
from tensorkiln.operators.activations import LeakyRelu, Sigmoid, Softmax
from tensorkiln.operators.base import require_dtype
from tensorkiln.operators.quantization import Dequantize, Quantize
from tensorkiln.operators.terms import concatenate
from tensorkiln.operators.windows import SumPool
from tensorkiln.tensor.dtypes import DType

_UNARY = "X: T, X_scale: float, X_zero_point?: T, Y_scale: float, Y_zero_point?: T"
_BINARY = """A: T, A_scale: float, A_zero_point?: T, B: T, B_scale: float, B_zero_point?: T,
C_scale: float, C_zero_point?: T"""
_WHERE = """condition: bool, X: T, x_scale: float, x_zero_point: T, Y: T, y_scale: float,
y_zero_point: T, z_scale: float, z_zero_point: T"""
_POOL = f"{WINDOW_SCHEMA}, ceil_mode: int = 0"


def _schema(inputs: str, attributes: str = "") -> Schema:
    return Schema.parse(inputs, "Y", attributes, types="T: uint8 | int8")


def _parameters(like: Term, scale: Term, zero: Term | None = None) -> tuple[Term, Term]:
    return per_tensor(scale, "a scale"), per_tensor(zero or like.coerce(0), "a zero point")


def _numbers(codes: Term, *parameters: Term) -> Term:
    return Dequantize()(codes, *_parameters(codes, *parameters))


def _codes(y: Term, like: Term, *parameters: Term) -> Term:
    """Of the same type as the codes `like`."""
    return Quantize()(y, *_parameters(like, *parameters))


@converts("QLinearAdd", "QLinearMul", domain=MICROSOFT, schema=_schema(_BINARY))
def arithmetic(ctx: NodeContext, *inputs: Term) -> Term:
    a, b = _numbers(*inputs[:3]), _numbers(*inputs[3:6])
    return _codes(a + b if ctx.op_type == "QLinearAdd" else a * b, inputs[0], *inputs[6:])


@converts("QLinearWhere", domain=MICROSOFT, schema=_schema(_WHERE))
def where(ctx: NodeContext, condition: Term, *inputs: Term) -> Term:
    chosen = condition.where(_numbers(*inputs[:3]), _numbers(*inputs[3:6]))
    return _codes(chosen, inputs[0], *inputs[6:])


@converts(
    "QLinearConcat",
    domain=MICROSOFT,
    schema=_schema("Y_scale: float, Y_zero_point: T, inputs+", "axis: int"),
)
def concat(ctx: NodeContext, y_scale: Term, y_zero: Term, *inputs: Term, axis: int) -> Term:
    if len(inputs) % 3:
        raise FormatError("each of its tensors needs a scale and a zero point")
    parts = []
    for codes, scale, zero in zip(inputs[::3], inputs[1::3], inputs[2::3], strict=True):
        require_dtype(codes.type, frozenset({y_zero.dtype}), "an input")
        require_dtype(scale.type, frozenset({DType.float32}), "a scale")
        check_zero_point(ctx, zero, ctx.code_type(codes))
        parts.append(_numbers(codes, scale, zero))
    return _codes(concatenate(parts, axis), y_zero, y_scale, y_zero)


@converts("QLinearSigmoid", domain=MICROSOFT, schema=_schema(_UNARY))
def sigmoid(ctx: NodeContext, x: Term, *parameters: Term) -> Term:
    return _codes(Sigmoid()(_numbers(x, *parameters[:2])), x, *parameters[2:])


@converts("QLinearLeakyRelu", domain=MICROSOFT, schema=_schema(_UNARY, "alpha: float = 0.01"))
def leaky_relu(ctx: NodeContext, x: Term, *parameters: Term, alpha: float) -> Term:
    return _codes(LeakyRelu(alpha)(_numbers(x, *parameters[:2])), x, *parameters[2:])


@converts("QLinearSoftmax", domain=MICROSOFT, schema=_schema(_UNARY, "axis: int = -1, opset: int"))
def softmax(ctx: NodeContext, x: Term, *parameters: Term, axis: int, opset: int) -> Term:
    """`opset` is that of the Softmax which it replaced."""
    axis = x.type.axis(axis)
    rows = x.merge_axes(axis, x.rank) if opset < 13 else x
    y = Softmax(axis)(_numbers(rows, *parameters[:2]))
    return _codes(y, x, *parameters[2:]).reshape(x.shape)


@converts(
    "QLinearReduceMean", domain=MICROSOFT, schema=_schema(_UNARY, "axes: ints, keepdims: int")
)
def reduce_mean(
    ctx: NodeContext, x: Term, *parameters: Term, axes: Sequence[int], keepdims: int
) -> Term:
    y = _numbers(x, *parameters[:2]).mean(axes or range(x.rank), bool(keepdims))
    return _codes(y, x, *parameters[2:])


@converts(
    "QLinearGlobalAveragePool", domain=MICROSOFT, schema=_schema(_UNARY, "channels_last: int = 0")
)
@converts(
    "QLinearAveragePool",
    domain=MICROSOFT,
    schema=_schema(_UNARY, f"{_POOL}, count_include_pad: int = 0, channels_last: int = 0"),
    ignoring=WINDOW_ATTRIBUTES,
)
def average(
    ctx: NodeContext,
    x: Term,
    *parameters: Term,
    channels_last: int,
    count_include_pad: int = 0,
    ceil_mode: int = 0,
) -> Term:
    y = _numbers(x.moveaxis(-1, 1) if channels_last else x, *parameters[:2])
    if ctx.op_type == "QLinearGlobalAveragePool":
        y = global_pool(ctx, y)
    elif count_include_pad:  # unlike AveragePool, it also counts what overhangs the padding
        pool = SumPool(pool_windows(ctx, y, ceil_mode))
        y = pool(y) / math.prod(pool.taps)
    else:
        y = average_pool(ctx, y, count_include_pad=0, ceil_mode=ceil_mode)
    y = _codes(y, x, *parameters[2:])
    return y.moveaxis(1, -1) if channels_last else y


@converts(
    "NhwcMaxPool", domain=MICROSOFT, schema=_schema("x: T", _POOL), ignoring=WINDOW_ATTRIBUTES
)
def channels_last_max_pool(ctx: NodeContext, x: Term, *, ceil_mode: int) -> Term:
    (maxima,) = max_pool(ctx, x.moveaxis(-1, 1), ceil_mode=ceil_mode)
    return maxima.moveaxis(1, -1)

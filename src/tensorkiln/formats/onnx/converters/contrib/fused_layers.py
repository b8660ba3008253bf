"""Products and convolutions that ONNX Runtime's optimisers have merged with their neighbours.

Each is taken apart again, and the compiler's own fusion decides what shares a kernel.
"""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.errors import ShapeError
from tensorkiln.formats.onnx.context import NodeContext
from tensorkiln.formats.onnx.converters.activations import named_activation
from tensorkiln.formats.onnx.converters.arithmetic import gemm
from tensorkiln.formats.onnx.converters.convolution import WINDOW_ATTRIBUTES, WINDOW_SCHEMA, conv
from tensorkiln.formats.onnx.converters.granularity import biased
from tensorkiln.formats.onnx.converters.requirements import with_shape
from tensorkiln.formats.onnx.registry import MICROSOFT, converts
from tensorkiln.formats.onnx.schemas import float_schema
from tensorkiln.operators import Term
from tensorkiln.operators.activations import Gelu

_PRODUCT = "alpha: float = 1, transA: int = 0, transB: int = 0"
_FUSED_MATMUL = float_schema("A: T, B: T", f"{_PRODUCT}, transBatchA?: int, transBatchB?: int")
_FUSED_GEMM = float_schema(
    "A: T, B: T, C?: T",
    f"""{_PRODUCT}, beta: float = 1, activation: string,
    activation_alpha?: float, activation_beta?: float, activation_gamma?: float""",
)
_CONV = f"{WINDOW_SCHEMA}, group: int = 1"
_NHWC_CONV = float_schema("X: T, W: T, B?: T", _CONV)
FUSED_CONV = float_schema(
    "X: T, W: T, B?: T, Z?: T", f"{_CONV}, activation?: string, activation_params?: floats"
)


@converts("FusedMatMul", domain=MICROSOFT, schema=_FUSED_MATMUL)
@converts("TransposeMatMul", domain=MICROSOFT, schema=float_schema("A: T, B: T", _PRODUCT))
def fused_matmul(
    ctx: NodeContext,
    a: Term,
    b: Term,
    *,
    alpha: float,
    transA: int,
    transB: int,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Term:
    """With `transBatch`, an operand's batch axes lie between its rows and its columns."""
    if (transBatchA or transBatchB) and not a.rank == b.rank > 2:
        raise ShapeError(f"transBatch needs equal ranks of 3 or more, not {a.rank} and {b.rank}")

    def matrices(x: Term, has_rows_first: int, is_transposed: int) -> Term:
        x = x.moveaxis(0, -2) if has_rows_first else x
        return x.transposed() if is_transposed and x.rank > 1 else x

    product = matrices(a, transBatchA, transA) @ matrices(b, transBatchB, transB)
    return product if alpha == 1 else (product.widened() * alpha).astype(a.dtype)


@converts("FusedGemm", domain=MICROSOFT, schema=_FUSED_GEMM)
def fused_gemm(
    ctx: NodeContext,
    *inputs: Term,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
    activation: str,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Term:
    """As in ONNX Runtime, the activation ignores the parameters that it does not have."""
    y = gemm(ctx, *inputs, alpha=alpha, beta=beta, transA=transA, transB=transB)
    activate = named_activation(activation)
    second = activation_gamma if activation.lower() == "selu" else activation_beta
    parameters = (activation_alpha, second)[: len(activate.defaults)]
    return activate(y, *(it for it in parameters if it is not None))


@converts("GemmFastGelu", domain=MICROSOFT, schema=float_schema("X: T, W: T, bias?: T"))
def gemm_fast_gelu(ctx: NodeContext, x: Term, w: Term, bias: Term | None = None) -> Term:
    return Gelu(approximate=True)(biased(x @ w, bias))


@converts(
    "FusedConv", "NhwcFusedConv", domain=MICROSOFT, schema=FUSED_CONV, ignoring=WINDOW_ATTRIBUTES
)
def fused_conv(
    ctx: NodeContext,
    x: Term,
    w: Term,
    bias: Term | None = None,
    residual: Term | None = None,
    *,
    group: int,
    activation: str = "",
    activation_params: Sequence[float] = (),
) -> Term:
    """The residual is added before the activation."""
    channels = -1 if ctx.op_type.startswith("Nhwc") else 1
    y = conv(ctx, x.moveaxis(channels, 1), w, bias, group=group).moveaxis(1, channels)
    y = y + with_shape(residual, y.shape, "the residual") if residual else y
    return named_activation(activation)(y, *activation_params) if activation else y


@converts("NhwcConv", domain=MICROSOFT, schema=_NHWC_CONV, ignoring=WINDOW_ATTRIBUTES)
def nhwc_conv(ctx: NodeContext, x: Term, w: Term, bias: Term | None = None, *, group: int) -> Term:
    """Here the weights have their channels last too."""
    return fused_conv(ctx, x, w.moveaxis(-1, 1), bias, group=group)

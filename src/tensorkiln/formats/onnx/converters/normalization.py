"""Normalisation layers."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.errors import ShapeError, UnsupportedError
from tensorkiln.formats.onnx.context import NodeContext, choice
from tensorkiln.formats.onnx.converters.activations import named_activation
from tensorkiln.formats.onnx.converters.granularity import biased
from tensorkiln.formats.onnx.converters.requirements import with_shape
from tensorkiln.formats.onnx.registry import MICROSOFT, converts
from tensorkiln.formats.onnx.schemas import float_schema
from tensorkiln.formats.onnx.tensors import element_type
from tensorkiln.graph import sizes
from tensorkiln.operators import Term
from tensorkiln.operators.elementwise import Pow, Sqrt
from tensorkiln.operators.normalization import BatchNorm, Normalize, moments
from tensorkiln.operators.windows import SumPool, Window
from tensorkiln.tensor.dtypes import DType

_LAYER = "axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1"
_LAYER_NORM = float_schema("X: T, Scale: V, B?: V", _LAYER, "Y, Mean?, InvStdDev?")
_SIMPLIFIED = float_schema("X: T, scale: V", _LAYER, "Y, inv_std_var?")
_SKIP = "epsilon: float = 1e-12", "output, mean?, inv_std_var?, input_skip_bias_sum?"
_SKIP_LAYER_NORM = float_schema("input: T, skip: T, gamma: T, beta?: T, bias?: T", *_SKIP)
_SKIP_SIMPLIFIED = float_schema("input: T, skip: T, gamma: T, bias?: T", *_SKIP)
_GROUPS = "groups: int, activation: int, channels_last: int = 1, epsilon: float = 1e-5"
_SKIP_GROUP_NORM = float_schema("X: T, gamma: V, beta: V, skip: T, bias?: T", _GROUPS, "Y, S?")
_GATED_RMS_NORM = float_schema(
    "X: T, scale: T, gate: T", "activation: string = 'silu', epsilon: float = 1e-5"
)
_OLD_MEAN_VARIANCE = float_schema("input: T", "across_channels?: int, normalize_variance?: int")


def _normalized(norm: Normalize, x: Term, scale: Term, bias: Term | None = None) -> Term:
    """The result has the scale's type, which need not be the input's."""
    wide = x.widened()
    parameters = (it.astype(wide.dtype) for it in (scale, bias) if it)
    return norm(wide, *parameters).astype(scale.dtype)


def _statistics(norm: Normalize, x: Term, dtype: DType) -> tuple[Term, Term]:
    """The mean that a norm subtracts, and the factor that it then applies."""
    wide = x.widened()
    if norm.center:
        mean, variance = moments(wide, norm.axes)
    else:
        variance = (wide * wide).mean(norm.axes, keepdims=True)
        mean = variance.zeros()
    return mean.astype(dtype), (1 / Sqrt()(variance + norm.epsilon)).astype(dtype)


@converts("LayerNormalization", schema=_LAYER_NORM)
@converts("SimplifiedLayerNormalization", schema=_SIMPLIFIED)
@converts("RMSNormalization")
def layer_norm(
    ctx: NodeContext, x: Term, *parameters: Term, axis: int, epsilon: float, stash_type: int
) -> tuple[Term, ...]:
    axes = tuple(range(x.type.axis(axis), x.rank))
    norm = Normalize(axes, epsilon, center=ctx.op_type == "LayerNormalization")
    y = _normalized(norm, x, *parameters)
    if not any(ctx.node.output[1:]):
        return (y,)
    mean, factor = _statistics(norm, x, element_type(stash_type))
    return (y, mean, factor) if norm.center else (y, factor)


@converts("SkipLayerNormalization", domain=MICROSOFT, schema=_SKIP_LAYER_NORM)
def skip_layer_norm(
    ctx: NodeContext,
    x: Term,
    skip: Term,
    scale: Term,
    shift: Term | None = None,
    bias: Term | None = None,
    *,
    epsilon: float,
    center: bool = True,
) -> tuple[Term, ...]:
    """The norm of `x + bias + skip`. That sum is an output too, for the next layer's skip."""
    total = biased(x, bias) + skip.expand(x.shape)
    norm = Normalize((x.type.axis(-1),), epsilon, center)
    parameters = (with_shape(it, x.shape[-1:], "gamma and beta") for it in (scale, shift) if it)
    y = _normalized(norm, total, *parameters)
    return y, *_statistics(norm, total, DType.float32), total


@converts("SkipSimplifiedLayerNormalization", domain=MICROSOFT, schema=_SKIP_SIMPLIFIED)
def skip_rms_norm(
    ctx: NodeContext, x: Term, skip: Term, scale: Term, bias: Term | None = None, *, epsilon: float
) -> tuple[Term, ...]:
    return skip_layer_norm(ctx, x, skip, scale, None, bias, epsilon=epsilon, center=False)


@converts("InstanceNormalization")
def instance_norm(ctx: NodeContext, x: Term, scale: Term, bias: Term, *, epsilon: float) -> Term:
    normalize = Normalize(tuple(range(2, x.rank)), epsilon)
    return normalize(x, scale.along(1, x.rank), bias.along(1, x.rank))


def _grouped_norm(x: Term, scale: Term, bias: Term, groups: int, epsilon: float) -> Term:
    """The parameters are per channel."""
    x.type.require_rank(2, or_more=True)
    if groups < 1:
        raise ShapeError(f"there cannot be {groups} groups")
    grouped = x.split_axis(1, (groups, x.shape[1] // groups))
    shape = (*grouped.shape[1:3], *[1] * (x.rank - 2))
    normalize = Normalize(tuple(range(2, grouped.rank)), epsilon)
    return normalize(grouped, scale.reshape(shape), bias.reshape(shape)).reshape(x.shape)


@converts("GroupNormalization", ignoring=["stash_type"])
def group_norm(
    ctx: NodeContext, x: Term, scale: Term, bias: Term, *, num_groups: int, epsilon: float
) -> Term:
    """Parameters are per group before opset 21, and per channel since."""
    if ctx.opset < 21:
        width = x.shape[1] // num_groups
        scale, bias = (it.repeated(0, width, whole=False) for it in (scale, bias))
    return _grouped_norm(x, scale, bias, num_groups, epsilon)


@converts("GroupNorm", domain=MICROSOFT, schema=float_schema("X: T, gamma: V, beta: V", _GROUPS))
@converts("SkipGroupNorm", domain=MICROSOFT, schema=_SKIP_GROUP_NORM)
def fused_group_norm(
    ctx: NodeContext,
    x: Term,
    scale: Term,
    shift: Term,
    skip: Term | None = None,
    bias: Term | None = None,
    *,
    groups: int,
    activation: int,
    channels_last: int,
    epsilon: float,
) -> tuple[Term, Term]:
    """The norm of `x + bias + skip`, with SiLU if `activation` is 1, and that sum."""
    if activation not in (0, 1):
        raise UnsupportedError(f"the activation must be 0 or 1, not {activation}")
    x.type.require_rank(3, or_more=True)
    channels = x.rank - 1 if channels_last else 1
    total = biased(x.moveaxis(channels, -1), bias).moveaxis(-1, channels) if bias else x
    if skip is not None:
        if skip.rank == 2:  # [batch, channels]
            skip = skip.unsqueeze(*range(2, x.rank)).moveaxis(1, channels)
        total = total + skip.expand(x.shape)
    wide = total.widened().moveaxis(channels, 1)
    y = _grouped_norm(wide, scale.astype(wide.dtype), shift.astype(wide.dtype), groups, epsilon)
    y = named_activation("silu")(y) if activation else y
    return y.moveaxis(1, channels).astype(x.dtype), total


@converts("GatedRMSNorm", domain=MICROSOFT, schema=_GATED_RMS_NORM)
def gated_rms_norm(
    ctx: NodeContext, x: Term, scale: Term, gate: Term, *, activation: str, epsilon: float
) -> Term:
    """The last axis may hold several heads, each as long as the scale."""
    names = {"silu": "silu", "swish": "silu", "sigmoid": "sigmoid"}
    activate = named_activation(choice(names, activation, "the activation"))
    scale = scale.reshape([size := scale.type.size])
    heads = x.split_axis(-1, (x.shape[-1] // size, size))
    normalized = Normalize((x.rank,), epsilon, center=False)(heads, scale).reshape(x.shape)
    return normalized * activate(with_shape(gate, x.shape, "the gate"))


@converts("BatchNormalization")
def batch_norm(
    ctx: NodeContext,
    x: Term,
    *parameters: Term,
    epsilon: float,
    momentum: float,
    training_mode: int = 0,
    spatial: int = 1,
) -> tuple[Term, ...]:
    if any(ctx.node.output[1:]) and not training_mode:
        raise UnsupportedError("outputs for training need the attribute training_mode, of opset 14")
    wide = x.widened() if spatial and x.rank > 1 else x.widened().merge_axes(1, x.rank)
    scale, bias, *stored = (it.astype(wide.dtype).reshape([it.type.size]) for it in parameters)
    used, updated = stored, []
    if training_mode:
        used = [it.reshape(scale.shape) for it in moments(wide, (0, *range(2, wide.rank)))]
        for old, new in zip(stored, used, strict=True):
            updated.append((old * momentum + new * (1 - momentum)).astype(parameters[2].dtype))
    return BatchNorm(epsilon)(wide, scale, bias, *used).astype(x.dtype).reshape(x.shape), *updated


@converts("MeanVarianceNormalization", schema=_OLD_MEAN_VARIANCE)
def mean_variance_norm(
    ctx: NodeContext,
    x: Term,
    *,
    axes: Sequence[int] = (),
    epsilon: float = 1e-9,
    across_channels: int = 0,
    normalize_variance: int = 1,
) -> Term:
    if ctx.opset < 9:
        axes, epsilon = [it for it in range(min(x.rank, 4)) if across_channels or it != 1], 0
    mean, variance = moments(x.widened(), x.type.axes(axes or range(x.rank)))
    centred = x.widened() - mean
    y = centred / (Sqrt()(variance) + epsilon) if normalize_variance else centred
    return y.astype(x.dtype)


@converts("LpNormalization")
def lp_norm(ctx: NodeContext, x: Term, *, axis: int, p: int) -> Term:
    if p not in (1, 2):
        raise UnsupportedError(f"p must be 1 or 2, not {p}")
    wide = x.widened()
    norm = abs(wide).sum([axis], True) if p == 1 else Sqrt()((wide * wide).sum([axis], True))
    return norm.equals(0).where(0, wide / norm).astype(x.dtype)


@converts("LRN")
def local_response_norm(
    ctx: NodeContext, x: Term, *, size: int, alpha: float, beta: float, bias: float
) -> Term:
    wide = x.widened()
    x.type.require_rank(2, or_more=True)
    after = size // 2 + sizes.is_zero(x.shape[1])  # a window must fit, even with no channels
    pool = SumPool((Window(size, before=(size - 1) // 2, after=after),))
    squares = (wide * wide).merge_axes(2, x.rank).transposed()
    energy = pool(squares).slice(2, 0, x.shape[1]).transposed().reshape(x.shape)
    return (wide / Pow()(energy * (alpha / size) + bias, beta)).astype(x.dtype)

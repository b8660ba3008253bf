"""ONNX Runtime's NCHWc operators, which it writes into a model that it saves fully optimised.

A *blocked* tensor claims the shape `[N, C, H, W]`, but its elements lie in *tiles*, in the order
`[N, C / block, H, W, block]`. Each converter runs the ordinary operator on *plain* tensors, and
blocks its result. The next one finds the plain tensor behind that, so no reordering is left to run.
"""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.errors import ShapeError
from tensorkiln.formats.onnx.context import NodeContext, choice
from tensorkiln.formats.onnx.converters import convolution
from tensorkiln.formats.onnx.converters.contrib.fused_layers import FUSED_CONV, fused_conv
from tensorkiln.formats.onnx.converters.convolution import WINDOW_ATTRIBUTES, WINDOW_SCHEMA
from tensorkiln.formats.onnx.converters.resampling import resize
from tensorkiln.formats.onnx.registry import NCHWC, converts
from tensorkiln.formats.onnx.schemas import float_schema
from tensorkiln.graph import Shape, Value, guards, sizes
from tensorkiln.operators import Term, Writer, op_of
from tensorkiln.operators.activations import Activation
from tensorkiln.operators.elementwise import Elementwise
from tensorkiln.operators.movement import Concat, Reshape
from tensorkiln.tensor.dtypes import DType

_POOL = f"{WINDOW_SCHEMA}, ceil_mode: int = 0"
_MAX_POOL = float_schema("X: T", f"{_POOL}, storage_order?: int")
_AVERAGE_POOL = float_schema("X: T", f"{_POOL}, count_include_pad: int = 0")
_REORDER_OUTPUT = float_schema("X: T", "channels: int, channels_last: int = 0")
_UPSAMPLE = float_schema(
    "X: T",
    "scales: ints, mode: string = 'nearest', coordinate_transformation_mode: string = 'asymmetric'",
)


def _tiles(shape: Shape, block: int) -> Shape:
    return shape if len(shape) != 4 else (shape[0], shape[1] // block, *shape[2:], block)


def _blocked(ctx: NodeContext, x: Term) -> Term:
    model = ctx.scope.model
    tiles = x.split_axis(1, (x.shape[1] // model.channel_block, model.channel_block))
    blocked = tiles.moveaxis(2, -1).reshape(x.shape)
    model.unblocked[blocked.value] = x.value
    return blocked


def _plain(ctx: NodeContext, x: Term) -> Term:
    """`x` as NCHW. Nodes that work in either layout are repeated on plain tensors."""
    x.type.require_rank(4)
    block, known = ctx.scope.model.channel_block, ctx.scope.model.unblocked
    message = f"blocks of {block} channels leave {{}} over"
    ctx.writer.require(guards.equal(x.shape[1] % block, 0, message))
    pending = [x.value]
    while pending:
        value = pending.pop()
        if value in known:
            continue
        node, sources = value.producer, _blocked_sources(value, block)
        if missing := [source for source in sources if source not in known]:
            pending += [value, *missing]
        elif node is None or not sources:
            tiles = ctx.writer.term(value).reshape(_tiles(value.shape, block))
            known[value] = tiles.moveaxis(-1, 2).merge_axes(1, 3).value
        elif isinstance(node.op, Reshape):
            known[value] = known[node.inputs[0]]
        else:
            writer = Writer(ctx.scope.graph, origin=node.origin)
            operands = (known[it] if it in sources else it for it in node.inputs)
            known[value] = op_of(node)(*map(writer.term, operands)).value
    return ctx.writer.term(known[x.value])


def _blocked_sources(value: Value, block: int) -> list[Value]:
    """The producer's inputs other than scalars, if it does the same on plain tensors. Else none."""
    if (node := value.producer) is None:
        return []
    tiles, sources = _tiles(value.shape, block), [x for x in node.inputs if x.shape]
    if isinstance(node.op, Reshape):
        commutes = _tiles(node.inputs[0].shape, block) == tiles
    elif node.op == Concat(1):
        commutes = len(value.shape) == 4 and all(x.shape[1] % block == 0 for x in sources)
    elif not isinstance(node.op, Activation | Elementwise):
        commutes = False
    elif len(value.shape) == 4:
        commutes = all(x.shape == value.shape for x in sources)
    else:  # tiles may broadcast over the batch and the image
        commutes = all(len(x.shape) == 5 and x.shape[1::3] == tiles[1::3] for x in sources)
    return sources if commutes else []


@converts("ReorderInput", domain=NCHWC, schema=float_schema("X: T", "channels_last: int = 0"))
def reorder_input(ctx: NodeContext, x: Term, *, channels_last: int) -> Term:
    x.type.require_rank(4)
    x, block = x.moveaxis(-1, 1) if channels_last else x, ctx.scope.model.channel_block
    padding = sizes.ceildiv(x.shape[1], block) * block - x.shape[1]
    return _blocked(ctx, x if padding == 0 else x.pad_axis(1, 0, padding))


@converts("ReorderOutput", domain=NCHWC, schema=_REORDER_OUTPUT)
def reorder_output(ctx: NodeContext, x: Term, *, channels: int, channels_last: int) -> Term:
    y = _plain(ctx, x).slice(1, 0, channels)
    return y.moveaxis(1, -1) if channels_last else y


@converts("Conv", domain=NCHWC, schema=FUSED_CONV, ignoring=WINDOW_ATTRIBUTES)
def conv(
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
    """Filters are in blocks. So are their channels, unless they are less than one block."""
    w.type.require_rank(4, "the weights")
    block, (filters, depth, *taps) = ctx.scope.model.channel_block, map(ctx.fixed, w.shape)
    inner = block if depth >= block else 1
    tiles = w.reshape((filters // block, depth // inner, *taps, inner, block))
    y = fused_conv(
        ctx,
        x if group == 1 and depth < block else _plain(ctx, x),
        tiles.transpose(0, 5, 1, 4, 2, 3).reshape(w.shape),
        bias,
        residual and _plain(ctx, residual),
        group=group,
        activation=activation,
        activation_params=activation_params,
    )
    return _blocked(ctx, y)


@converts("MaxPool", domain=NCHWC, schema=_MAX_POOL, ignoring=[*WINDOW_ATTRIBUTES, "storage_order"])
def max_pool(ctx: NodeContext, x: Term, *, ceil_mode: int) -> Term:
    return _blocked(ctx, *convolution.max_pool(ctx, _plain(ctx, x), ceil_mode=ceil_mode))


@converts("AveragePool", domain=NCHWC, schema=_AVERAGE_POOL, ignoring=WINDOW_ATTRIBUTES)
def average_pool(ctx: NodeContext, x: Term, *, count_include_pad: int, ceil_mode: int) -> Term:
    y = convolution.average_pool(
        ctx, _plain(ctx, x), count_include_pad=count_include_pad, ceil_mode=ceil_mode
    )
    return _blocked(ctx, y)


@converts("GlobalAveragePool", "GlobalMaxPool", domain=NCHWC, schema=float_schema("X: T"))
def global_pool(ctx: NodeContext, x: Term) -> Term:
    return _blocked(ctx, convolution.global_pool(ctx, _plain(ctx, x)))


@converts("Upsample", domain=NCHWC, schema=_UPSAMPLE)
def upsample(
    ctx: NodeContext, x: Term, *, scales: list[int], mode: str, coordinate_transformation_mode: str
) -> Term:
    if scales[:2] != [1, 1]:
        raise ShapeError(f"it scales only the height and the width, not by {scales}")
    is_linear = choice({"nearest": False, "linear": True}, mode, "the mode")
    mapping = coordinate_transformation_mode if is_linear else "asymmetric"
    x, factors = _plain(ctx, x), ctx.writer.constant(scales, DType.float32)
    y = resize(ctx, x, scales=factors, mode=mode, coordinate_transformation_mode=mapping)
    return _blocked(ctx, y)

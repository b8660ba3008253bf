"""Mixtures of experts: a router sends each token to a few of many two-layer networks.

A loop runs over the experts that got any token, and each multiplies only its own tokens. Every
expert's product is a branch of a `Switch`, so that its weights are constants, which get packed.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from tensorkiln.errors import ShapeError, UnsupportedError
from tensorkiln.formats.onnx.context import NodeContext, choice
from tensorkiln.formats.onnx.converters.contrib.block_weights import at_accuracy, check_blocks
from tensorkiln.formats.onnx.converters.loops import Capture, emit_counted_loop
from tensorkiln.formats.onnx.converters.requirements import refuse_gpu_options, with_shape
from tensorkiln.formats.onnx.limits import check_length
from tensorkiln.formats.onnx.registry import MICROSOFT, converts
from tensorkiln.formats.onnx.schemas import FLOAT_TYPES, Schema
from tensorkiln.formats.onnx.scopes import Scope
from tensorkiln.graph import Graph, Size, sizes
from tensorkiln.operators import Term, Writer
from tensorkiln.operators.activations import Gelu, Relu, Sigmoid, Softmax
from tensorkiln.operators.control import Switch
from tensorkiln.operators.elementwise import Min
from tensorkiln.operators.indexing import Put
from tensorkiln.operators.packed_codes import Unpack
from tensorkiln.operators.quantization import Dequantize, RepeatBlocks
from tensorkiln.operators.size_ops import NonZero
from tensorkiln.tensor.dtypes import Array, DType

_ATTRIBUTES = """k: int = 1, normalize_routing_weights: int = 0, use_sparse_mixer: int = 0,
    activation_type: string = 'relu', activation_alpha: float = 1, activation_beta: float = 0,
    swiglu_fusion: int = 0, swiglu_limit?: float, swiglu_limit_after_activation: int = 0"""


class _Activation(NamedTuple):
    function: Callable[[Term], Term]
    inputs: int = 1  # features that it reads for each one that it gives


def _activation(
    name: str, alpha: float, beta: float, fusion: int, limit: float, limits_after: int
) -> _Activation:
    def swiglu(x: Term) -> Term:
        refuse_gpu_options(swiglu_fusion=fusion != 1, swiglu_limit_after_activation=limits_after)
        gate, linear = (x.slice(1, first, x.shape[1] // 2, 2) for first in (0, 1))
        gate = Min()(gate, limit)
        return gate * Sigmoid()(gate * alpha) * (linear.clip(-limit, limit) + beta)

    options = {
        "relu": _Activation(Relu()),
        "gelu": _Activation(Gelu(approximate=True)),
        "silu": _Activation(lambda x: x * Sigmoid()(x)),
        "identity": _Activation(lambda x: x),
        "swiglu": _Activation(swiglu, 2),
    }
    return choice(options, name, "the activation")


class _Layer(NamedTuple):
    """One layer of all the experts, who make up the first axis of each tensor."""

    stored: tuple[Term, ...]
    product: Callable[..., Term]  # of some rows, and one expert's part of each stored tensor
    bias: Term | None

    def apply(self, capture: Capture, expert: Term, rows: Term) -> Term:
        arrays = [it.value.array for it in self.stored if it.value.array is not None]
        if len(arrays) < len(self.stored):
            y = self.product(rows, *(capture(it).gather(expert) for it in self.stored))
        else:
            branches = tuple(self._branch(rows, *parts) for parts in zip(*arrays, strict=True))
            (y,) = rows.writer.apply(Switch(branches, (branches[0].outputs[0].type,)), expert, rows)
        return y + capture(self.bias).gather(expert).widened() if self.bias else y

    def _branch(self, rows: Term, *parts: Array) -> Graph:
        writer = Writer(Graph("expert"), origin=rows.writer.origin)
        x = writer.input("", rows.dtype, rows.shape)
        return writer.finish([self.product(x, *map(writer.constant, parts))])


def _chosen(ctx: NodeContext, scores: Term, count: int, sparse_mixer: int) -> Term:
    """Flags for the `count` best experts of each token. Of two equal ones, the later wins."""
    refuse_gpu_options(use_sparse_mixer=sparse_mixer)
    experts = ctx.fixed(scores.shape[1])
    check_length(experts)
    if not 1 <= count <= experts:
        raise ShapeError(f"cannot choose {count} of {experts} experts")
    own, others = scores.unsqueeze(2), scores.unsqueeze(1)
    is_ahead = (others > own) | (others.equals(own) & (others.positions(2) > own.positions(1)))
    return is_ahead.astype(DType.int32).sum([2]) < count


def _normalised(weights: Term, chosen: Term) -> Term:
    total = chosen.where(weights, 0).sum([1], keepdims=True)
    return total.equals(0).where(0, weights / total)


def _tokens(ctx: NodeContext, x: Term, router: Term) -> tuple[Term, Term]:
    """A row for each token, of its features and of its scores."""
    if x.rank not in (2, 3):
        raise ShapeError(f"the input must have 2 or 3 axes, not {x.rank}")
    router.type.require_rank(2, "the router's scores")
    rows = x.merge_axes(0, x.rank - 1).widened()
    shape = (rows.shape[0], ctx.fixed(router.shape[1]))
    return rows, with_shape(router, shape, "the router's scores").widened()


def _mixture(
    ctx: NodeContext,
    rows: Term,
    chosen: Term,
    weights: Term,
    layers: tuple[_Layer, _Layer],
    activation: _Activation,
) -> Term:
    def step(scope: Scope, capture: Capture, counter: Term, state: list[Term]) -> list[Term]:
        expert = capture(busy).gather(counter)
        tokens = _true_positions(capture(chosen).gather(expert, 1))
        hidden = layers[0].apply(capture, expert, capture(rows).gather(tokens))
        y = layers[1].apply(capture, expert, activation.function(hidden))
        shares = capture(weights).gather(expert, 1).gather(tokens)
        return [Put("add", distinct=True)(state[0], y * shares.unsqueeze(1), tokens)]

    busy = _true_positions(chosen.astype(DType.int32).sum([0]))
    return emit_counted_loop(ctx, busy.shape[0], [rows.zeros()], step)[0]


def _true_positions(flags: Term) -> Term:
    return NonZero(sizes.fresh_symbol("found"))(flags).squeeze(0)


def _layer_shapes(
    ctx: NodeContext, rows: Term, second: Term, per_element: int, activation: _Activation
) -> list[tuple[int, int]]:
    """The outputs and inputs of each layer. The second's weights give the inner size."""
    second.type.require_rank(3, "the second weights")
    width = ctx.fixed(rows.shape[1])
    inner = ctx.fixed(second.shape[1] * second.shape[2]) * per_element // max(width, 1)
    if not width or not inner:
        raise ShapeError("an expert's weights cannot be empty")
    return [(inner * activation.inputs, width), (width, inner)]


def _matrices(weights: Term, experts: Size, outputs: int, inputs: int, per_element: int) -> Term:
    """Older files declare the inputs first, though their elements are in the same order."""
    shape = (experts, outputs, inputs // per_element)
    older = (experts, inputs, outputs // per_element)
    declared = older if weights.shape == older else shape
    return with_shape(weights, declared, "the experts' weights").reshape(shape)


def _biases(bias: Term | None, experts: Size, outputs: int) -> Term | None:
    return bias and with_shape(bias, (experts, outputs), "the experts' biases")


@converts(
    "MoE",
    domain=MICROSOFT,
    schema=Schema.parse(
        inputs="""input: T, router_probs: T, fc1_experts_weights: T, fc1_experts_bias?: T,
            fc2_experts_weights: T, fc2_experts_bias?: T, fc3_experts_weights?: T,
            fc3_experts_bias?: T""",
        outputs="output",
        attributes=_ATTRIBUTES,
        types=FLOAT_TYPES,
    ),
)
def mixture_of_experts(
    ctx: NodeContext,
    x: Term,
    router: Term,
    w1: Term,
    b1: Term | None,
    w2: Term,
    b2: Term | None = None,
    *third_layer: Term | None,
    k: int,
    normalize_routing_weights: int,
    use_sparse_mixer: int,
    activation_type: str,
    activation_alpha: float,
    activation_beta: float,
    swiglu_fusion: int,
    swiglu_limit_after_activation: int,
    swiglu_limit: float = math.inf,
) -> Term:
    refuse_gpu_options(fc3_experts_weights=any(third_layer))
    swiglu = (swiglu_fusion, swiglu_limit, swiglu_limit_after_activation)
    activation = _activation(activation_type, activation_alpha, activation_beta, *swiglu)
    rows, logits = _tokens(ctx, x, router)
    chosen, weights = _chosen(ctx, logits, k, use_sparse_mixer), Softmax(1)(logits)
    weights = _normalised(weights, chosen) if normalize_routing_weights else weights

    def layer(matrices: Term, bias: Term | None, shape: tuple[int, int]) -> _Layer:
        matrices = _matrices(matrices, logits.shape[1], *shape, 1)
        bias = _biases(bias, logits.shape[1], shape[0])
        return _Layer((matrices,), lambda x, w: x @ w.widened().transposed(), bias)

    first, second = _layer_shapes(ctx, rows, w2, 1, activation)
    layers = layer(w1, b1, first), layer(w2, b2, second)
    return _mixture(ctx, rows, chosen, weights, layers, activation).reshape(x.shape).astype(x.dtype)


@converts(
    "QMoE",
    domain=MICROSOFT,
    schema=Schema.parse(
        inputs="""input: T, router_probs: T, fc1_experts_weights: uint8, fc1_scales: S,
            fc1_experts_bias?: T, fc2_experts_weights: uint8, fc2_scales: S, fc2_experts_bias?: T,
            fc3_experts_weights?, fc3_scales?, fc3_experts_bias?, fc1_zero_points?: uint8,
            fc2_zero_points?: uint8, fc3_zero_points?, router_weights?: T, fc1_global_scale?,
            fc2_global_scale?, fc1_act_scale?, fc2_act_scale?, fc1_act_block_scale?,
            fc2_act_block_scale?""",
        outputs="output",
        attributes=f"""{_ATTRIBUTES}, expert_weight_bits: int = 4, block_size: int = 0,
            quant_type: string = 'int', weights_prepacked: int = -1, accuracy_level: int = 0,
            fc1_expert_weight_bits?: int, fc2_expert_weight_bits?: int,
            fc3_expert_weight_bits?: int""",
        types=f"{FLOAT_TYPES}, S: float | float16 | bfloat16",
    ),
    ignoring=["fc3_expert_weight_bits"],
)
def quantized_mixture_of_experts(
    ctx: NodeContext,
    x: Term,
    router: Term,
    w1: Term,
    scales1: Term,
    b1: Term | None,
    w2: Term,
    scales2: Term,
    b2: Term | None = None,
    w3: Term | None = None,
    scales3: Term | None = None,
    b3: Term | None = None,
    zeros1: Term | None = None,
    zeros2: Term | None = None,
    zeros3: Term | None = None,
    weights: Term | None = None,
    *float_scales: Term | None,
    k: int,
    normalize_routing_weights: int,
    use_sparse_mixer: int,
    activation_type: str,
    activation_alpha: float,
    activation_beta: float,
    swiglu_fusion: int,
    swiglu_limit_after_activation: int,
    expert_weight_bits: int,
    block_size: int,
    quant_type: str,
    weights_prepacked: int,
    accuracy_level: int,
    swiglu_limit: float = math.inf,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
) -> Term:
    """Without `weights`, the softmax is over the chosen experts alone."""
    has_third_layer = any((w3, scales3, b3, zeros3))
    refuse_gpu_options(
        fc3_experts_weights=has_third_layer, weights_prepacked=weights_prepacked == 1
    )
    if quant_type != "int" or any(float_scales):
        raise UnsupportedError("the experts' weights must be integers, with no global scales")
    swiglu = (swiglu_fusion, swiglu_limit, swiglu_limit_after_activation)
    activation = _activation(activation_type, activation_alpha, activation_beta, *swiglu)
    rows, logits = _tokens(ctx, x, router)
    chosen = _chosen(ctx, logits, k, use_sparse_mixer)
    if weights:
        weights = with_shape(weights, logits.shape, "router_weights").widened()
        weights = _normalised(weights, chosen) if normalize_routing_weights else weights
    else:
        weights = _normalised(Softmax(1)(logits), chosen)

    codes1 = _Codes.parse(fc1_expert_weight_bits or expert_weight_bits, block_size, accuracy_level)
    codes2 = _Codes.parse(fc2_expert_weight_bits or expert_weight_bits, block_size, accuracy_level)
    first, second = _layer_shapes(ctx, rows, w2, 8 // codes2.bits, activation)
    layers = (
        codes1.layer(w1, scales1, zeros1, b1, (logits.shape[1], *first)),
        codes2.layer(w2, scales2, zeros2, b2, (logits.shape[1], *second)),
    )
    return _mixture(ctx, rows, chosen, weights, layers, activation).reshape(x.shape).astype(x.dtype)


class _Codes(NamedTuple):
    """How a layer is quantised. With a `block` of 0, each output has one scale."""

    bits: int
    block: int
    accuracy_level: int

    @staticmethod
    def parse(bits: int, block: int, accuracy_level: int) -> _Codes:
        check_blocks(bits, block if block > 0 else 16)
        return _Codes(bits, max(block, 0), accuracy_level if block > 0 else 0)

    def layer(
        self,
        codes: Term,
        scales: Term,
        zeros: Term | None,
        bias: Term | None,
        shape: tuple[Size, int, int],
    ) -> _Layer:
        experts, outputs, inputs = shape
        if inputs % (self.block or 8 // self.bits):
            raise ShapeError(f"an expert's {inputs} inputs do not fill whole blocks and bytes")
        table = (outputs, inputs // self.block) if scales.rank == 3 and self.block else (outputs,)
        stored = [
            _matrices(codes, experts, outputs, inputs, 8 // self.bits),
            with_shape(scales, (experts, *table), "the experts' scales"),
        ]
        if zeros:
            packed = (experts, *table[:-1], sizes.ceildiv(table[-1] * self.bits, 8))
            stored.append(with_shape(zeros, packed, "the experts' zero points"))
        return _Layer(tuple(stored), self._product, _biases(bias, experts, outputs))

    def _product(self, x: Term, codes: Term, scales: Term, zeros: Term | None = None) -> Term:
        inputs = x.shape[1]
        spread = RepeatBlocks(1, self.block, inputs) if scales.rank == 2 else _as_column
        if zeros:
            zero = spread(Unpack(self.bits, scales.shape[-1])(zeros))
        else:
            zero = codes.coerce(2 ** (self.bits - 1))
        weights = Dequantize()(Unpack(self.bits, inputs)(codes), spread(scales.widened()), zero)
        return at_accuracy(x, self.accuracy_level, self.block) @ weights.transposed()


def _as_column(x: Term) -> Term:
    return x.unsqueeze(1)

"""ONNX Runtime's linear attention: a recurrence whose state is a matrix for each head."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.errors import ShapeError
from tensorkiln.formats.onnx.context import NodeContext, choice
from tensorkiln.formats.onnx.converters.attention import head_size
from tensorkiln.formats.onnx.converters.contrib.delta_rule import Tokens, delta_rule
from tensorkiln.formats.onnx.converters.contrib.fused_attention import split_features
from tensorkiln.formats.onnx.converters.contrib.packed_sequences import (
    PackedSequences,
    first_tokens,
)
from tensorkiln.formats.onnx.converters.requirements import (
    refuse_gpu_options,
    require_together,
    with_shape,
    with_size,
)
from tensorkiln.formats.onnx.registry import MICROSOFT, converts
from tensorkiln.formats.onnx.schemas import FLOAT_TYPES, Schema
from tensorkiln.graph import Size, sizes
from tensorkiln.operators import Term
from tensorkiln.operators.activations import Sigmoid, Softplus
from tensorkiln.operators.elementwise import Exp, Sqrt
from tensorkiln.operators.terms import concatenate

_RECURRENCE = "update_rule: string = 'gated_delta', scale: float = 0, chunk_size: int = 64"
_RULES = {  # whether each takes a decay, and a rate
    "linear": (False, False),
    "gated": (True, False),
    "delta": (False, True),
    "gated_delta": (True, True),
}


def _no_decay(value: Term) -> Term:
    return value.coerce(0).expand(value.type.with_size(-1, 1).shape)


def _gates_of(rule: str, decay: Term | None, rate: Term | None) -> tuple[Term | None, Term | None]:
    """Those that the rule takes."""
    decays, corrects = choice(_RULES, rule, "the update rule")
    if (decays and not decay) or (corrects and not rate):
        raise ShapeError(
            f"the update rule {rule!r} needs {'decay' if decays and not decay else 'beta'}"
        )
    return decay if decays else None, rate if corrects else None


@converts(
    "LinearAttention",
    domain=MICROSOFT,
    schema=Schema.parse(
        inputs="query: T, key: T, value: T, past_state?: S, decay?: T, beta?: T",
        outputs="output, present_state",
        attributes=f"{_RECURRENCE}, q_num_heads: int, kv_num_heads: int, state_window: int = 0",
        types=f"{FLOAT_TYPES}, S: float | float16 | bfloat16",
    ),
    ignoring=["chunk_size"],
)
def linear_attention(
    ctx: NodeContext,
    q: Term,
    k: Term,
    v: Term,
    past: Term | None = None,
    decay: Term | None = None,
    rate: Term | None = None,
    *,
    update_rule: str,
    scale: float,
    q_num_heads: int,
    kv_num_heads: int,
    state_window: int,
) -> tuple[Term, Term]:
    """The state has `kv_num_heads` heads. Queries may have more or fewer, and keys fewer."""
    refuse_gpu_options(state_window=state_window)
    decay, rate = _gates_of(update_rule, decay, rate)
    q.type.require_rank(3, "the query")

    def split(x: Term, heads: Size, role: str) -> Term:
        x = with_shape(x, (*q.shape[:2], *x.shape[-1:]), role).widened()
        return x.split_axis(2, (heads, head_size(x, heads)))

    query, value = split(q, q_num_heads, "the query"), split(v, kv_num_heads, "the values")
    k.type.require_rank(3, "the keys")
    depth = query.shape[3]
    key = split(k, sizes.floordiv(k.shape[2], depth), "the keys")
    key = with_shape(key, (*key.shape[:3], depth), "the keys")
    decay = split(decay, kv_num_heads, "the decay") if decay else _no_decay(value)
    if decay.shape[3] != 1:
        decay = decay.expand((*value.shape[:3], depth))
    rate = rate and split(rate, 1, "beta").transposed().expand((*value.shape[:3], 1))
    shape = (q.shape[0], kv_num_heads, depth, value.shape[3])
    state = with_shape(past, shape, "the past state") if past else q.coerce(0).expand(shape)
    tokens = Tokens(query, key, value, decay, rate)
    y, last, _ = delta_rule(ctx, tokens, state.widened(), scale, is_transposed=False)
    return y.merge_axes(2, 4).astype(q.dtype), last.astype(state.dtype)


@converts(
    "LinearAttentionGate",
    domain=MICROSOFT,
    schema=Schema.parse(
        "a: T, dt_bias: float, decay_scale: float, b?: T", "decay, beta?", types=FLOAT_TYPES
    ),
)
def linear_attention_gate(
    ctx: NodeContext, a: Term, bias: Term, scale: Term, b: Term | None = None
) -> tuple[Term, ...]:
    a.type.require_rank(1, or_more=True)
    bias, scale = (with_size(it, a.shape[-1], "a parameter for each head") for it in (bias, scale))
    decay = (scale * Softplus()(a.widened() + bias)).astype(a.dtype)
    return (decay, Sigmoid()(with_shape(b, a.shape, "b"))) if b else (decay,)


@converts(
    "GatedDeltaNet",
    domain=MICROSOFT,
    schema=Schema.parse(
        inputs="""query: T, key?: T, value?: T, cu_seqlens?: int32, decay?: G, beta?: G,
            initial_state?: float, a_log?: float, dt_bias?: float, capture_count?: int32,
            state_update_active?: int32""",
        outputs="output, final_state?, state_update?",
        attributes=f"""{_RECURRENCE}, gate_activation: string = 'none',
            gate_lower_bound: float = -5, beta_activation: string = 'none', qk_l2_norm: int = 0,
            state_update_capacity: int = 0""",
        types=f"{FLOAT_TYPES}, G: float | float16 | bfloat16",
    ),
    ignoring=["chunk_size"],
)
def gated_delta_net(
    ctx: NodeContext,
    q: Term,
    k: Term | None = None,
    v: Term | None = None,
    offsets: Term | None = None,
    decay: Term | None = None,
    rate: Term | None = None,
    state: Term | None = None,
    a_log: Term | None = None,
    dt_bias: Term | None = None,
    counts: Term | None = None,
    is_capturing: Term | None = None,
    *,
    update_rule: str,
    scale: float,
    gate_activation: str,
    gate_lower_bound: float,
    beta_activation: str,
    qk_l2_norm: int,
    state_update_capacity: int,
) -> tuple[Term, ...]:
    """Tokens have one axis, or one for the batch and one for time."""
    query, key, value = (it.widened() for it in _delta_heads(q, k, v, state))
    decay, rate = _gates_of(update_rule, decay, rate)
    gates = {"none": "none", "softplus": "softplus", "qwen": "softplus"}
    gate = choice(gates | {"sigmoid": "sigmoid", "kda": "sigmoid"}, gate_activation, "the gate")
    if qk_l2_norm:
        epsilon = 1e-6 if gate == "sigmoid" else 1e-12
        query, key = (it / Sqrt()((it * it).sum([-1], True) + epsilon) for it in (query, key))
    *leading, heads, width = value.shape
    if decay:
        has_features = decay.rank == value.rank
        shape = (*leading, heads, *key.shape[-1:] * has_features)
        decay = with_shape(decay, shape, "the decay").widened()
        decay = decay if has_features else decay.unsqueeze(-1)
        decay = _log_decay(decay, gate, gate_lower_bound, a_log, dt_bias)
    else:
        decay = _no_decay(value)
    if rate:
        rate = with_shape(rate, (*leading, heads), "beta").widened().unsqueeze(-1)
        is_squashed = choice({"none": False, "sigmoid": True}, beta_activation, "beta_activation")
        rate = Sigmoid()(rate) if is_squashed else rate

    sequences = _packing(ctx, leading, offsets, state)
    if sequences:
        query, key, value, decay = map(sequences.padded, (query, key, value, decay))
        rate = rate and sequences.padded(rate)
    shape = (value.shape[0], heads, width, key.shape[3])
    state = with_shape(state, shape, "the state") if state else value.coerce(0).expand(shape)
    tokens = Tokens(query, key, value, decay, rate)
    y, state, written = delta_rule(ctx, tokens, state, scale, is_transposed=True)
    y = (sequences.packed(y) if sequences else y).reshape((*leading, heads, width))

    if counts and is_capturing:
        counts = with_shape(is_capturing, (1,), "state_update_active").equals(0).where(0, counts)
    lengths = sequences.lengths if sequences else ctx.writer.sizes(value.shape[1:2])
    factors = [
        first_tokens(it, counts, lengths, state_update_capacity).merge_axes(1, it.rank)
        for it in (Exp()(decay), key, written)
    ]
    return y.astype(q.dtype), state, concatenate(factors, 1)


def _delta_heads(q: Term, k: Term | None, v: Term | None, state: Term | None) -> Sequence[Term]:
    """Queries, keys and values that end in `[heads, size]`. The state tells how to unpack them."""
    require_together(k, v, "keys and values")
    if q.rank - bool(k) not in (2, 3):
        raise ShapeError(f"the query cannot have {q.rank} axes")
    if k and v:
        v = with_shape(v, (*q.shape[:-2], *v.shape[-2:]), "the values")
        return q, with_shape(k, q.shape, "the keys"), v
    if not state:
        raise ShapeError("packed queries, keys and values need an initial state")
    state.type.require_rank(4, "the state")
    _, heads, width, depth = state.shape
    key_heads = sizes.floordiv(q.shape[-1] - heads * width, 2 * depth)
    shapes = [(key_heads, depth), (key_heads, depth), (heads, width)]
    parts = split_features(q, list(map(sizes.product, shapes)), "the packed input")
    return [part.split_axis(-1, shape) for part, shape in zip(parts, shapes, strict=True)]


def _log_decay(
    x: Term, gate: str, lower_bound: float, a_log: Term | None, bias: Term | None
) -> Term:
    """From a projection that ends in `[heads, size]`."""
    if gate == "none":
        return x
    if not a_log or not bias:
        raise ShapeError(f"the gate {gate!r} needs a_log and dt_bias")
    heads, size = x.shape[-2:]
    speed = Exp()(with_shape(a_log, (heads,), "a_log")).unsqueeze(1)
    x += bias.reshape((heads, sizes.floordiv(bias.type.size, heads))).expand((heads, size))
    return -speed * Softplus()(x) if gate == "softplus" else Sigmoid()(speed * x) * lower_bound


def _packing(
    ctx: NodeContext, leading: Sequence[Size], offsets: Term | None, state: Term | None
) -> PackedSequences | None:
    """None for tokens that have a batch axis. Without offsets, all sequences are equally long."""
    if len(leading) == 2:
        if offsets:
            raise ShapeError("with cu_seqlens, the tokens must have only one axis")
        return None
    if not offsets:
        if not state:
            raise ShapeError("without cu_seqlens, the number of sequences needs an initial state")
        state.type.require_rank(4, "the state")
        batch = state.shape[0]
        offsets = ctx.writer.iota(batch + 1) * sizes.floordiv(leading[0], sizes.maximum(batch, 1))
    return PackedSequences.of(ctx, offsets, leading[0])

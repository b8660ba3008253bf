"""ONNX Runtime's causal convolutions, which carry their last inputs from call to call."""

from __future__ import annotations

from tensorkiln.formats.onnx.context import NodeContext
from tensorkiln.formats.onnx.converters.contrib.packed_sequences import (
    PackedSequences,
    first_tokens,
)
from tensorkiln.formats.onnx.converters.convolution import causal_conv
from tensorkiln.formats.onnx.converters.requirements import refuse_gpu_options
from tensorkiln.formats.onnx.registry import MICROSOFT, converts
from tensorkiln.formats.onnx.schemas import FLOAT_TYPES, Schema
from tensorkiln.operators import Term
from tensorkiln.operators.indexing import Take
from tensorkiln.operators.terms import concatenate


@converts(
    "CausalConvWithState",
    domain=MICROSOFT,
    schema=Schema.parse(
        inputs="input: T, weight: T, bias?: T, past_state?: T",
        outputs="output, present_state",
        attributes="""activation: string = 'none', dilation: int = 1, ndim: int = 1,
            channels_last: int = 0, state_window: int = 0, state_update_capacity: int = 0,
            state_channels_last: int = -1, state_length: int = 0, input_channel_offset: int = 0,
            input_channels: int = 0""",
        types=FLOAT_TYPES,
    ),
)
def causal_conv_in_either_layout(
    ctx: NodeContext,
    x: Term,
    w: Term,
    bias: Term | None = None,
    past: Term | None = None,
    *,
    activation: str,
    dilation: int,
    ndim: int,
    channels_last: int,
    state_window: int,
    state_update_capacity: int,
    state_channels_last: int,
    state_length: int,
    input_channel_offset: int,
    input_channels: int,
) -> tuple[Term, ...]:
    """With `channels_last`, the channels may have several axes."""
    refuse_gpu_options(
        ndim=ndim != 1,
        state_window=state_window,
        state_update_capacity=state_update_capacity,
        state_channels_last=state_channels_last not in (-1, channels_last),
        state_length=state_length,
        input_channel_offset=input_channel_offset,
        input_channels=input_channels,
    )
    if not channels_last:
        return causal_conv(ctx, x, w, bias, past, activation=activation, dilation=dilation)
    x.type.require_rank(3, "the input", or_more=True)
    rows = x.merge_axes(2, x.rank).transposed()
    past = past and past.merge_axes(2, past.rank).transposed()
    results = causal_conv(ctx, rows, w, bias, past, activation=activation, dilation=dilation)
    return tuple(it.transposed().split_axis(2, x.shape[2:]) for it in results)


@converts(
    "VarlenCausalConvWithState",
    domain=MICROSOFT,
    schema=Schema.parse(
        inputs="""input: T, weight: T, cumulative_sequence_length: int32, bias?: T,
            initial_state: T, capture_count?: int32, kernel_delta?: T, previous_mask?: T""",
        outputs="output, final_state, state_update?",
        attributes="""activation: string = 'none', dilation: int = 1,
            state_update_capacity: int = 0, delta_offset?: int, group_size?: int""",
        types=FLOAT_TYPES,
    ),
    ignoring=["delta_offset", "group_size"],
)
def packed_causal_conv(
    ctx: NodeContext,
    x: Term,
    w: Term,
    offsets: Term,
    bias: Term | None,
    past: Term,
    counts: Term | None = None,
    *dynamic_taps: Term | None,
    activation: str,
    dilation: int,
    state_update_capacity: int,
) -> tuple[Term, ...]:
    refuse_gpu_options(kernel_delta=any(dynamic_taps))
    x.type.require_rank(2, "the input")
    sequences = PackedSequences.of(ctx, offsets, x.shape[0])
    batch = sequences.padded(x)
    rows = batch.transposed()
    y, latest = causal_conv(ctx, rows, w, bias, past, activation=activation, dilation=dilation)
    history = concatenate([past.ensure_shape(latest.shape), rows], 2)
    times = latest.positions(2) + sequences.lengths.along(0, 3)
    state = Take()(history, latest.positions(0), latest.positions(1), times)
    captured = first_tokens(batch, counts, sequences.lengths, state_update_capacity)
    return sequences.packed(y.transposed()), state, captured

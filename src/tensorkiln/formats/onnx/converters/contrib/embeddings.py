"""BERT's input layer as ONNX Runtime fuses it: three embeddings, summed and normalised."""

from __future__ import annotations

from tensorkiln.errors import ShapeError
from tensorkiln.formats.onnx.context import NodeContext
from tensorkiln.formats.onnx.converters.granularity import per_tensor
from tensorkiln.formats.onnx.converters.requirements import (
    require_together,
    require_within,
    with_shape,
)
from tensorkiln.formats.onnx.registry import MICROSOFT, converts
from tensorkiln.formats.onnx.schemas import Schema
from tensorkiln.graph import guards
from tensorkiln.operators import Term
from tensorkiln.operators.normalization import Normalize
from tensorkiln.operators.quantization import Dequantize
from tensorkiln.tensor.dtypes import DType

_INPUTS = """input_ids: int32, segment_ids?: int32, word_embedding: T, position_embedding: T,
    segment_embedding?: T, gamma: T, beta: T, mask?: int32"""


@converts(
    "EmbedLayerNormalization",
    domain=MICROSOFT,
    schema=Schema.parse(
        inputs=f"{_INPUTS}, position_ids?: int32",
        outputs="output, mask_index?, embedding_sum?",
        attributes="epsilon: float = 1e-12, mask_index_type?: int",
        types="T: float | float16",
    ),
    ignoring=["mask_index_type"],
)
def embed_layer_norm(
    ctx: NodeContext,
    ids: Term,
    segment_ids: Term | None,
    words: Term,
    positions: Term,
    segments: Term | None,
    scale: Term,
    bias: Term,
    mask: Term | None = None,
    position_ids: Term | None = None,
    *,
    epsilon: float,
) -> tuple[Term, Term, Term]:
    """The second result counts the ones in each row of the mask, and is 0 without a mask."""
    require_together(segment_ids, segments, "segment ids and their embedding")
    ids.type.require_rank(2, "the ids")
    words.type.require_rank(2, "the word embedding")
    (batch, length), width = ids.shape, words.shape[1]

    def table(embedding: Term, role: str) -> Term:
        return with_shape(embedding, (*embedding.shape[:1], width), f"the {role} embedding")

    def rows(embedding: Term, indices: Term, role: str) -> Term:
        require_within(ctx, indices, f"a {role} id")
        return table(embedding, role).gather(indices).widened()

    total = rows(words, ids, "word")
    if position_ids:
        position_ids = with_shape(position_ids, (*position_ids.shape[:1], length), "position_ids")
        total += rows(positions, position_ids.expand(ids.shape), "position")
    else:
        positions = table(positions, "position")
        message = "there are {} tokens, but embeddings for only {} positions"
        ctx.writer.require(guards.at_most(length, positions.shape[0], message))
        total += positions.slice(0, 0, length).widened()
    if segment_ids and segments:
        total += rows(segments, with_shape(segment_ids, ids.shape, "segment_ids"), "segment")
    scale, bias = with_shape(scale, (width,), "gamma"), with_shape(bias, (width,), "beta")
    y = Normalize((2,), epsilon)(total, scale.widened(), bias.widened())
    if mask:
        counts = with_shape(mask, ids.shape, "the mask").equals(1).astype(DType.int32).sum([1])
    else:
        counts = ids.coerce(0).expand([batch])
    return y.astype(words.dtype), counts, total.astype(words.dtype)


@converts(
    "QEmbedLayerNormalization",
    domain=MICROSOFT,
    schema=Schema.parse(
        inputs=f"""{_INPUTS}, word_embedding_scale: float, position_embedding_scale: float,
            segment_embedding_scale?: float, gamma_scale: float, beta_scale: float,
            word_embedding_zero_point: T, position_embedding_zero_point: T,
            segment_embedding_zero_point?: T, gamma_zero_point: T, beta_zero_point: T""",
        outputs="layernorm_out, mask_index_out",
        attributes="epsilon: float = 1e-12",
        types="T: int8 | uint8",
    ),
)
def quantized_embed_layer_norm(
    ctx: NodeContext, ids: Term, segment_ids: Term | None, *inputs: Term, epsilon: float
) -> tuple[Term, ...]:
    """Five tensors of codes come before the mask, and their scales and zero points after it."""
    mask = inputs[5]
    words, positions, segments, scale, bias = (
        codes and _dequantized(codes, *parameters)
        for codes, *parameters in zip(inputs[:5], inputs[6:11], inputs[11:], strict=True)
    )
    return embed_layer_norm(
        ctx, ids, segment_ids, words, positions, segments, scale, bias, mask, epsilon=epsilon
    )


def _dequantized(codes: Term, scale: Term | None, zero: Term | None) -> Term:
    if not scale or not zero:
        raise ShapeError("the segment embedding needs a scale and a zero point")
    return Dequantize()(codes, per_tensor(scale, "a scale"), per_tensor(zero, "a zero point"))

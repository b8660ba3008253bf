"""Random operators. A node's `seed` fixes its stream, and each run continues that stream."""

from __future__ import annotations

import zlib
from collections.abc import Sequence

from tensorkiln.formats.onnx.context import NodeContext
from tensorkiln.formats.onnx.registry import converts
from tensorkiln.formats.onnx.tensors import element_type
from tensorkiln.graph import Size
from tensorkiln.operators import Term
from tensorkiln.operators.activations import Softmax
from tensorkiln.operators.elementwise import Min
from tensorkiln.operators.random_numbers import Random
from tensorkiln.operators.reductions import CumSum
from tensorkiln.operators.selection import SearchSorted
from tensorkiln.tensor.dtypes import DType


def _draw(
    ctx: NodeContext, shape: Sequence[Size], dtype: DType, seed: float | None, normal: bool = False
) -> Term:
    stream = " ".join([*ctx.scope.path, ctx.place])  # the same in every variant
    number = None if seed is None else zlib.crc32(repr(float(seed)).encode())
    working = DType.float64 if dtype is DType.float64 else DType.float32
    return ctx.writer.apply(Random(tuple(shape), stream, normal, number, working))[0]


@converts("RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike")
def random(
    ctx: NodeContext,
    like: Term | None = None,
    *,
    shape: Sequence[int] = (),
    dtype: int | None = None,
    seed: float | None = None,
    low: float = 0.0,
    high: float = 1.0,
    mean: float = 0.0,
    scale: float = 1.0,
) -> Term:
    """A node has `low` and `high`, or `mean` and `scale`. The other pair's defaults are neutral."""
    made = like.dtype if like and not dtype else element_type(dtype or 0)
    drawn = _draw(ctx, like.shape if like else shape, made, seed, "Normal" in ctx.op_type)
    return (drawn * (scale * (high - low)) + (mean + low)).astype(made)


@converts("Bernoulli")
def bernoulli(
    ctx: NodeContext, p: Term, *, dtype: int | None = None, seed: float | None = None
) -> Term:
    hits = _draw(ctx, p.shape, p.dtype, seed) < p.widened()
    return hits.astype(element_type(dtype) if dtype else p.dtype)


@converts("Multinomial")
def multinomial(
    ctx: NodeContext, logits: Term, *, dtype: int, sample_size: int, seed: float | None = None
) -> Term:
    logits.type.require_rank(2)
    edges = CumSum(1)(Softmax(1)(logits.astype(DType.float64)))
    drawn = _draw(ctx, (logits.shape[0], sample_size), DType.float64, seed)
    return Min()(SearchSorted()(edges, drawn), logits.shape[1] - 1).astype(element_type(dtype))


@converts("Dropout")
def dropout(
    ctx: NodeContext,
    x: Term,
    ratio: Term | float | None = None,
    training: Term | None = None,
    *,
    seed: int | None = None,
) -> tuple[Term, Term]:
    mask_type = DType.bool if ctx.opset >= 10 else x.dtype
    if training is None or not ctx.integer(training):
        return x, ctx.scalar(1, mask_type).expand(x.shape)
    wide = x.widened()
    dropped = wide.coerce(0.5 if ratio is None else ratio).astype(wide.dtype)
    kept = _draw(ctx, x.shape, x.dtype, seed) >= dropped
    return (wide * kept.astype(wide.dtype) / (1 - dropped)).astype(x.dtype), kept

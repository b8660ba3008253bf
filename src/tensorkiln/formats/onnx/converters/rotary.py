"""Rotary position embeddings, which turn pairs of a head's features by angles from a table."""

from __future__ import annotations

from typing import NamedTuple

from tensorkiln.errors import ShapeError, UnsupportedError
from tensorkiln.formats.onnx.context import NodeContext
from tensorkiln.formats.onnx.converters.attention import join_heads, split_heads
from tensorkiln.formats.onnx.converters.requirements import require_within, with_shape
from tensorkiln.formats.onnx.registry import MICROSOFT, converts
from tensorkiln.formats.onnx.schemas import FLOAT_TYPES, Schema
from tensorkiln.graph import Size, guards, sizes
from tensorkiln.operators import Term
from tensorkiln.operators.indexing import Take
from tensorkiln.operators.terms import concatenate, stack

_INPUTS = "input: T, position_ids: int64, cos_cache: T, sin_cache: T"
_ATTRIBUTES = """interleaved: int = 0, num_heads: int = 0, rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0, scale: float = 1"""


class Rotation(NamedTuple):
    """Cosines and sines, `[batch, length, pairs]`. A pair is adjacent if `interleaved`."""

    cos: Term
    sin: Term
    interleaved: bool

    @staticmethod
    def at(positions: Term, cosines: Term, sines: Term, interleaved: int) -> Rotation:
        cos, sin = (it.gather(positions) for it in _tables(cosines, sines))
        return Rotation(cos, sin, bool(interleaved))

    def __call__(self, heads: Term) -> Term:
        """Features beyond the pairs stay as they are."""
        half, size = self.cos.shape[2], heads.shape[3]
        heads.writer.require(guards.at_most(2 * half, size, "cannot rotate {} of {} features"))
        cos, sin = self.cos.unsqueeze(1), self.sin.unsqueeze(1)
        if self.interleaved:
            real, imaginary = heads.slice(3, 0, half, 2), heads.slice(3, 1, half, 2)
        else:
            real, imaginary = heads.slice(3, 0, half), heads.slice(3, half, half)
        pair = [cos * real - sin * imaginary, sin * real + cos * imaginary]
        rotated = stack(pair, 4).merge_axes(3, 5) if self.interleaved else concatenate(pair, 3)
        rest = heads.slice(3, 2 * half, size - 2 * half)
        return concatenate([rotated, rest], 3).ensure_shape(heads.shape)


def _tables(cosines: Term, sines: Term) -> tuple[Term, Term]:
    cosines.type.require_rank(2, "the table of cosines")
    return cosines, with_shape(sines, cosines.shape, "the table of sines")


def _pairs(heads: Term, rotated_features: int) -> Size:
    if rotated_features < 0:
        raise ShapeError(f"cannot rotate {rotated_features} features")
    width = rotated_features or heads.shape[3]
    heads.writer.require(guards.equal(width, width // 2 * 2, "{} elements do not make pairs"))
    return width // 2


def _rotated(x: Term, heads: Term, rotation: Rotation, pairs: Size) -> Term:
    cos, sin = (it.slice(2, 0, pairs) for it in (rotation.cos, rotation.sin))
    return join_heads(Rotation(cos, sin, rotation.interleaved)(heads), x.rank).ensure_shape(x.shape)


@converts("RotaryEmbedding")
def rotary_embedding(
    ctx: NodeContext,
    x: Term,
    cosines: Term,
    sines: Term,
    positions: Term | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Term:
    heads = split_heads(x, num_heads)
    cos, sin = (it.gather(positions) if positions else it for it in (cosines, sines))
    rotation = Rotation(cos, sin, bool(interleaved))
    return _rotated(x, heads, rotation, _pairs(heads, rotary_embedding_dim))


@converts(
    "RotaryEmbedding",
    domain=MICROSOFT,
    schema=Schema.parse(_INPUTS, "output", _ATTRIBUTES, FLOAT_TYPES),
    ignoring=["is_packed_batching", "scale"],  # neither has an effect in ONNX Runtime
)
def rotary_embedding_by_table(
    ctx: NodeContext,
    x: Term,
    positions: Term,
    cosines: Term,
    sines: Term,
    *,
    interleaved: int,
    num_heads: int,
    rotary_embedding_dim: int,
) -> Term:
    """A single position is that of the first token. The table gives a missing head size."""
    cosines, sines = _tables(cosines, sines)
    if x.rank == 3 and not num_heads and not rotary_embedding_dim:
        heads = split_heads(x, sizes.floordiv(x.shape[2], 2 * cosines.shape[1]))
    else:
        heads = split_heads(x, num_heads)
    batch, _, length, _ = heads.shape
    require_within(ctx, positions, "a position")
    if positions.rank < 2:
        first = with_shape(positions, (1,) * positions.rank, "the first position")
        positions = (first + ctx.writer.iota(length)).unsqueeze(0)
    else:
        positions = with_shape(positions, (batch, length), "the positions")
    rotation = Rotation.at(positions, cosines, sines, interleaved)
    return _rotated(x, heads, rotation, _pairs(heads, rotary_embedding_dim))


@converts(
    "MRotaryEmbedding",
    domain=MICROSOFT,
    schema=Schema.parse(
        _INPUTS, "output", f"{_ATTRIBUTES}, mrope_section: ints, mrope_layout: int = 0", FLOAT_TYPES
    ),
    ignoring=["is_packed_batching"],
)
def multimodal_rotary_embedding(
    ctx: NodeContext,
    x: Term,
    positions: Term,
    cosines: Term,
    sines: Term,
    *,
    interleaved: int,
    num_heads: int,
    rotary_embedding_dim: int,
    scale: float,
    mrope_section: list[int],
    mrope_layout: int,
) -> Term:
    """A token has a position in time, height and width, and each pair turns by one of them."""
    heads, tables = split_heads(x, num_heads), _tables(cosines, sines)
    pairs = _pairs(heads, rotary_embedding_dim)
    if len(mrope_section) != 3 or min(mrope_section) < 0:
        raise ShapeError(f"mrope_section must be three counts, not {mrope_section}")
    count = sum(mrope_section)
    ctx.writer.require(guards.equal(count, pairs, "the sections have {} pairs, but a head has {}"))
    positions = with_shape(positions, (3, heads.shape[0], heads.shape[2]), "the positions")
    require_within(ctx, positions, "a position")
    streams = _stream_of_each_pair(ctx.writer.iota(count), mrope_section, mrope_layout)
    rows = positions.moveaxis(0, 2).gather(streams, 2)
    cos, sin = (Take()(it, rows, rows.positions(2)) * scale for it in tables)
    return _rotated(x, heads, Rotation(cos, sin, bool(interleaved)), count)


def _stream_of_each_pair(pairs: Term, sections: list[int], layout: int) -> Term:
    """In layout 0 the sections follow each other. In 1 they take turns, and time fills the rest."""
    time, height, _ = sections
    if layout == 0:
        return (pairs >= time).astype(pairs.dtype) + (pairs >= time + height).astype(pairs.dtype)
    if layout != 1:
        raise UnsupportedError(f"mrope_layout cannot be {layout}; it may be 0 or 1")
    return (pairs / 3 < pairs.writer.sizes(sections).gather(pairs % 3)).where(pairs % 3, 0)

"""Sequences and optional values. A short sequence whose length is known costs nothing in a run."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from tensorkiln.errors import GraphError, ShapeError, UnsupportedError
from tensorkiln.formats.onnx import ragged
from tensorkiln.formats.onnx.context import NodeContext
from tensorkiln.formats.onnx.converters.branches import convert_body
from tensorkiln.formats.onnx.converters.loops import MAX_UNROLLED, Capture, emit_structured_loop
from tensorkiln.formats.onnx.converters.shapes import concat, split_into
from tensorkiln.formats.onnx.graphs import unroller
from tensorkiln.formats.onnx.limits import MAX_LIST_LENGTH, check_length
from tensorkiln.formats.onnx.protos import GraphProto, NodeProto
from tensorkiln.formats.onnx.ragged import MixedItems, TermSequence, as_ragged
from tensorkiln.formats.onnx.registry import converts
from tensorkiln.formats.onnx.scopes import Scope
from tensorkiln.formats.onnx.values import Argument, Map, Ragged, mapped
from tensorkiln.graph import Size, guards, sizes
from tensorkiln.graph.guards import Guard
from tensorkiln.operators import Term
from tensorkiln.operators.elementwise import Min
from tensorkiln.operators.terms import stack
from tensorkiln.tensor.dtypes import DType


def _length(items: TermSequence) -> Size:
    if isinstance(items, Map):
        raise UnsupportedError("a sequence of maps can only be an output")
    return len(items) if isinstance(items, list) else items.length


def _index(ctx: NodeContext, items: TermSequence, position: Term | int, inserts: bool) -> Size:
    """Counted from the front. In a list whose items differ in rank, it is a number."""
    index, length = ctx.size(position), _length(items)
    if isinstance(items, list) and len({item.rank for item in items}) > 1:
        index = ctx.integer(position)
    margin = sizes.minimum(index + length, length - 1 + inserts - index)
    message = "position {} is out of range for a sequence of {}"
    ctx.writer.require(Guard(margin, message, (index, length)))
    return ctx.dimension(index + sizes.is_negative(index) * length)


@converts("SequenceEmpty", "SequenceConstruct", ignoring=["dtype"])
def construct(ctx: NodeContext, *items: Term) -> list[Term]:
    return list(items)


@converts("SequenceAt")
def item_at(ctx: NodeContext, items: TermSequence, position: Term) -> Term:
    index = _index(ctx, items, position, inserts=False)
    if isinstance(items, list) and isinstance(index, int):
        return items[index]
    if isinstance(items, list) and len({item.type for item in items}) == 1:
        return stack(items, 0).at(0, index)
    return ragged.item_at(ctx, as_ragged(ctx.writer, items), index)


@converts("SequenceInsert")
def insert(
    ctx: NodeContext, items: TermSequence, item: Term, position: Term | None = None
) -> TermSequence:
    if isinstance(items, Ragged) and len(items.shape) != item.rank:  # only a list can mix ranks
        check_length(length := ctx.fixed(items.length))
        items = [ragged.item_at(ctx, items, number) for number in range(length)]
    index = _length(items) if position is None else _index(ctx, items, position, inserts=True)
    if isinstance(items, list) and isinstance(index, int):
        return [*items[:index], item, *items[index:]]
    type = ragged.item_type(items, [item])
    return ragged.inserted(ctx, as_ragged(ctx.writer, items, type), item, index)


@converts("SequenceErase")
def erase(ctx: NodeContext, items: TermSequence, position: Term | None = None) -> TermSequence:
    index = _index(ctx, items, position or -1, inserts=False)
    if isinstance(items, list) and isinstance(index, int):
        return items[:index] + items[index + 1 :]
    return ragged.erased(as_ragged(ctx.writer, items), index)


@converts("SequenceLength")
def length_of(ctx: NodeContext, items: TermSequence) -> Term:
    return ctx.writer.sizes([_length(items)], ())


@converts("ConcatFromSequence")
def concat_from_sequence(
    ctx: NodeContext, items: TermSequence, *, axis: int, new_axis: int
) -> Term:
    if _length(items) == 0:
        raise ShapeError("there is nothing to concatenate")
    if isinstance(items, Ragged):
        return ragged.joined(ctx, items, axis, bool(new_axis))
    return stack(items, axis) if new_axis else concat(ctx, *items, axis=axis)


@converts("SplitToSequence")
def split_to_sequence(
    ctx: NodeContext, x: Term, split: Term | None = None, *, axis: int, keepdims: int
) -> TermSequence:
    """PyTorch's `unbind` relies on ONNX Runtime, which heeds `keepdims` for a `split` of 1 too."""
    axis = x.type.axis(axis)
    if split is not None and split.rank:
        return _split_by_lengths(ctx, x, split, axis)
    size, step = x.shape[axis], ctx.size(split or 1)
    ctx.writer.require(guards.at_most(1, step, "it cannot split into parts of {1}"))
    keeps_axis = keepdims or not ctx.guess(sizes.is_zero(step - 1), (1, 0))
    step = step if keeps_axis else 1
    if isinstance(size, int) and isinstance(step, int) and size <= step * MAX_UNROLLED:
        parts = [x.slice(axis, start, min(step, size - start)) for start in range(0, size, step)]
        return parts if keeps_axis else [part.squeeze(axis) for part in parts]
    if step == 1:
        slices = x.moveaxis(axis, 0)
        return ragged.unstacked(slices.unsqueeze(axis + 1) if keeps_axis else slices)
    count = ctx.dimension(sizes.ceildiv(size, sizes.maximum(step, 1)))
    return ragged.split(x, Min()(ctx.writer.iota(count) * -step + size, step), axis)


def _split_by_lengths(ctx: NodeContext, x: Term, lengths: Term, axis: int) -> TermSequence:
    lengths.type.require_rank(1, "the lengths")
    if isinstance(count := lengths.shape[0], int) and count <= MAX_LIST_LENGTH:
        return split_into(ctx, x, axis, ctx.lengths(lengths))
    lengths = lengths.astype(DType.int64)
    clipped = lengths.clip(0, x.shape[axis])  # so that their sum cannot wrap
    total = ctx.size(clipped.equals(lengths).where(lengths, x.shape[axis] + 1).sum([0]))
    message = "its lengths must not be negative, and must add up to {1}"
    ctx.writer.require(guards.equal(total, x.shape[axis], message))
    return ragged.split(x, clipped, axis)


@converts("SequenceMap")
def sequence_map(
    ctx: NodeContext, items: TermSequence, *others: Term | TermSequence, body: GraphProto
) -> tuple[Argument, ...]:
    """The standard's function is not used, since it would hide outer values from the body."""
    arguments, length = [items, *others], _length(items)
    for other in (it for it in others if not isinstance(it, Term)):
        ctx.writer.require(guards.equal(length, _length(other), "lengths {} and {} differ"))
    lists = [it for it in arguments if isinstance(it, list)]
    if not lists or len(lists[0]) > MAX_UNROLLED:
        with suppress(*[MixedItems] if lists else []):
            return _mapped_in_a_loop(ctx, arguments, length, body)
    results: list[list[Term]] = [[] for _ in body.output]
    inline_iteration = unroller(ctx, body, len(lists[0]))
    for number in range(len(lists[0])):
        row = _items_at(ctx, arguments, ctx.scalar(number, DType.int64))
        made = map(ctx.to_terms, inline_iteration([x.value for x in row]))
        for sequence, result in zip(results, made, strict=True):
            sequence.append(_tensor(result))
    return tuple(results)


def _mapped_in_a_loop(
    ctx: NodeContext, arguments: list[Term | TermSequence], length: Size, body: GraphProto
) -> tuple[Argument, ...]:
    packed = [it if isinstance(it, Term) else as_ragged(ctx.writer, it) for it in arguments]

    def step(
        scope: Scope, capture: Capture, counter: Term, state: list[TermSequence]
    ) -> list[Argument]:
        inner = NodeContext(scope, NodeProto(), ctx.origin)
        row = _items_at(inner, [mapped(capture, it) for it in packed], counter)
        made = map(inner.to_terms, convert_body(scope, body, [x.value for x in row]))
        grown = [insert(inner, it, _tensor(x)) for it, x in zip(state, made, strict=True)]
        return [counter + 1 < length, *grown]

    has_items = ctx.writer.sizes([length], ()) > 0
    return tuple(emit_structured_loop(ctx, has_items, [[] for _ in body.output], step))


def _items_at(ctx: NodeContext, arguments: Sequence[Any], position: Term) -> list[Term]:
    return [it if isinstance(it, Term) else item_at(ctx, it, position) for it in arguments]


def _tensor(result: Argument) -> Term:
    if not isinstance(result, Term):
        raise GraphError("its body must give tensors")
    return result


@converts("Optional", ignoring=["type"])
def optional(ctx: NodeContext, content: Argument = None) -> Argument:
    return content


@converts("OptionalHasElement")
def has_element(ctx: NodeContext, content: Argument = None) -> Term:
    return ctx.scalar(content is not None, DType.bool)


@converts("OptionalGetElement")
def get_element(ctx: NodeContext, content: Argument) -> Argument:
    if content is None:
        raise GraphError("the optional value is empty")
    return content

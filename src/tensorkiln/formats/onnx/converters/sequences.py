"""Sequences and optional values. Inside a model they are lists whose length is known on import."""

from __future__ import annotations

import onnx

from tensorkiln.errors import GraphError
from tensorkiln.formats.onnx.context import Argument, NodeContext
from tensorkiln.formats.onnx.converters.shapes import split_into
from tensorkiln.formats.onnx.graphs import unroller
from tensorkiln.formats.onnx.limits import check_length
from tensorkiln.formats.onnx.registry import converts
from tensorkiln.operators import Term
from tensorkiln.operators.terms import concatenate, stack
from tensorkiln.tensor.dtypes import DType


def _position(ctx: NodeContext, position: Term, length: int, inserts: bool = False) -> int:
    index = ctx.integer(position)
    if not -length <= index < length + inserts:
        raise GraphError(f"position {index} is out of range for a sequence of {length}")
    return index + length if index < 0 else index


@converts("SequenceEmpty", "SequenceConstruct", ignoring=["dtype"])
def construct(ctx: NodeContext, *items: Term) -> list[Term]:
    return list(items)


@converts("SequenceAt")
def item_at(ctx: NodeContext, items: list[Term], position: Term) -> Term:
    if position.value.array is None and len({item.type for item in items}) == 1:
        return stack(items, 0).gather(position.reshape(()))
    return items[_position(ctx, position, len(items))]


@converts("SequenceInsert")
def insert(
    ctx: NodeContext, items: list[Term], item: Term, position: Term | None = None
) -> list[Term]:
    index = len(items) if position is None else _position(ctx, position, len(items), True)
    return [*items[:index], item, *items[index:]]


@converts("SequenceErase")
def erase(ctx: NodeContext, items: list[Term], position: Term | None = None) -> list[Term]:
    index = _position(ctx, position or ctx.scalar(-1, DType.int64), len(items))
    return items[:index] + items[index + 1 :]


@converts("SequenceLength")
def length_of(ctx: NodeContext, items: list[Term]) -> Term:
    return ctx.scalar(len(items), DType.int64)


@converts("ConcatFromSequence")
def concat_from_sequence(ctx: NodeContext, items: list[Term], *, axis: int, new_axis: int) -> Term:
    return stack(items, axis) if new_axis else concatenate(items, axis)


@converts("SplitToSequence")
def split_to_sequence(
    ctx: NodeContext, x: Term, split: Term | None = None, *, axis: int, keepdims: int
) -> list[Term]:
    if split is not None and split.rank:
        return split_into(ctx, x, axis, ctx.lengths(split))
    size = ctx.fixed(x.shape[x.type.axis(axis)])
    step = ctx.integer(split or 1)
    check_length(size // step)
    parts = [x.slice(axis, start, min(step, size - start)) for start in range(0, size, step)]
    return parts if keepdims or split else [part.squeeze(axis) for part in parts]


@converts("SequenceMap")
def sequence_map(
    ctx: NodeContext, items: list[Term], *others: Term | list[Term], body: onnx.GraphProto
) -> tuple[list[Term], ...]:
    """The standard's function is not used, since it would hide outer values from the body."""
    columns = [it if isinstance(it, list) else [it] * len(items) for it in others]
    mapped: list[list[Term]] = [[] for _ in body.output]
    inline_iteration = unroller(ctx.scope, body, len(items))
    for row in zip(items, *columns, strict=True):
        results = inline_iteration([x.value for x in row])
        for sequence, result in zip(mapped, map(ctx.to_terms, results), strict=True):
            if not isinstance(result, Term):
                raise GraphError("its body must give tensors")
            sequence.append(result)
    return tuple(mapped)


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

"""Attention as a kernel of its own: which nodes can have one, and how their keys are split."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from tensorkiln.graph import Node, Size, TensorType, Value, guards, sizes
from tensorkiln.operators import Term
from tensorkiln.operators.attention import Attention
from tensorkiln.operators.elementwise import Add, Cast, Mul, Tanh
from tensorkiln.operators.movement import Expand, View
from tensorkiln.operators.terms import match_producer
from tensorkiln.passes.rewriter import Declined, Outcome, Rewrites, scalar_of
from tensorkiln.schedule import indexing
from tensorkiln.schedule.buffers import Buffer, Offset
from tensorkiln.schedule.formulas import Accumulator, Apply, Constant, Formula, Load
from tensorkiln.schedule.fusion import Fusion
from tensorkiln.schedule.heads import Attend, Heads, MergeSplits, Strided
from tensorkiln.schedule.kernels import Kernel
from tensorkiln.schedule.primitives import RangedAttention, ScoreStep, SoftmaxAttention, ZeroedRows
from tensorkiln.tensor.dtypes import DType

_MAX_HEAD_SIZE = 4096  # scratch memory grows with it
_KEYS_PER_SPLIT = 256
_ENOUGH_TASKS = 64  # fixed, so that results do not depend on the number of threads
_MAX_PARTIALS = 2048  # rows
_PARTIAL_ALIGNMENT = 16  # floats; tasks then share no cache line

fuse_attention = Rewrites()  # before lowering, for a back end that has the kernel


@fuse_attention.on(Attention)
def attend_in_one_kernel(
    op: Attention, query: Term, keys: Term, values: Term, first: Term, end: Term, *optional: Term
) -> Outcome:
    if declined := why_no_kernel(query, values):
        return declined
    query.writer.require(guards.within_symbol_limit(values.shape[2]))
    others = [_as_bias(optional[0])] if optional else []
    others += [sinks.astype(DType.float32) for sinks in optional[1:]]
    operands = query.widened(), as_stored(keys), as_stored(values), first, end, *others
    return RangedAttention(**op.attributes)(*operands).astype(query.dtype)


def why_no_kernel(query: Term, values: Term) -> Declined | None:
    (_, heads, _, size), (_, groups, _, value_size) = query.shape, values.shape
    if query.dtype is DType.float64:
        return Declined("the kernel computes in float32")
    if not all(isinstance(it, int) and 0 < it <= _MAX_HEAD_SIZE for it in (size, value_size)):
        return Declined(f"the kernel needs fixed head sizes, of 1 to {_MAX_HEAD_SIZE}")
    if heads != groups and (sizes.symbols_in([heads, groups]) or groups == 0):
        return Declined("the kernel needs a fixed number of heads in a group")
    return None


def _as_bias(bias: Term) -> Term:
    bias = unexpanded(bias).astype(DType.float32)
    return (
        bias.writer.constant(0, DType.float32)
        if scalar_of(bias) == 0
        else bias.reshape(bias.shape or (1,))
    )


def unexpanded(x: Term) -> Term:
    """For an operand that the kernel broadcasts itself, and that may have to be copied."""
    while expand := match_producer(x, Expand):
        (x,) = expand[1]
    return x


def as_stored(cache: Term) -> Term:
    """Keys or values, without a cast from half precision: the kernel widens them itself."""
    if cache.dtype.is_half:
        return cache
    views, source = [], cache
    while view := match_producer(source, View):
        views.append(view[0])
        (source,) = view[1]
    cast = match_producer(source, Cast)
    if not cast or not (source := cast[1][0]).dtype.is_half:
        return cache.astype(DType.float32)
    for op in reversed(views):
        source = op(source)
    return source


def attention_kernels(fusion: Fusion, node: Node) -> list[Kernel]:
    op, (query, keys, values, *others) = node.op, node.inputs
    (batches, heads, queries, _), (_, groups, length, _) = query.shape, keys.shape
    group_size = 1 if heads == groups else heads // groups
    group_size, key_size, value_size = sizes.fixed([group_size, query.shape[3], values.shape[3]])
    rows = batches * heads * queries
    # With no more keys than queries, long ranges come with rows enough to divide.
    most_splits = 1 if sizes.at_most(length, queries) else _most_splits(rows, batches * groups)
    splits = 1 + sizes.minimum(length // _KEYS_PER_SPLIT, most_splits - 1)
    shape = batches, heads, queries, length
    loops = tuple(map(indexing.loop, ("batch", "head", "query", "key"), shape))

    def strided(value: Value) -> Strided:
        base, start = fusion.layout.locate(value, (0,) * 4)
        strides = fusion.layout.strides(value)
        assert strides is not None
        return Strided(fusion.buffer(base), value.dtype, Offset(start), strides[:3])

    def element(value: Value, axes: Sequence[int] = range(4)) -> Formula:
        """Of a value that broadcasts to these axes of the scores."""
        if value.is_constant and value.known is not None and value.type.size == 1:
            return Constant(value.dtype, value.known.reshape(()))
        coordinates, extents = tuple(loops[it] for it in axes), tuple(shape[it] for it in axes)
        index = indexing.broadcast_index(coordinates, extents, value.shape)
        base, offset = fusion.layout.locate(value, index)
        return Load(value.dtype, fusion.buffer(base), indices=(offset,))

    zeroed: ZeroedRows
    if isinstance(op, SoftmaxAttention):
        scale, zeroed = op.scale, "nan" if op.zeroes_nan else "none"
        score, seen, sinks = _score(op.steps, map(element, others)), [], []
    else:
        assert isinstance(op, RangedAttention)
        scale, zeroed = key_size**-0.5 if op.scale is None else op.scale, "empty"
        biases = [element(it) for it in others[2:3] if it.shape]
        score, seen, sinks = _capped_score(op.softcap, biases), others[:2], others[3:]

    # Its size does not depend on the length, which a run may learn late.
    width = sizes.ceildiv(value_size + 2, _PARTIAL_ALIGNMENT) * _PARTIAL_ALIGNMENT
    room = 0 if splits == 1 else sizes.minimum(rows * _ENOUGH_TASKS, _MAX_PARTIALS)
    partials, per_row = Buffer(TensorType(DType.float32, (room, width))), most_splits * width
    strides = (heads * queries * per_row, queries * per_row, per_row, width)
    operands = Heads(
        *(batches, groups, queries, length, splits, group_size, key_size, value_size),
        *(scale, zeroed, loops, score),
        seen=tuple(element(it, (0, 2)) for it in seen),
        sink=element(sinks[0], (1,)) if sinks else None,
        query=strided(query),
        keys=strided(keys),
        values=strided(values),
        result=strided(node.output),
        partials=Strided(partials, DType.float32, Offset(0), strides),
    )
    kinds = [Attend] if splits == 1 else [Attend, MergeSplits]
    return [kind(operands, origins=[node.origin]) for kind in kinds]


def _score(steps: Sequence[ScoreStep], operands: Iterator[Formula]) -> Formula | None:
    score: Formula = Accumulator(DType.float32)
    for step in steps:
        score = Apply(DType.float32, step.op, operands=step.inputs(score, operands))
    return score if steps else None


def _capped_score(cap: float, biases: list[Formula]) -> Formula | None:
    ops, factors = ([Mul(), Tanh(), Mul()], [1 / cap, cap]) if cap > 0 else ([], [])
    steps = [ScoreStep(op, 0) for op in (*ops, *(Add() for _ in biases))]
    constants = (Constant(DType.float32, np.array(it, np.float32)) for it in factors)
    return _score(steps, iter([*constants, *biases]))


@lru_cache(maxsize=64)
def _most_splits(rows: Size, groups: Size) -> Size:
    """Many rows, or many groups, make enough tasks by themselves."""
    by_rows = _MAX_PARTIALS // sizes.maximum(rows, 1)
    by_groups = sizes.ceildiv(_ENOUGH_TASKS, sizes.maximum(groups, 1))
    return sizes.maximum(sizes.minimum(by_rows, by_groups), 1)

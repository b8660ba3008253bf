"""Attention as a kernel of its own: which nodes can have one, and how their keys are split."""

from __future__ import annotations

import operator
from functools import lru_cache

from tensorkiln.graph import Node, Size, TensorType, Value, guards, sizes
from tensorkiln.operators import Term
from tensorkiln.operators.attention import Attention
from tensorkiln.operators.elementwise import Cast
from tensorkiln.operators.movement import Expand, View
from tensorkiln.operators.terms import match_producer
from tensorkiln.passes.rewriter import Declined, Outcome, Rewrites, scalar_of
from tensorkiln.schedule import indexing
from tensorkiln.schedule.buffers import Buffer
from tensorkiln.schedule.fusion import Fusion
from tensorkiln.schedule.kernels import Attend, Heads, Kernel, MergeSplits, Strided
from tensorkiln.schedule.primitives import FusedAttention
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
    (_, heads, _, size), (_, groups, length, value_size) = query.shape, values.shape
    if query.dtype is DType.float64:
        return Declined("the kernel computes in float32")
    if not all(isinstance(it, int) and 0 < it <= _MAX_HEAD_SIZE for it in (size, value_size)):
        return Declined(f"the kernel needs fixed head sizes, of 1 to {_MAX_HEAD_SIZE}")
    if heads != groups and (sizes.symbols_in([heads, groups]) or groups == 0):
        return Declined("the kernel needs a fixed number of heads in a group")
    query.writer.require(guards.within_symbol_limit(length))
    others = [_as_bias(optional[0], length)] if optional else []
    others += [sinks.astype(DType.float32) for sinks in optional[1:]]
    operands = query.widened(), _as_stored(keys), _as_stored(values), first, end, *others
    return FusedAttention(**op.attributes)(*operands).astype(query.dtype)


def _as_bias(bias: Term, length: Size) -> Term:
    """Broadcast along the keys alone, since it may have to be copied."""
    while expand := match_producer(bias, Expand):
        (bias,) = expand[1]
    if scalar_of(bias) == 0:
        return bias.writer.constant(0, DType.float32)
    return bias.astype(DType.float32).expand((*bias.shape[:-1], length))


def _as_stored(cache: Term) -> Term:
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
    op, (query, keys, values, first, end, *optional) = node.op, node.inputs
    assert isinstance(op, FusedAttention)
    (batches, heads, queries, _), (_, groups, length, _) = query.shape, values.shape
    group_size = 1 if heads == groups else heads // groups
    group_size, key_size, value_size = sizes.fixed([group_size, query.shape[3], values.shape[3]])
    rows = batches * heads * queries
    most_splits = _most_splits(rows, batches * groups)
    splits = 1 + sizes.minimum(length // _KEYS_PER_SPLIT, most_splits - 1)

    def strided(value: Value, *shape: Size) -> Strided:
        """With the strides of its first three axes at most, once it is broadcast to any `shape`."""
        base, start = fusion.layout.locate(value, (0,) * value.type.rank)
        strides, shape = fusion.layout.strides(value), shape or value.shape
        assert strides is not None
        steps = indexing.broadcast_index((1,) * len(shape), shape, value.shape)
        strides = (0,) * (len(shape) - len(steps)) + tuple(map(operator.mul, strides, steps))
        return Strided(fusion.buffer(base), value.dtype, start, strides[:3])

    # Its size does not depend on the length, which a run may learn late.
    width = sizes.ceildiv(value_size + 2, _PARTIAL_ALIGNMENT) * _PARTIAL_ALIGNMENT
    room = 0 if splits == 1 else sizes.minimum(rows * _ENOUGH_TASKS, _MAX_PARTIALS)
    partials, per_row = Buffer(TensorType(DType.float32, (room, width))), most_splits * width
    strides = (heads * queries * per_row, queries * per_row, per_row, width)
    bias, sinks = (*optional, None, None)[:2]
    operands = Heads(
        *(batches, groups, queries, length, splits, group_size, key_size, value_size),
        scale=key_size**-0.5 if op.scale is None else op.scale,
        softcap=op.softcap,
        query=strided(query),
        keys=strided(keys),
        values=strided(values),
        first=strided(first, batches, queries),
        end=strided(end, batches, queries),
        bias=strided(bias, batches, heads, queries, length) if bias and bias.shape else None,
        sinks=strided(sinks, heads) if sinks else None,
        result=strided(node.output),
        partials=Strided(partials, DType.float32, 0, strides),
    )
    kinds = [Attend] if splits == 1 else [Attend, MergeSplits]
    return [kind(operands, origins=[node.origin]) for kind in kinds]


@lru_cache(maxsize=64)
def _most_splits(rows: Size, groups: Size) -> Size:
    """Many rows, or many groups, make enough tasks by themselves."""
    by_rows = _MAX_PARTIALS // sizes.maximum(rows, 1)
    by_groups = sizes.ceildiv(_ENOUGH_TASKS, sizes.maximum(groups, 1))
    return sizes.maximum(sizes.minimum(by_rows, by_groups), 1)

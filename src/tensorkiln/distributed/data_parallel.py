"""Turning a graph for a whole batch into one that each rank runs on its own examples.

The sharding of the batch is propagated from the inputs through every primitive. A reduction over
the batch gets an all-reduce, and the batch size, where it is used as a number, becomes the global
one. So the result is that of the whole batch, for any weighting and for unequal shards.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TypeAlias

from tensorkiln.distributed.sharding import (
    BATCH,
    Axes,
    Sharding,
    after_reshape,
    axes_of,
    batch_axis,
    common_block,
    default_sharding,
    indexed_axes,
    unshardable,
    with_fixed_block,
)
from tensorkiln.errors import UnsupportedError
from tensorkiln.graph import Graph, Value, sizes
from tensorkiln.operators import Op, Term, Writer
from tensorkiln.operators.collectives import AllReduce, Combination
from tensorkiln.operators.control import Fail, Loop, Switch
from tensorkiln.operators.elementwise import Add, Binary, Cast, Max, Min, Mul
from tensorkiln.operators.indexing import Put
from tensorkiln.operators.inliner import inline
from tensorkiln.operators.movement import Expand, Reshape, Slice, Transpose
from tensorkiln.operators.random_numbers import Random
from tensorkiln.operators.reductions import neutral_element
from tensorkiln.operators.size_ops import Iota, ReadSizes, Sizes
from tensorkiln.passes.lowering import lower
from tensorkiln.passes.redundancy import remove_dead_code
from tensorkiln.tensor.dtypes import DType

Shardings: TypeAlias = Sequence[Sharding | None]  # None for a replicated value
Written: TypeAlias = tuple[list[Term], Shardings]

_BINARIES: dict[Combination, Binary] = {"sum": Add(), "prod": Mul(), "max": Max(), "min": Min()}
_NO_REDUCTION = "it works across examples, and is not their sum, product, maximum or minimum"
_BAD_ARANGE = "an example's place in the batch can only be used to pick that example"


def shard_batch(graph: Graph, group: int) -> Graph:
    """The input axes of size `BATCH` are sharded. The given graph is consumed."""
    sharder, writer = _Sharder(group), Writer(Graph(graph.name))
    ReadSizes((sharder.whole_batch,)).results(AllReduce(group)(writer.sizes([BATCH])))
    results = sharder.write_graph(graph, writer, [default_sharding(x.shape) for x in graph.inputs])
    if any(sharding and sharding.is_arange for sharding in results):
        raise unshardable(_BAD_ARANGE).at("the result")
    remove_dead_code(writer.graph)
    return writer.graph


class _Sharder:
    def __init__(self, group: int) -> None:
        self._group, self.whole_batch = group, sizes.fresh_symbol("whole_batch")
        self._shardings: dict[Value, Sharding | None] = {}

    def write_graph(self, graph: Graph, writer: Writer, shardings: Shardings) -> Shardings:
        """Takes the shardings of the inputs, and returns those of the outputs."""
        lower(graph)
        inputs = [writer.input(x.name, x.dtype, x.shape) for x in graph.inputs]
        self._shardings.update(zip((x.value for x in inputs), shardings, strict=True))
        results = inline(graph, writer, inputs, self._write)
        for name, result in zip(graph.output_names, results, strict=True):
            writer.graph.add_output(name, result.value)
        return [self._shardings.get(result.value) for result in results]

    def _write(self, writer: Writer, op: Op, operands: list[Term]) -> list[Term]:
        given = [self._shardings.get(x.value) for x in operands]
        write = self._nested if isinstance(op, Loop | Switch) else self._primitive
        try:
            results, shardings = write(writer, op, operands, given)
            for result, sharding in zip(results, shardings, strict=True):
                if batch_axis(result.shape) != (sharding.axis if sharding else None):
                    raise unshardable("its shape depends on the batch in an unsupported way")
                self._shardings[result.value] = sharding
        except UnsupportedError as error:
            raise error.at(str(writer.origin)) from None
        return results

    def _primitive(self, writer: Writer, op: Op, operands: list[Term], given: Shardings) -> Written:
        if isinstance(op, Sizes):
            op = op.substitute({BATCH: self.whole_batch})
        if isinstance(op, AllReduce):
            raise unshardable("all_reduce is for functions that are not made data-parallel")
        if BATCH in op.symbols and not _may_mention_batch(op):
            raise unshardable("it depends on how many examples a rank has")
        results = writer.apply(op, *operands)
        if not any(given):
            return results, [_generated_sharding(op, operands, result) for result in results]
        if isinstance(op, Reshape):
            assert given[0] is not None
            return results, [after_reshape(given[0], operands[0].shape, op.shape)]
        types = [x.type for x in operands]
        axes = axes_of(op, types, results[0].type) if len(results) == 1 else None
        if axes is None:
            raise unshardable(f"there is no rule for the examples in {op.name}")
        _link_arange_indices(op, operands, given, axes)
        label = _batch_label(operands, given, axes)
        block = common_block(filter(None, given))
        if label in axes.result:
            is_arange = bool(given[0] and given[0].is_arange) and _preserves_arange(op, operands)
            return results, [Sharding(axes.result.index(label), block, is_arange)]
        if axes.combined is None:
            raise unshardable(_NO_REDUCTION)
        return [self._all_reduced(op, operands, results[0], axes.combined)], [None]

    def _all_reduced(self, op: Op, operands: list[Term], partial: Term, how: Combination) -> Term:
        if not isinstance(op, Put):
            return AllReduce(self._group, how)(partial)
        x, *others = operands  # x is replicated, and must count only once
        neutral = x.coerce(neutral_element(_BINARIES[how], x.dtype)).expand(x.shape)
        return _BINARIES[how](x, AllReduce(self._group, how)(op(neutral, *others)))

    def _nested(self, writer: Writer, op: Op, operands: list[Term], given: Shardings) -> Written:
        """A condition is a scalar and so replicated: all ranks take the same path."""
        arguments = zip(given[1:], operands[1:], strict=True)
        taken = [it and with_fixed_block(it, x.shape) for it, x in arguments]
        graphs = tuple(Graph(graph.name) for graph in op.graphs)
        pairs = zip(op.graphs, graphs, strict=True)
        made = [self.write_graph(old, Writer(new), taken) for old, new in pairs]
        if isinstance(op, Switch):
            results = writer.apply(dataclasses.replace(op, branches=graphs), *operands)
            return results, [_merged(alternatives) for alternatives in zip(*made, strict=True)]
        assert isinstance(op, Loop)
        state, items = made[0][1 : 1 + op.carried], made[0][1 + op.carried :]
        carried = [_merged(pair) for pair in zip(taken, state, strict=False)]
        stacks = [item and item._replace(axis=item.axis + 1) for item in items]
        return writer.apply(dataclasses.replace(op, body=graphs[0]), *operands), carried + stacks


def _may_mention_batch(op: Op) -> bool:
    if isinstance(op, Slice):
        return BATCH not in sizes.symbols_in([op.start, op.step])
    return isinstance(op, Reshape | Expand | Iota | Random | Fail)


def _generated_sharding(op: Op, operands: list[Term], result: Term) -> Sharding | None:
    """The sharding of a result whose inputs are all replicated."""
    if not isinstance(op, Expand | Iota | Random | Fail):
        return None
    sharding = default_sharding(result.shape)
    if sharding and isinstance(op, Expand):
        _require_broadcast(operands[0], sharding.axis - result.rank)
    if isinstance(op, Random) and (op.seed is None) == (sharding is None):
        raise unshardable("random numbers for each example must have no seed; others need one")
    return sharding and sharding._replace(is_arange=isinstance(op, Iota))


def _preserves_arange(op: Op, operands: list[Term]) -> bool:
    """Whether an `arange` stays one. It is traced with a step and a start, even of 1 and 0."""
    if isinstance(op, Add | Mul):
        number = operands[1].value.array
        return number is not None and bool((number == neutral_element(op, DType.int64)).all())
    if isinstance(op, Cast):
        return op.to.is_integer and op.to.bits >= 32
    return isinstance(op, Expand | Transpose | Slice)


def _link_arange_indices(op: Op, operands: list[Term], given: Shardings, axes: Axes) -> None:
    """In `x[arange(len(x)), y]`, the batch axis of `x` gets the label of its index's."""
    x, targets = operands[0], indexed_axes(op, [it.type for it in operands])
    for port, sharding in enumerate(given):
        if sharding and sharding.is_arange and not _preserves_arange(op, operands):
            axis = targets.get(port)
            if axis is None or x.shape[axis] != operands[port].shape[sharding.axis]:
                raise unshardable(_BAD_ARANGE)
            axes.inputs[0][axis] = axes.inputs[port][sharding.axis]


def _batch_label(operands: list[Term], given: Shardings, axes: Axes) -> object:
    labels = {own[it.axis] for own, it in zip(axes.inputs, given, strict=True) if it}
    if None in labels or len(labels) > 1:
        raise unshardable(_NO_REDUCTION)
    (label,) = labels
    for x, sharding, own in zip(operands, given, axes.inputs, strict=True):
        if not sharding and label in own:
            _require_broadcast(x, own.index(label) - x.rank)
    return label


def _require_broadcast(x: Term, axis: int) -> None:
    """A replicated value can only be broadcast along the batch."""
    if -axis <= x.rank and x.shape[axis] != 1:
        raise unshardable(f"the batch meets {x.type}, which is not named as a part of it")


def _merged(alternatives: Shardings) -> Sharding | None:
    """The sharding of a value that comes from one of several branches or iterations."""
    first, *_ = alternatives
    if len({it and (it.axis, it.is_arange) for it in alternatives}) > 1:
        raise unshardable("the batch is not on the same axis in every branch or iteration")
    return first and first._replace(block=common_block(filter(None, alternatives)))

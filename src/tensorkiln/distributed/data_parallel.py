"""Turning a graph for a whole batch into one that each rank runs on its own examples.

The batch is followed from the inputs through every primitive. Whatever adds up along it gets an
all-reduce, and its size, where that is used as a number, becomes that of the whole batch. So the
result is the whole batch's, however the loss is weighted and however unequal the parts are.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TypeAlias

from tensorkiln.distributed.axis_labels import Axes, axes_of, looked_up
from tensorkiln.distributed.sharding import (
    BATCH,
    Split,
    batch_axis,
    common_run,
    refusal,
    reshaped,
    settled,
    uniform,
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

Splits: TypeAlias = Sequence[Split | None]  # None for a value that all ranks have alike
Written: TypeAlias = tuple[list[Term], Splits]

_BINARIES: dict[Combination, Binary] = {"sum": Add(), "prod": Mul(), "max": Max(), "min": Min()}
_ACROSS = "it works across examples, and is not a sum, product, maximum or minimum over them"
_PLACES = "an example's place in the batch can only be used to pick that example"


def shard_batch(graph: Graph, group: int) -> Graph:
    """The inputs' axes of size `BATCH` are the ones that ranks divide. The graph is used up."""
    divider, writer = _Divider(group), Writer(Graph(graph.name))
    ReadSizes((divider.whole_batch,)).results(AllReduce(group)(writer.sizes([BATCH])))
    results = divider.write_graph(graph, writer, [uniform(x.shape) for x in graph.inputs])
    if any(split and split.counts for split in results):
        raise refusal(_PLACES).at("the result")
    remove_dead_code(writer.graph)
    return writer.graph


class _Divider:
    def __init__(self, group: int) -> None:
        self._group, self.whole_batch = group, sizes.fresh_symbol("whole_batch")
        self._splits: dict[Value, Split | None] = {}

    def write_graph(self, graph: Graph, writer: Writer, splits: Splits) -> Splits:
        """Takes the splits of its inputs, and gives those of its outputs."""
        lower(graph)
        inputs = [writer.input(x.name, x.dtype, x.shape) for x in graph.inputs]
        self._splits.update(zip((x.value for x in inputs), splits, strict=True))
        results = inline(graph, writer, inputs, self._write)
        for name, result in zip(graph.output_names, results, strict=True):
            writer.graph.add_output(name, result.value)
        return [self._splits.get(result.value) for result in results]

    def _write(self, writer: Writer, op: Op, operands: list[Term]) -> list[Term]:
        given = [self._splits.get(x.value) for x in operands]
        write = self._nested if isinstance(op, Loop | Switch) else self._primitive
        try:
            results, splits = write(writer, op, operands, given)
            for result, split in zip(results, splits, strict=True):
                if batch_axis(result.shape) != (split.axis if split else None):
                    raise refusal("its shape depends on the batch in a way that ranks cannot share")
                self._splits[result.value] = split
        except UnsupportedError as error:
            raise error.at(str(writer.origin)) from None
        return results

    def _primitive(self, writer: Writer, op: Op, operands: list[Term], given: Splits) -> Written:
        if isinstance(op, Sizes):
            op = op.substitute({BATCH: self.whole_batch})
        if isinstance(op, AllReduce):
            raise refusal("all_reduce is for functions that are not made data-parallel")
        if BATCH in op.symbols and not _may_mention_batch(op):
            raise refusal("it depends on how many examples a rank has")
        results = writer.apply(op, *operands)
        if not any(given):
            return results, [_made_split(op, operands, result) for result in results]
        if isinstance(op, Reshape):
            assert given[0] is not None
            return results, [reshaped(given[0], operands[0].shape, op.shape)]
        types = [x.type for x in operands]
        axes = axes_of(op, types, results[0].type) if len(results) == 1 else None
        if axes is None:
            raise refusal(f"there is no rule for the examples in {op.name}")
        _follow_places(op, operands, given, axes)
        label = _batch_label(operands, given, axes)
        run = common_run(filter(None, given))
        if label in axes.result:
            counts = _keeps_places(op, operands) and given[0] is not None and given[0].counts
            return results, [Split(axes.result.index(label), run, counts)]
        if axes.combined is None:
            raise refusal(_ACROSS)
        return [self._combined(op, operands, results[0], axes.combined)], [None]

    def _combined(self, op: Op, operands: list[Term], partial: Term, how: Combination) -> Term:
        if not isinstance(op, Put):
            return AllReduce(self._group, how)(partial)
        x, *others = operands  # what it holds already must count once, not once for each rank
        blank = x.coerce(neutral_element(_BINARIES[how], x.dtype)).expand(x.shape)
        return _BINARIES[how](x, AllReduce(self._group, how)(op(blank, *others)))

    def _nested(self, writer: Writer, op: Op, operands: list[Term], given: Splits) -> Written:
        """A condition is a scalar, which all ranks have alike. So they all go the same way."""
        taken = [it and settled(it, x.shape) for it, x in zip(given, operands, strict=True)][1:]
        graphs = tuple(Graph(graph.name) for graph in op.graphs)
        pairs = zip(op.graphs, graphs, strict=True)
        made = [self.write_graph(old, Writer(new), taken) for old, new in pairs]
        if isinstance(op, Switch):
            results = writer.apply(dataclasses.replace(op, branches=graphs), *operands)
            return results, [_joined(alternatives) for alternatives in zip(*made, strict=True)]
        assert isinstance(op, Loop)
        state, items = made[0][1 : 1 + op.carried], made[0][1 + op.carried :]
        carried = [_joined(pair) for pair in zip(taken, state, strict=False)]
        stacks = [item and item._replace(axis=item.axis + 1) for item in items]
        return writer.apply(dataclasses.replace(op, body=graphs[0]), *operands), carried + stacks


def _may_mention_batch(op: Op) -> bool:
    if isinstance(op, Slice):
        return BATCH not in sizes.symbols_in([op.start, op.step])
    return isinstance(op, Reshape | Expand | Iota | Random | Fail)


def _made_split(op: Op, operands: list[Term], result: Term) -> Split | None:
    """The split of a result whose inputs have no batch."""
    split = uniform(result.shape) if isinstance(op, Expand | Iota | Random | Fail) else None
    if split and isinstance(op, Expand):
        _require_single(operands[0], split.axis - result.rank)
    if isinstance(op, Random) and (op.seed is None) == (split is None):
        raise refusal("numbers drawn for each example must have no seed, and all others need one")
    return split and split._replace(counts=isinstance(op, Iota))


def _keeps_places(op: Op, operands: list[Term]) -> bool:
    """Whether an `arange` stays one. It is written with a step and a start, even of 1 and 0."""
    if isinstance(op, Add | Mul):
        number = operands[1].value.array
        return number is not None and bool((number == neutral_element(op, DType.int64)).all())
    if isinstance(op, Cast):
        return op.to.is_integer and op.to.bits >= 32
    return isinstance(op, Expand | Transpose | Slice)


def _follow_places(op: Op, operands: list[Term], given: Splits, axes: Axes) -> None:
    """In `x[arange(len(x)), y]`, the batch of `x` goes together with that of its index."""
    x, targets = operands[0], looked_up(op, [it.type for it in operands])
    for port, split in enumerate(given):
        if split and split.counts and not _keeps_places(op, operands):
            axis = targets.get(port)
            if axis is None or x.shape[axis] != operands[port].shape[split.axis]:
                raise refusal(_PLACES)
            axes.inputs[0][axis] = axes.inputs[port][split.axis]


def _batch_label(operands: list[Term], given: Splits, axes: Axes) -> object:
    labels = {own[it.axis] for own, it in zip(axes.inputs, given, strict=True) if it}
    if None in labels or len(labels) > 1:
        raise refusal(_ACROSS)
    (label,) = labels
    for x, split, own in zip(operands, given, axes.inputs, strict=True):
        if not split and label in own:
            _require_single(x, own.index(label) - x.rank)
    return label


def _require_single(x: Term, axis: int) -> None:
    """A value that all ranks have alike can only be broadcast along the batch."""
    if -axis <= x.rank and x.shape[axis] != 1:
        raise refusal(f"the batch meets {x.type}, which is not named as a part of it")


def _joined(alternatives: Splits) -> Split | None:
    """The split of a value that comes from one of several branches or rounds."""
    first, *_ = alternatives
    if len({it and (it.axis, it.counts) for it in alternatives}) > 1:
        raise refusal("the branches or rounds of a step do not keep the batch in one place")
    return first and first._replace(run=common_run(filter(None, alternatives)))

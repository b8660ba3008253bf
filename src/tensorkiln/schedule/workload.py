"""A step's arithmetic and its compulsory memory traffic, for the roofline.

These are properties of the algorithm, not of the code. A multiply-add counts as two operations and
any other function as one. Each element that is needed is moved once.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from tensorkiln.graph import Size, Symbol, sizes
from tensorkiln.operators.elementwise import Bitcast, Cast
from tensorkiln.schedule import indexing
from tensorkiln.schedule.buffers import Buffer
from tensorkiln.schedule.formulas import (
    Access,
    Accumulator,
    Apply,
    Formula,
    Lookup,
    Reduce,
    postorder,
)
from tensorkiln.schedule.heads import Attend, Heads, MergeSplits
from tensorkiln.schedule.kernels import (
    Contraction,
    Ensemble,
    Kernel,
    Map,
    OperatorKernel,
    Pipeline,
    PlanarStencil,
    Stencil,
    Weights,
    loads_in,
)
from tensorkiln.schedule.rounds import Rounds
from tensorkiln.schedule.steps import NumpyStep
from tensorkiln.tensor.dtypes import DType


class Workload(NamedTuple):
    operations: Size
    data_bytes: Size
    weight_bytes: Size


class _Tally:
    def __init__(self) -> None:
        self.operations: Size = 0
        self.packed_bytes: Size = 0
        self.accesses: dict[Buffer, Size] = defaultdict(int)

    def add_kernel(self, kernel: Kernel) -> None:
        match kernel:
            case Map():
                self._add_formula(kernel.body, kernel.loops)
            case Stencil():
                products = indexing.trip_count((*kernel.loops, kernel.tap))
                self._add_products(products, {kernel.source: products, kernel.weights: products})
                self._add_formula(kernel.body, kernel.loops)
            case PlanarStencil():
                products = indexing.trip_count(kernel.loops) * kernel.terms
                self._add_products(products, dict.fromkeys(kernel.operands, products))
                self._add_formula(kernel.body, kernel.loops)
            case Contraction():
                self._add_contraction(kernel)
            case Ensemble():
                self._add_ensemble(kernel)
            case Attend():
                self._add_attention(kernel.heads)
            case MergeSplits(heads=heads):
                merged = heads.is_split * heads.rows * heads.value_size
                self.operations += 2 * merged * heads.splits
                self.accesses[heads.partials.buffer] += merged * heads.splits
                self.accesses[heads.result.buffer] += merged
            case OperatorKernel(inputs=inputs, result=result):
                self.operations += inputs[0].type.size
                self.accesses.update({it.buffer: it.type.size for it in (*inputs, result)})
            case Rounds():  # as one round: how many there are is known only to the run
                for part in (it for it in kernel.stages if isinstance(it, Map)):
                    self.add_kernel(part)
            case Pipeline():
                for stage in kernel.stages:
                    self.add_kernel(stage)
                for buffer in kernel.intermediates:
                    del self.accesses[buffer]

    def _add_contraction(self, kernel: Contraction) -> None:
        left = indexing.trip_count((kernel.batch, kernel.row, kernel.tap, kernel.inner))
        products = left * kernel.column.limit
        self._add_products(products, {kernel.left: left})
        self._add_formula(kernel.body, (kernel.batch, kernel.row, kernel.column))
        if isinstance(kernel.right, Weights):
            self.packed_bytes += sizes.minimum(products, 1) * kernel.right.nbytes
        else:
            self._add_formula(kernel.right, (kernel.batch, kernel.tap, kernel.inner, kernel.column))

    def _add_attention(self, heads: Heads) -> None:
        """As if each query saw every key: which ones it skips is known only to the run."""
        scores, keys = heads.rows * heads.length, heads.batches * heads.groups * heads.length
        self.operations += 2 * scores * (heads.key_size + heads.value_size)
        for tensor, count in [
            (heads.query, heads.rows * heads.key_size),
            (heads.keys, keys * heads.key_size),
            (heads.values, keys * heads.value_size),
            (heads.result, heads.rows * heads.value_size),
        ]:
            self.accesses[tensor.buffer] += count
        for load in loads_in(heads.score) if heads.score else []:
            self.accesses[load.buffer] += scores

    def _add_ensemble(self, kernel: Ensemble) -> None:
        trees, rows = kernel.trees, kernel.rows
        self.operations += rows * (trees.tests_per_row + len(trees.roots) * trees.width)
        self.accesses[kernel.source] += rows * trees.tests_per_row
        self.accesses[kernel.result] += kernel.result.type.size
        self.packed_bytes += sizes.minimum(rows, 1) * sum(table.nbytes for table in trees.tables)

    def _add_products(self, count: Size, loads: dict[Access, Size]) -> None:
        self.operations += 2 * count
        for load, accesses in loads.items():
            self.accesses[load.buffer] += accesses

    def _add_formula(self, root: Formula, loops: tuple[Symbol, ...]) -> None:
        for node, count in _evaluations(root, loops):
            if isinstance(node, Access):
                self.accesses[node.buffer] += count
            elif isinstance(node, Reduce) or _is_arithmetic(node):
                self.operations += count


def workload_of(step: Kernel | NumpyStep) -> Workload:
    """The arithmetic of a NumPy step is unknown, and counts as 0."""
    tally = _Tally()
    if isinstance(step, NumpyStep):
        tally.accesses.update({it: it.type.size for it in (*step.reads, *step.produces)})
    else:
        tally.add_kernel(step)
    data: list[Size] = []
    weights: list[Size] = [tally.packed_bytes]
    for buffer, count in tally.accesses.items():
        nbytes = sizes.minimum(count, buffer.type.size) * buffer.type.dtype.itemsize
        (data if buffer.data is None else weights).append(nbytes)
    return Workload(tally.operations, sizes.total(data), sizes.total(weights))


def arithmetic_type(step: Kernel | NumpyStep) -> DType:
    """The element type whose peak rate a step is compared with."""
    first = step.stages[0] if isinstance(step, Pipeline) else step
    if isinstance(first, Contraction):
        return DType.int8 if first.blocks and first.blocks.activation_block else first.left.dtype
    is_double = any(it.type.dtype is DType.float64 for it in (*step.reads, *step.writes))
    return DType.float64 if is_double else DType.float32


def _evaluations(root: Formula, loops: tuple[Symbol, ...]) -> Iterator[tuple[Formula, Size]]:
    """Each node, and the number of distinct indices that it is evaluated at."""
    nodes = postorder([root])
    counters = {*loops, *(loop for it in nodes if isinstance(it, Reduce) for loop in it.loops)}
    lookups = {it.symbol: it.operands[0] for it in nodes if isinstance(it, Lookup)}
    free: dict[Formula, frozenset[Symbol]] = {}
    for node in nodes:
        symbols = (
            frozenset(loops) if isinstance(node, Accumulator) else sizes.symbols_in(node.indices)
        )
        sources = [*node.operands, *(lookups[it] for it in symbols if it in lookups)]
        varying = (symbols & counters).union(*(free.get(it, ()) for it in sources))
        free[node] = varying.difference(node.binds)
        yield node, indexing.trip_count(varying)


def _is_arithmetic(node: Formula) -> bool:
    return isinstance(node, Apply) and not isinstance(node.op, Cast | Bitcast)

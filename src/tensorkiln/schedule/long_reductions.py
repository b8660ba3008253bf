"""Reductions of very many elements to a few, in two kernels, so that threads can share the first.

The parts depend on the length alone, so the result does not depend on the number of threads.
"""

from __future__ import annotations

from collections.abc import Iterator

from tensorkiln.graph import Size, TensorType, sizes
from tensorkiln.schedule import indexing
from tensorkiln.schedule.buffers import Buffer, ravel_index
from tensorkiln.schedule.formulas import (
    Apply,
    Load,
    Lookup,
    Reduce,
    Select,
    Store,
    copy_formula,
    postorder,
)
from tensorkiln.schedule.kernels import Map
from tensorkiln.schedule.steps import Step

_MIN_PART = 2**15  # elements
_MAX_PARTS = 256
_FEW_RESULTS = 256  # threads can divide more among them


def split_long_reductions(steps: list[Step]) -> Iterator[Step]:
    for step in steps:
        if isinstance(step, Map) and step.depth == 0 and (reduction := _long_reduction(step)):
            yield _first_stage(step, reduction)
        yield step


def _long_reduction(kernel: Map) -> Reduce | None:
    """The kernel's only one, if it is evaluated once for each result."""
    if kernel.ordered or not sizes.at_most(indexing.trip_count(kernel.loops), _FEW_RESULTS):
        return None
    nodes = postorder([kernel.body])
    found = [it for it in nodes if isinstance(it, Reduce)]
    if len(found) != 1 or not set(found[0].loops).isdisjoint(kernel.loops):
        return None
    (reduction,) = found
    around = set(nodes).difference(postorder([reduction]))
    terms = indexing.trip_count((*kernel.loops, *reduction.loops))
    is_bookkeeping = not reduction.dtype.is_float and not isinstance(terms, int)  # mostly short
    if is_bookkeeping or any(isinstance(it, Select | Lookup) for it in around):
        return None
    return None if sizes.at_most(terms, 4 * _MIN_PART) else reduction


def _first_stage(kernel: Map, reduction: Reduce) -> Map:
    """It reduces equal parts. The kernel is left to combine those, and the few terms after them."""
    dtype, combine, length = reduction.dtype, reduction.combine, reduction.loops[0].limit
    worthwhile = indexing.trip_count((*kernel.loops, *reduction.loops)) // _MIN_PART
    parts = sizes.maximum(sizes.minimum(worthwhile, length, _MAX_PARTS), 1)
    part, each = indexing.loop("part", parts), length // parts
    loops = (part, *kernel.loops)
    partials = Buffer(TensorType(dtype, tuple(it.limit for it in loops)))
    place = (ravel_index(loops, partials.type.shape),)
    body = Store(dtype, partials, operands=[_range_of(reduction, part * each, each)], indices=place)

    total = Reduce(dtype, combine, (part,), operands=[Load(dtype, partials, indices=place)])
    rest = _range_of(reduction, parts * each, length - parts * each)
    both = Apply(dtype, combine, operands=[total, rest])
    for node in postorder([kernel.body]):
        node.operands = [both if it is reduction else it for it in node.operands]
    unfused = "threads reduce parts of a long input, which another kernel combines"
    return Map(body, loops, origins=[*kernel.origins], unfused=unfused, needed_by=kernel.needed_by)


def _range_of(reduction: Reduce, start: Size, count: Size) -> Reduce:
    """The same reduction, over a range of its outermost loop."""
    old, *inner = reduction.loops
    new, term = indexing.loop(old.name, count), copy_formula(reduction.operands[0])
    for node in postorder([term]):
        node.indices = tuple(sizes.substitute(it, {old: start + new}) for it in node.indices)
    return Reduce(reduction.dtype, reduction.combine, (new, *inner), operands=[term])

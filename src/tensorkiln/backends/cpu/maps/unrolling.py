"""Writing out short loops: a pool's taps, a pixel's colours, a point's coordinates.

Such a loop would leave most lanes idle, or spend more on counting than on its work. Without it the
loop around it is vectorised, and what its iterations share, such as masks, is computed once.
"""

from __future__ import annotations

import copy
import dataclasses
import itertools
from collections.abc import Mapping, Sequence

from tensorkiln.backends.cpu import costs
from tensorkiln.graph import Symbol, sizes
from tensorkiln.operators.elementwise import Binary
from tensorkiln.schedule import indexing
from tensorkiln.schedule.formulas import (
    Apply,
    Formula,
    Reduce,
    Select,
    Store,
    dependencies,
    postorder,
)
from tensorkiln.schedule.kernels import Map

_MAX_TERMS = 16  # of a reduction
_MAX_CYCLES = 160  # of an unrolled body, which stands for the size of its code


def unrolled(kernel: Map) -> Map:
    """The kernel without the short loops that it is faster without."""
    if kernel.ordered or not kernel.loops:
        return kernel
    if _has_few_channels(kernel):
        *loops, channel = kernel.loops
        body = _with_channels(_with_terms(kernel.body, loops[-1]), channel)
        if costs.cycles(body) <= _MAX_CYCLES:
            return dataclasses.replace(kernel, body=body, loops=tuple(loops))
    body = _with_terms(kernel.body, kernel.loops[-1])
    return dataclasses.replace(kernel, body=body) if costs.cycles(body) <= _MAX_CYCLES else kernel


def _has_few_channels(kernel: Map) -> bool:
    """Whether the last loop is short, and the one before it can be vectorised in its place."""
    store = kernel.body
    if len(kernel.loops) < 2 or not isinstance(store, Store):
        return False
    *_, pixel, channel = kernel.loops
    if channel.limit not in range(2, costs.FEW_CHANNELS + 1):
        return False
    strides = [indexing.stride_along(store.offset, it) for it in (pixel, channel)]
    if strides != [channel.limit, 1] or sizes.at_most(pixel.limit, 2 * channel.limit):
        return False
    return len(costs.gathers(store, pixel)) <= len(costs.gathers(store, channel))


def _with_channels(store: Formula, channel: Symbol) -> Formula:
    """A Store with an operand for each channel, whose vectors are interleaved to be stored."""
    (count,), result = sizes.fixed([channel.limit]), copy.copy(store)
    result.operands = [_instance(store.operands[0], {channel: it}) for it in range(count)]
    result.indices = (sizes.substitute(store.indices[0], {channel: 0}),)
    return result


def _with_terms(body: Formula, vector_loop: Symbol) -> Formula:
    """The formula with its short reductions written out, where their terms make whole vectors."""
    new: dict[Formula, Formula] = {}
    for node in postorder([body]):
        new[node] = made = copy.copy(node)
        made.operands = [new[operand] for operand in node.operands]
        if isinstance(made, Reduce) and _is_short(made, vector_loop):
            ranges = map(range, sizes.fixed(it.limit for it in made.loops))
            places = (dict(zip(made.loops, it, strict=True)) for it in itertools.product(*ranges))
            new[node] = _tree(made.combine, [_instance(made.operands[0], it) for it in places])
    return new[body]


def _is_short(reduction: Reduce, vector_loop: Symbol) -> bool:
    if indexing.trip_count(reduction.loops) not in range(1, _MAX_TERMS + 1):
        return False
    if any(isinstance(it, Reduce) for it in postorder(reduction.operands)):
        return False
    return vector_loop not in reduction.loops and not costs.gathers(reduction, vector_loop)


def _tree(combine: Binary, terms: Sequence[Formula]) -> Formula:
    """Combined in pairs, so that few steps wait for each other."""
    if len(terms) == 1:
        return terms[0]
    halves = terms[: len(terms) // 2], terms[len(terms) // 2 :]
    return Apply(terms[0].dtype, combine, operands=[_tree(combine, half) for half in halves])


def _instance(root: Formula, counters: Mapping[Symbol, int]) -> Formula:
    """The formula at one iteration. The nodes that do not depend on it are shared."""
    free, new = dependencies([root]), dict[Formula, Formula]()
    for node in (it for it in free if not free[it].isdisjoint(counters)):
        made = copy.copy(node)
        made.operands = [new.get(operand, operand) for operand in node.operands]
        made.indices = tuple(sizes.substitute(index, counters) for index in node.indices)
        new[node] = _settled(made) if isinstance(made, Select) else made
    return new.get(root, root)


def _settled(choice: Select) -> Formula:
    """Without the margins whose sign is now known."""
    if any(sizes.at_most(margin, -1) for margin in choice.indices):
        return choice.operands[1]
    choice.indices = tuple(margin for margin in choice.indices if not sizes.at_most(0, margin))
    return choice if choice.indices else choice.operands[0]

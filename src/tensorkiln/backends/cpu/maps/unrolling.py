"""Writing out short loops: a pool's taps, a pixel's colours, a point's coordinates.

Such a loop would leave most lanes idle, or spend more on counting than on its work. Without it the
loop around it is vectorised, and what its iterations share, such as masks, is computed once.
"""

from __future__ import annotations

import copy
import dataclasses
import itertools

from tensorkiln.backends.cpu import costs
from tensorkiln.backends.cpu.maps.substitution import combined, rebuilt, substituted
from tensorkiln.graph import Symbol, sizes
from tensorkiln.schedule import indexing
from tensorkiln.schedule.formulas import (
    Formula,
    Reduce,
    Store,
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
    result.operands = [substituted(store.operands[0], {channel: it}) for it in range(count)]
    result.indices = (sizes.substitute(store.indices[0], {channel: 0}),)
    return result


def _with_terms(body: Formula, vector_loop: Symbol) -> Formula:
    """The formula with its short reductions written out, where their terms make whole vectors."""

    def written_out(node: Formula) -> Formula:
        if not isinstance(node, Reduce) or not _is_short(node, vector_loop):
            return node
        ranges = map(range, sizes.fixed(it.limit for it in node.loops))
        places = (dict(zip(node.loops, it, strict=True)) for it in itertools.product(*ranges))
        return combined(node.combine, [substituted(node.operands[0], it) for it in places])

    return rebuilt(body, written_out)


def _is_short(reduction: Reduce, vector_loop: Symbol) -> bool:
    if indexing.trip_count(reduction.loops) not in range(1, _MAX_TERMS + 1):
        return False
    if any(isinstance(it, Reduce) for it in postorder(reduction.operands)):
        return False
    return vector_loop not in reduction.loops and not costs.gathers(reduction, vector_loop)

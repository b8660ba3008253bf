"""Keeping the tests for padding out of the interior, which is most of a padded tensor."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce

from tensorkiln.backends.cpu.llvm import Val
from tensorkiln.backends.cpu.maps.substitution import assuming, combined, rebuilt, substituted
from tensorkiln.backends.cpu.points import Point
from tensorkiln.graph import Size, Symbol, sizes
from tensorkiln.schedule import indexing
from tensorkiln.schedule.formulas import Formula, Reduce, Select, postorder
from tensorkiln.schedule.kernels import Map

_MANY_TESTS = 4  # fewer are not worth the code of a second version
_SHORT_LOOP = 64


def margins_in(body: Formula) -> list[Size]:
    return [margin for it in postorder([body]) if isinstance(it, Select) for margin in it.indices]


def versions(body: Formula, row: Point, loops: Sequence[Symbol]) -> Iterator[Formula]:
    """Yields the body for each branch that it opens. The caller will open `loops` in it."""
    unbound = _counters(body, loops)
    known = [it for it in margins_in(body) if unbound.isdisjoint(sizes.symbols_in([it]))]
    if len(known) < _MANY_TESTS:
        yield body
        return
    is_clear = reduce(Val.__and__, (row.index(margin) >= 0 for margin in dict.fromkeys(known)))
    with row.f.when(is_clear):
        yield assuming(body, known)
    with row.f.when(~is_clear):
        yield body


def with_reductions_split(kernel: Map) -> Map:
    """A long reduction over padding becomes one for the interior, and one for each border."""
    if not margins_in(kernel.body):
        return kernel
    counters = _counters(kernel.body, kernel.loops)
    body = rebuilt(kernel.body, lambda it: _split(it, counters) if isinstance(it, Reduce) else it)
    return dataclasses.replace(kernel, body=body)


def _split(reduction: Reduce, counters: set[Symbol]) -> Formula:
    (body,), (*outer, loop) = reduction.operands, reduction.loops
    if sizes.at_most(loop.limit, _SHORT_LOOP) or _counters(body, ()):
        return reduction
    own = (it for it in margins_in(body) if sizes.symbols_in([it]) & counters == {loop})
    steps = {it: step for it in own if (step := indexing.stride_along(it, loop)) in (1, -1)}
    if not steps:
        return reduction
    first = sizes.maximum(0, *(loop - it for it in steps if steps[it] == 1))
    first = sizes.minimum(first, loop.limit)
    end = sizes.minimum(loop.limit, *(it + loop + 1 for it in steps if steps[it] == -1))
    end = sizes.maximum(end, first)
    pieces = [(0, first, body), (first, end, assuming(body, steps)), (end, loop.limit, body)]
    parts: list[Formula] = []
    for number, (start, stop, term) in enumerate(pieces):
        if stop != start:
            part = Symbol(f"{loop.name}p{number}", stop - start)
            operands = [substituted(term, {loop: start + part})]
            parts.append(dataclasses.replace(reduction, loops=(*outer, part), operands=operands))
    return combined(reduction.combine, parts)


def _counters(body: Formula, loops: Iterable[Symbol]) -> set[Symbol]:
    return {*loops, *(symbol for node in postorder([body]) for symbol in node.binds)}

"""Collapsing and splitting a map kernel's loops, once fusion has completed its body."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping

from tensorkiln.graph import Size, Symbol, sizes
from tensorkiln.graph.sizes import Application
from tensorkiln.schedule import indexing
from tensorkiln.schedule.formulas import (
    Formula,
    Reduce,
    postorder,
)
from tensorkiln.schedule.kernels import (
    Map,
)

_MAX_OUTER_SPLITS = 2


def simplify_loops(kernel: Map) -> None:
    """Collapse and split loops, so that the innermost is long and has affine indices."""
    if kernel.ordered:
        return
    nodes = postorder([kernel.body])
    nests: list[Map | Reduce] = [kernel, *(node for node in nodes if isinstance(node, Reduce))]
    while _collapse_a_pair(nodes, nests):
        pass
    for loop in dict.fromkeys(nest.loops[-1] for nest in nests if nest.loops):
        _split_if_divided(loop, nodes, nests)
    # Quotients of outer loops can keep the algebra from cancelling one of the innermost.
    for _ in range(_MAX_OUTER_SPLITS if kernel.loops else 0):
        strides = (indexing.stride_along(it, kernel.loops[-1]) for n in nodes for it in n.indices)
        if None in strides:
            for loop in kernel.loops[:-1]:
                _split_if_divided(loop, nodes, nests)


def _collapse_a_pair(nodes: list[Formula], nests: list[Map | Reduce]) -> bool:
    indices = {index for node in nodes for index in node.indices}
    for outer, inner in [pair for nest in nests for pair in itertools.pairwise(nest.loops)]:
        involved = [nest.loops for nest in nests if outer in nest.loops or inner in nest.loops]
        if not all((outer, inner) in itertools.pairwise(loops) for loops in involved):
            continue
        collapsed = {outer: 0, inner: outer * inner.limit + inner}
        if all(sizes.substitute(index, collapsed) == index for index in indices):
            merged = Symbol(inner.name, outer.limit * inner.limit)
            _replace(nodes, nests, {outer: 0, inner: merged}, {outer: (), inner: (merged,)})
            return True
    return False


def _split_if_divided(loop: Symbol, nodes: list[Formula], nests: list[Map | Reduce]) -> None:
    """Split a loop whose counter an index divides, as when attention heads are concatenated."""
    divisors = [it for node in nodes for index in node.indices for it in _divisors(index, loop)]
    for divisor in sorted(divisors, key=sizes.bounds, reverse=True):
        count = loop.limit // divisor
        if count * divisor == loop.limit:
            outer, inner = (
                indexing.loop(f"{loop.name}o", count),
                indexing.loop(f"{loop.name}i", divisor),
            )
            _replace(nodes, nests, {loop: outer * divisor + inner}, {loop: (outer, inner)})
            return


def _divisors(index: Size, loop: Symbol) -> Iterator[Size]:
    for monomial, _ in sizes.terms_of(index):
        for atom in monomial:
            if (
                isinstance(atom, Application)
                and atom.function == "floordiv"
                and isinstance(atom.operands[0] - loop, int)
            ):
                yield atom.operands[1]


def _replace(
    nodes: list[Formula],
    nests: list[Map | Reduce],
    values: Mapping[Symbol, Size],
    loops: Mapping[Symbol, tuple[Symbol, ...]],
) -> None:
    for node in nodes:
        node.indices = tuple(sizes.substitute(index, values) for index in node.indices)
    for nest in nests:
        nest.loops = tuple(new for old in nest.loops for new in loops.get(old, (old,)))

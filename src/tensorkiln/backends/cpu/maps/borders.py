"""A version of a padded kernel for the rows that are clear of the padding, as most are."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce

from tensorkiln.backends.cpu.llvm import Val
from tensorkiln.backends.cpu.points import Point
from tensorkiln.graph import Symbol, sizes
from tensorkiln.schedule.formulas import Formula, Select, copy_formula, postorder

_MANY_TESTS = 4  # fewer are not worth the code of a second version


def versions(body: Formula, row: Point, loops: Sequence[Symbol]) -> Iterator[Formula]:
    """Yields the body for each branch that it opens. The caller will open `loops` in it."""
    nodes = postorder([body])
    unbound = {*loops, *(symbol for node in nodes for symbol in node.binds)}
    margins = (margin for node in nodes if isinstance(node, Select) for margin in node.indices)
    known = [margin for margin in margins if unbound.isdisjoint(sizes.symbols_in([margin]))]
    if len(known) < _MANY_TESTS:
        yield body
        return
    is_clear = reduce(Val.__and__, (row.index(margin) >= 0 for margin in dict.fromkeys(known)))
    interior = copy_formula(body)
    for node in postorder([interior]):
        if isinstance(node, Select):
            node.indices = tuple(margin for margin in node.indices if margin not in known)
        node.operands = [_without_idle_select(operand) for operand in node.operands]
    with row.f.when(is_clear):
        yield interior
    with row.f.when(~is_clear):
        yield body


def _without_idle_select(node: Formula) -> Formula:
    return node.operands[0] if isinstance(node, Select) and not node.indices else node

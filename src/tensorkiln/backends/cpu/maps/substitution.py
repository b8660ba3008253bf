"""Making formulas from formulas. The originals are left as they are."""

from __future__ import annotations

import copy
from collections.abc import Callable, Container, Mapping, Sequence

from tensorkiln.graph import Size, Symbol, sizes
from tensorkiln.operators.elementwise import Binary
from tensorkiln.schedule.formulas import Apply, Formula, Select, dependencies, postorder


def rebuilt(root: Formula, change: Callable[[Formula], Formula]) -> Formula:
    """`change` gets a copy of each node, whose operands have been through it already."""
    new: dict[Formula, Formula] = {}
    for node in postorder([root]):
        new[node] = change(_copy(node, new))
    return new[root]


def substituted(root: Formula, counters: Mapping[Symbol, Size]) -> Formula:
    """With other values for some loops' counters. The nodes that depend on none are shared."""
    free, new = dependencies([root]), dict[Formula, Formula]()
    for node in (it for it in free if not free[it].isdisjoint(counters)):
        made = _copy(node, new)
        made.indices = tuple(sizes.substitute(index, counters) for index in node.indices)
        new[node] = _settled(made) if isinstance(made, Select) else made
    return new.get(root, root)


def assuming(root: Formula, margins: Container[Size]) -> Formula:
    """For where none of these margins is negative."""
    return rebuilt(root, lambda it: _without(it, margins) if isinstance(it, Select) else it)


def combined(combine: Binary, terms: Sequence[Formula]) -> Formula:
    """Combined in pairs, so that few steps wait for each other."""
    if len(terms) == 1:
        return terms[0]
    halves = terms[: len(terms) // 2], terms[len(terms) // 2 :]
    return Apply(terms[0].dtype, combine, operands=[combined(combine, half) for half in halves])


def _copy(node: Formula, new: Mapping[Formula, Formula]) -> Formula:
    made = copy.copy(node)
    made.operands = [new.get(operand, operand) for operand in node.operands]
    return made


def _settled(choice: Select) -> Formula:
    """Without the margins whose sign is now known."""
    if any(sizes.at_most(margin, -1) for margin in choice.indices):
        return choice.operands[1]
    return _without(choice, [margin for margin in choice.indices if sizes.at_most(0, margin)])


def _without(choice: Select, margins: Container[Size]) -> Formula:
    choice.indices = tuple(margin for margin in choice.indices if margin not in margins)
    return choice if choice.indices else choice.operands[0]

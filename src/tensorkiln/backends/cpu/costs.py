"""Rough costs of formulas, from which loops are vectorised and work is shared out."""

from __future__ import annotations

from tensorkiln.backends.cpu import arithmetic
from tensorkiln.graph import Size, Symbol, sizes
from tensorkiln.schedule import indexing
from tensorkiln.schedule.formulas import (
    Access,
    Apply,
    Formula,
    Lookup,
    Reduce,
    Select,
    Store,
    dependencies,
    postorder,
)
from tensorkiln.schedule.indexing import stride_along

_LONG_CHAIN = 12  # cycles
_FEW_TERMS = 3  # of a reduction that would leave most lanes idle
INTERLEAVED = 4  # vectors


def cycles(formula: Formula) -> int:
    """The cost of one vector of results, with each reduction's body counted once."""
    return sum(map(own_cycles, postorder([formula])))


def own_cycles(part: Formula) -> int:
    return arithmetic.cycles(part.op) if isinstance(part, Apply) else 1


def rounds(body: Formula, loops: tuple[Symbol, ...]) -> Size:
    """How many times the innermost parts of a body run."""
    parts = postorder([body])
    own = [loop for it in parts if isinstance(it, Reduce) for loop in it.loops if loop not in loops]
    longest = next((it.loops for it in parts if isinstance(it, Reduce) and it.loops[-1] in own), ())
    return indexing.trip_count((*loops, *longest))


def scattered(body: Formula, loop: Symbol) -> list[Access]:
    """The loads and stores whose elements are not neighbours along a loop."""
    needs = dependencies([body])
    lookups = [it for it in needs if isinstance(it, Lookup) and loop in needs[it.operands[0]]]
    from_data = {lookup.symbol for lookup in lookups}

    def is_scattered(access: Access) -> bool:
        stride = stride_along(access.offset, loop)
        is_even = stride is not None and sizes.at_most(0, stride) and sizes.at_most(stride, 1)
        return not is_even or not from_data.isdisjoint(sizes.symbols_in([access.offset]))

    return [part for part in needs if isinstance(part, Access) and is_scattered(part)]


def one_pass(root: Formula) -> list[Formula]:
    """The parts that are worked out in the same loop as the root."""
    parts = {root: None}
    pending = [root]
    while pending:
        for operand in pending.pop().operands:
            if operand not in parts and not isinstance(operand, Reduce):
                parts[operand] = None
                pending.append(operand)
    return list(parts)


def vectors_together(root: Formula, loop: Symbol) -> int:
    """How many vectors to interleave. One long chain of instructions keeps a processor waiting."""
    parts, needs = one_pass(root), dependencies([root])
    has_inner_loop = any(isinstance(it, Reduce) and loop in needs[it] for it in needs)
    if has_inner_loop or any(isinstance(it, Select | Lookup) for it in parts):
        return 1
    is_chained = isinstance(root, Reduce) or _LONG_CHAIN <= sum(map(own_cycles, parts)) < 100
    return INTERLEAVED if is_chained and not scattered(root, loop) else 1


def worth_vectorising(body: Formula, loop: Symbol, lanes: int) -> bool:
    gathers = scattered(body, loop)
    if any(isinstance(access, Store) for access in gathers):
        return False
    inner = [it for it in postorder([body]) if isinstance(it, Reduce) and loop not in it.loops]
    for part in (it for it in inner if not sizes.at_most(it.loops[-1].limit, _FEW_TERMS)):
        if scattered(part, loop) and worth_vectorising(part.operands[0], part.loops[-1], lanes):
            return False
    used = min(sizes.bounds(loop.limit)[1], lanes)
    return cycles(body) + 2 * lanes * len(gathers) < used * cycles(body)

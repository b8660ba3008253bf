"""A rough cost model of formulas, for choosing how to vectorise and how many tasks to make."""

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
_FEW_TERMS = 3  # a reduction this short would leave most lanes idle
MAX_INTERLEAVE = 4  # vectors


def cycles(formula: Formula) -> int:
    """The cost of one vector of results, with each reduction's body counted once."""
    return sum(map(_own_cycles, postorder([formula])))


def loop_cycles(formula: Formula) -> int:
    """Like `cycles`, without the inner reductions."""
    return sum(map(_own_cycles, same_loop(formula)))


def _own_cycles(node: Formula) -> int:
    return arithmetic.cycles(node.op) if isinstance(node, Apply) else 1


def trip_count(body: Formula, loops: tuple[Symbol, ...]) -> Size:
    """How many times the innermost loop of a kernel runs, reductions included."""
    nodes = postorder([body])
    own = [loop for it in nodes if isinstance(it, Reduce) for loop in it.loops if loop not in loops]
    longest = next((it.loops for it in nodes if isinstance(it, Reduce) and it.loops[-1] in own), ())
    return indexing.trip_count((*loops, *longest))


def non_contiguous(body: Formula, loop: Symbol) -> list[Access]:
    """The accesses that would become gathers or scatters if this loop were vectorised."""
    free = dependencies([body])
    lookups = [it for it in free if isinstance(it, Lookup) and loop in free[it.operands[0]]]
    from_data = {lookup.symbol for lookup in lookups}

    def is_non_contiguous(access: Access) -> bool:
        stride = stride_along(access.offset, loop)
        is_unit_stride = (
            stride is not None and sizes.at_most(0, stride) and sizes.at_most(stride, 1)
        )
        return not is_unit_stride or not from_data.isdisjoint(sizes.symbols_in([access.offset]))

    return [node for node in free if isinstance(node, Access) and is_non_contiguous(node)]


def same_loop(root: Formula) -> list[Formula]:
    """The nodes that are evaluated in the same loop as the root: all but inner reductions."""
    nodes = {root: None}
    pending = [root]
    while pending:
        for operand in pending.pop().operands:
            if operand not in nodes and not isinstance(operand, Reduce):
                nodes[operand] = None
                pending.append(operand)
    return list(nodes)


def interleave_factor(root: Formula, loop: Symbol) -> int:
    """How many vectors to process at once, to hide the latency of a long dependency chain."""
    nodes, free = same_loop(root), dependencies([root])
    has_inner_loop = any(isinstance(it, Reduce) and loop in free[it] for it in free)
    if has_inner_loop or any(isinstance(it, Select | Lookup) for it in nodes):
        return 1
    is_chained = isinstance(root, Reduce) or _LONG_CHAIN <= loop_cycles(root) < 100
    return MAX_INTERLEAVE if is_chained and not non_contiguous(root, loop) else 1


def worth_vectorising(body: Formula, loop: Symbol, lanes: int) -> bool:
    gathers = non_contiguous(body, loop)
    if any(isinstance(access, Store) for access in gathers):
        return False
    inner = [it for it in postorder([body]) if isinstance(it, Reduce) and loop not in it.loops]
    for node in (it for it in inner if not sizes.at_most(it.loops[-1].limit, _FEW_TERMS)):
        if non_contiguous(node, loop) and worth_vectorising(
            node.operands[0], node.loops[-1], lanes
        ):
            return False
    used = min(sizes.bounds(loop.limit)[1], lanes)
    return cycles(body) + 2 * lanes * len(gathers) < used * cycles(body)

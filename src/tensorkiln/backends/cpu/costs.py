"""A rough cost model of formulas, for choosing how to vectorise and how many tasks to make."""

from __future__ import annotations

from tensorkiln.backends.cpu import arithmetic
from tensorkiln.graph import Size, Symbol, sizes
from tensorkiln.schedule import indexing
from tensorkiln.schedule.formulas import (
    Access,
    Apply,
    Formula,
    Load,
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
_FEW_VECTORS = 128  # elements; more accumulators would only be more to combine
_MAX_SHUFFLED_STRIDE = 8
FEW_CHANNELS = 4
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


def lane_strides(body: Formula, loop: Symbol) -> dict[Access, Size | None]:
    """Each access's stride if this loop were vectorised, or None where it would have none."""
    free = dependencies([body])
    lookups = [it for it in free if isinstance(it, Lookup) and loop in free[it.operands[0]]]
    from_data = {lookup.symbol for lookup in lookups}
    return {
        it: stride_along(it.offset, loop)
        if from_data.isdisjoint(sizes.symbols_in(it.indices))
        else None
        for it in free
        if isinstance(it, Access)
    }


def non_contiguous(body: Formula, loop: Symbol) -> list[Access]:
    """The accesses that would take more than one whole vector if this loop were vectorised."""
    return [it for it, stride in lane_strides(body, loop).items() if not _is_contiguous(stride)]


def _is_contiguous(stride: Size | None) -> bool:
    return stride is not None and sizes.at_most(0, stride) and sizes.at_most(stride, 1)


def shuffled_stride(stride: Size | None) -> int | None:
    """The stride, if whole vectors and shuffles can stand in for a gather."""
    is_small = isinstance(stride, int) and abs(stride) <= _MAX_SHUFFLED_STRIDE
    return stride if isinstance(stride, int) and is_small and stride not in (0, 1) else None


def gathers(body: Formula, loop: Symbol) -> list[Load]:
    """The loads that would go lane by lane if this loop were vectorised."""
    return [
        it
        for it, stride in lane_strides(body, loop).items()
        if isinstance(it, Load) and not _is_contiguous(stride) and not shuffled_stride(stride)
    ]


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
    if isinstance(root, Reduce) and sizes.at_most(loop.limit, _FEW_VECTORS):
        return 1
    nodes, free = same_loop(root), dependencies([root])
    inner = [it for it in free if isinstance(it, Reduce) and loop in free[it]]
    if any(isinstance(it, Select | Lookup) for it in (*nodes, *postorder(inner))):
        return 1
    if inner:  # it walks down columns, and should take several cache lines from each row
        is_chained = not isinstance(root, Reduce) and cycles(root) < _LONG_CHAIN
    else:
        is_chained = isinstance(root, Reduce) or _LONG_CHAIN <= loop_cycles(root) < 100
    return MAX_INTERLEAVE if is_chained and not non_contiguous(root, loop) else 1


def worth_vectorising(body: Formula, loop: Symbol, lanes: int) -> bool:
    strides = {it: at for it, at in lane_strides(body, loop).items() if not _is_contiguous(at)}
    if any(isinstance(it, Store) and at != len(it.operands) for it, at in strides.items()):
        return False
    is_short = sizes.at_most(loop.limit, FEW_CHANNELS)
    inner = [it for it in postorder([body]) if isinstance(it, Reduce) and loop not in it.loops]
    for node in (it for it in inner if not sizes.at_most(it.loops[-1].limit, _FEW_TERMS)):
        is_poor = non_contiguous(node, loop) or (is_short and not gathers(node, node.loops[-1]))
        if is_poor and worth_vectorising(node.operands[0], node.loops[-1], lanes):
            return False
    moves = sum(2 * abs(shuffled_stride(stride) or lanes) for stride in strides.values())
    return cycles(body) + moves < min(sizes.bounds(loop.limit)[1], lanes) * cycles(body)

"""Fusing a loop's rounds into one kernel, where a round takes less time than calling kernels does.

The kernel runs a limited number of rounds, so that the loop can still be cancelled.
"""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.graph import Origin, Symbol, TensorType, guards, sizes
from tensorkiln.operators.control import Loop
from tensorkiln.schedule.buffers import Buffer
from tensorkiln.schedule.kernels import Map
from tensorkiln.schedule.rounds import Rounds, Skip
from tensorkiln.schedule.steps import Assign, Check, Jump, Label, Read, Step, Transfer
from tensorkiln.schedule.workload import workload_of
from tensorkiln.tensor.dtypes import DType

_MAX_STEPS = 64
_MAX_WORK = 8192  # operations and bytes in one round
_MAX_ROUNDS = 256  # in one call


def fuse_rounds(
    steps: list[Step], loop: Loop, going: Symbol, results: Sequence[Buffer], origin: Origin
) -> list[Step]:
    """Given the steps of a round, which set `going`, those of many rounds if that is faster."""
    state, stacks = results[: loop.carried], results[loop.carried :]
    checks = [it for it in steps if isinstance(it, Check) and loop.rounds not in it.guard.symbols]
    stages = [it for it in steps if not isinstance(it, Check | Assign)]
    if loop.varying or not _is_small(stages, results) or not _has_fixed_sizes(steps, loop, going):
        return steps
    blocks = {it: Buffer(it.type.with_size(0, _MAX_ROUNDS)) for it in stacks}
    items = {it.target: it for it in stages if isinstance(it, Transfer) and it.target in blocks}
    maps = [it for it in stages if isinstance(it, Map)]
    kernel = Rounds(
        _without_labels([it for it in stages if it not in items.values()]),
        state=list(state),
        items=[(items[it].source, blocks[it]) for it in stacks],
        going=going,
        limit=_MAX_ROUNDS,
        status=Buffer(TensorType(DType.int64, (2,))),
        origins=[origin for it in maps for origin in it.origins],
        covers=tuple(dict.fromkeys(origin for it in maps for origin in it.covers)) or (origin,),
        unfused="it is a loop's state",
    )
    count = sizes.fresh_symbol("ran")
    fused: list[Step] = [*checks, kernel, Read((going, count), kernel.status)]
    if stacks:
        total = loop.rounds + count
        fused += [Check(guards.within_symbol_limit(total), origin), Assign({loop.rounds: total})]
    for stack, item in items.items():
        start = (loop.rounds - count) * item.nbytes
        fused.append(Transfer(blocks[stack], stack, count * item.nbytes, start))
    return fused


def _is_small(stages: list[Step], results: Sequence[Buffer]) -> bool:
    """Temporaries count in full and by their bounds, since that is their room on the stack."""
    if len(stages) > _MAX_STEPS or not all(
        isinstance(it, Map | Transfer | Read | Jump | Label) for it in stages
    ):
        return False
    maps = [it for it in stages if isinstance(it, Map)]
    work = [size for it in maps for size in workload_of(it)]
    work += [it.nbytes for it in stages if isinstance(it, Transfer)]
    temporaries = {buffer for it in stages for buffer in it.writes}.difference(results)
    stack_bytes = sum(sizes.bounds(it.type.nbytes)[1] for it in temporaries)
    return stack_bytes <= _MAX_WORK and sizes.at_most(sizes.total(work), _MAX_WORK)


def _has_fixed_sizes(steps: list[Step], loop: Loop, going: Symbol) -> bool:
    """Whether a round reads and checks no sizes of its own, and jumps only forwards."""
    jumps = [it for it in steps if isinstance(it, Jump)]
    conditions = sizes.symbols_in(it.margin for it in jumps) | {going}
    for step in steps:
        match step:
            case Read() if not conditions.issuperset(step.symbols):
                return False
            case Assign() if step.values.keys() - {loop.rounds}:
                return False
            case Check() if step.depth:
                return False
    return all(steps.index(it) < steps.index(it.target) for it in jumps)


def _without_labels(stages: list[Step]) -> list[Map | Transfer | Read | Skip]:
    places = {
        it: sum(not isinstance(other, Label) for other in stages[:n]) for n, it in enumerate(stages)
    }
    return [
        Skip(it.margin, places[it.target]) if isinstance(it, Jump) else it
        for it in stages
        if isinstance(it, Map | Transfer | Read | Jump)
    ]

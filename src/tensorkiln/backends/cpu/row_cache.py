"""A row kernel passes over its row several times. Only the first works out what is costly."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from tensorkiln.backends.cpu import costs
from tensorkiln.backends.cpu.routine import Routine
from tensorkiln.graph import Symbol, TensorType
from tensorkiln.schedule.buffers import Buffer, flattened
from tensorkiln.schedule.formulas import Choose, Formula, Load, Reduce, Store, dependencies

_WORTH_KEEPING = 8  # cycles


def stash_shared_work(routine: Routine, body: Formula, row: Sequence[Symbol]) -> None:
    """Edits the formula: the first pass stores such parts in scratch memory; others load them."""
    needs = dependencies([body])
    reductions = [part for part in needs if isinstance(part, Reduce)]
    if any(isinstance(part, Choose) for part in needs) or any(it.loops != row for it in reductions):
        return
    passes = [costs.one_pass(root) for root in (*reductions, body)]
    readers = Counter(part for parts in passes for part in parts)
    stashes: dict[Formula, tuple[int, Store, Load]] = {}
    for number, parts in enumerate(passes):
        for part in (it for it in parts if readers[it] == 1):
            for port, operand in enumerate(part.operands):
                is_shared = readers[operand] > 1 and not needs[operand].isdisjoint(row)
                if is_shared and _own_cycles(operand) >= _WORTH_KEEPING:
                    if operand not in stashes:
                        stashes[operand] = (number, *_stash(routine, operand, row))
                    first, store, load = stashes[operand]
                    part.operands[port] = store if number == first else load


def _own_cycles(formula: Formula) -> int:
    return sum(map(costs.own_cycles, costs.one_pass(formula)))


def _stash(routine: Routine, formula: Formula, row: Sequence[Symbol]) -> tuple[Store, Load]:
    shape = tuple(loop.limit for loop in row)
    buffer = Buffer(TensorType(formula.dtype, shape))
    indices = (flattened(row, shape),)
    routine.private[buffer] = routine.scratch(buffer.type.nbytes)
    routine.changing.add(buffer)
    store = Store(formula.dtype, buffer, operands=[formula], indices=indices)
    return store, Load(formula.dtype, buffer, indices=indices)

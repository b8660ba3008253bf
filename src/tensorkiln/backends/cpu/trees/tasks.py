"""The division of an ensemble's rows among threads, and the choice of strategy for each block."""

from __future__ import annotations

import math

from tensorkiln.backends.cpu.routine import Routine
from tensorkiln.backends.cpu.trees.circuit import Circuit
from tensorkiln.backends.cpu.trees.ranks import ROWS
from tensorkiln.backends.cpu.trees.walk import WALKS, Walk, cycles_per_row
from tensorkiln.graph import sizes
from tensorkiln.runtime.assembler import Launch
from tensorkiln.schedule.kernels import Ensemble


def write_ensemble(routine: Routine, kernel: Ensemble) -> Launch:
    """A circuit takes as long for one row as for a block, so a few rows are walked even then."""
    f, rows, circuit = routine.f, kernel.rows, Circuit(kernel)
    walk_cycles = cycles_per_row(kernel)
    block_cycles = (
        ROWS * circuit.cycles_per_row(routine.target) if circuit.is_possible else math.inf
    )
    break_even = block_cycles / walk_cycles  # rows
    if break_even >= ROWS or sizes.at_most(rows, int(break_even)):
        work = rows * walk_cycles
        first, last, tasks = routine.split_by_work(sizes.ceildiv(rows, WALKS), work)
        Walk(routine, kernel).write(first * WALKS, (last * WALKS).min(routine.size(rows)))
        return routine.launch("tree walk", tasks, work)

    blocks = sizes.ceildiv(rows, ROWS)
    work = sizes.minimum(blocks * int(block_cycles), rows * walk_cycles)
    first, last, tasks = routine.split_by_work(blocks, work)
    with f.loop(first * ROWS, last * ROWS, ROWS) as start:
        count = (routine.size(rows) - start).min(ROWS)
        with f.when(count > int(break_even)):
            circuit.write(routine, start, count)
        with f.when(count <= int(break_even)):
            Walk(routine, kernel).write(start, start + count)
    return routine.launch("tree circuit", tasks, work)

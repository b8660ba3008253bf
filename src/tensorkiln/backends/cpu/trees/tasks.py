"""The division of an ensemble's rows among threads, and the choice of strategy for each block."""

from __future__ import annotations

from tensorkiln.backends.cpu.llvm import Val
from tensorkiln.backends.cpu.routine import Routine
from tensorkiln.backends.cpu.trees.circuit import Circuit
from tensorkiln.backends.cpu.trees.ranks import ROWS
from tensorkiln.backends.cpu.trees.sweep import Sweep
from tensorkiln.backends.cpu.trees.walk import WALKS, Walk, cycles_per_row
from tensorkiln.graph import Size, sizes
from tensorkiln.runtime.assembler import THREADS, Launch
from tensorkiln.schedule.kernels import Ensemble

_TASKS_PER_THREAD = 2  # few, since each reads all the trees


def write_ensemble(routine: Routine, kernel: Ensemble) -> Launch:
    """A circuit takes as long for one row as for a block, so a few rows do without it."""
    f, rows, circuit = routine.f, kernel.rows, Circuit(kernel)
    sweep, row_cycles = Sweep(kernel, routine.target), cycles_per_row(kernel)
    if is_swept := sweep.is_possible and sweep.cycles_per_row < row_cycles:
        row_cycles = sweep.cycles_per_row

    def write_rows(start: Val, stop: Val) -> None:
        walk = Walk(routine, kernel)
        return walk.write_swept(sweep, start, stop) if is_swept else walk.write(start, stop)

    few = ROWS  # the most rows that are quicker without the circuit
    if circuit.is_possible:
        few = int(ROWS * circuit.cycles_per_row(routine.target) / row_cycles)
    if few >= ROWS or sizes.at_most(rows, few):
        work = rows * row_cycles
        start, stop, tasks = _split(routine, rows, WALKS, WALKS, work)
        write_rows(start, stop)
        return routine.launch("tree sweep" if is_swept else "tree walk", tasks, work)

    work = sizes.minimum(rows, sizes.ceildiv(rows, ROWS) * (few + 1)) * row_cycles
    start, stop, tasks = _split(routine, rows, ROWS, few, work)
    with f.loop(start, stop, ROWS) as first:
        count = (stop - first).min(ROWS)
        with f.when(count > few):
            circuit.write(routine, first, count)
        with f.when(count <= few):
            write_rows(first, first + count)
    return routine.launch("tree circuit", tasks, work)


def _split(routine: Routine, rows: Size, block: int, few: int, work: Size) -> tuple[Val, Val, Size]:
    """Tasks get whole blocks of rows, unless there are only a few rows for each thread."""
    unit = 1 + (block - 1) * sizes.clamp(rows - few * THREADS, 0, 1)
    first, last, tasks = routine.split_by_work(sizes.ceildiv(rows, unit), work, _TASKS_PER_THREAD)
    return first * routine.size(unit), (last * routine.size(unit)).min(routine.size(rows)), tasks

"""A map kernel's function: the form that suits it, divided into tasks."""

from __future__ import annotations

from tensorkiln.backends.cpu.maps.borders import with_reductions_split
from tensorkiln.backends.cpu.maps.nests import MapWriter, row_ranks
from tensorkiln.backends.cpu.maps.tiles import TileWriter, tiling_of
from tensorkiln.backends.cpu.maps.unrolling import unrolled
from tensorkiln.backends.cpu.routine import Routine
from tensorkiln.runtime.assembler import Launch
from tensorkiln.schedule.kernels import Map


def write_map(routine: Routine, kernel: Map) -> Launch:
    writer: TileWriter | MapWriter
    if tiling := tiling_of(kernel):
        writer = TileWriter(routine, kernel, tiling)
    else:
        writer = MapWriter(routine, with_reductions_split(unrolled(kernel)))
    first, last, tasks = routine.split_by_work(writer.units, writer.work)
    writer.write(first, last)
    return routine.launch("rows" if row_ranks(kernel) else "map", tasks, writer.work)

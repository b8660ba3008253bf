"""Pipelines, such as attention: a task takes its rows through all the stages, a block at a time."""

from __future__ import annotations

import math

from tensorkiln.backends.cpu.gemm.macrokernel import ProductWriter
from tensorkiln.backends.cpu.gemm.packing import WeightPacker
from tensorkiln.backends.cpu.llvm import part_of
from tensorkiln.backends.cpu.maps import MapWriter
from tensorkiln.backends.cpu.routine import Routine
from tensorkiln.graph import sizes
from tensorkiln.graph.sizes import ceildiv
from tensorkiln.runtime.assembler import THREADS, Launch
from tensorkiln.schedule.kernels import Contraction, Map, Pipeline

_TASKS_PER_THREAD = 4


def write_pipeline(routine: Routine, packer: WeightPacker, kernel: Pipeline) -> Launch:
    f, size = routine.f, routine.size
    head, *middle, tail = kernel.stages
    assert isinstance(head, Contraction)
    assert isinstance(tail, Contraction)
    routine.changing.update(kernel.between)
    opening, closing = (ProductWriter(routine, packer, stage) for stage in (head, tail))
    row_writers = [MapWriter(routine, stage) for stage in middle if isinstance(stage, Map)]
    batches, rows = head.batch.limit, head.row.limit
    height = math.lcm(opening.tile.height, closing.tile.height)
    blocks = ceildiv(rows, height)
    parts = sizes.minimum(ceildiv(THREADS * _TASKS_PER_THREAD, sizes.maximum(batches, 1)), blocks)
    row_bytes = {it: head.column.limit * it.type.dtype.itemsize for it in kernel.between}
    memory = {it: routine.scratch(height * nbytes) for it, nbytes in row_bytes.items()}

    first, last, tasks = routine.share_evenly(batches * parts)
    with f.loop(first, last) as unit:
        batch, part = unit // size(parts), unit % size(parts)
        opening.pack_once(batch)
        closing.pack_once(batch)
        with f.loop(*part_of(part, size(blocks), size(parts))) as block:
            start, stop = block * height, ((block + 1) * height).min(size(rows))
            earlier = batch * size(rows)
            for buffer, nbytes in row_bytes.items():  # as if all the rows before were there too
                routine.private[buffer] = memory[buffer] + -((earlier + start) * size(nbytes))
            opening.write(batch, (start, stop), opening.all_panels, height)
            for writer in row_writers:
                writer.write(earlier + start, earlier + stop)
            closing.write(batch, (start, stop), closing.all_panels, height)
    work = sizes.total([opening.work, closing.work, *(writer.work for writer in row_writers)])
    return routine.launch("pipeline", tasks, work)

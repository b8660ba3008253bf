"""A pipeline: two GEMMs and the row kernels between them, whose rows stay in the cache."""

from __future__ import annotations

import math

from tensorkiln.backends.cpu.gemm.macrokernel import Macrokernel
from tensorkiln.backends.cpu.gemm.packing import WeightPacker
from tensorkiln.backends.cpu.llvm import part_of
from tensorkiln.backends.cpu.maps import MapWriter
from tensorkiln.backends.cpu.routine import Routine
from tensorkiln.graph import Size, sizes
from tensorkiln.graph.sizes import ceildiv
from tensorkiln.runtime.assembler import THREADS, Launch
from tensorkiln.schedule.kernels import Contraction, Map, Pipeline, Weights

_TASKS_PER_THREAD = 4
_MIN_BLOCKS, _MAX_TILES = 32, 4


def write_pipeline(routine: Routine, packer: WeightPacker, kernel: Pipeline) -> Launch:
    """A task takes its rows through all stages, a few at a time, as in flash attention."""
    f, size = routine.f, routine.size
    head, *middle, tail = kernel.stages
    assert isinstance(head, Contraction)
    assert isinstance(tail, Contraction)
    routine.mutable.update(kernel.intermediates)
    first_gemm, last_gemm = (Macrokernel(routine, packer, stage) for stage in (head, tail))
    row_writers = [MapWriter(routine, stage) for stage in middle if isinstance(stage, Map)]
    batches, rows = head.batch.limit, head.row.limit
    height: Size = math.lcm(first_gemm.micro.mr, last_gemm.micro.mr)
    if isinstance(head.right, Weights):  # such layers are small, so a block's overhead would show
        height *= sizes.clamp(rows // (height * _MIN_BLOCKS), 1, _MAX_TILES)
    blocks = ceildiv(rows, height)
    wanted = ceildiv(THREADS * _TASKS_PER_THREAD, sizes.maximum(batches, 1))
    parts = sizes.minimum(wanted, blocks)
    row_bytes = {it: head.column.limit * it.type.dtype.itemsize for it in kernel.intermediates}
    memory = {it: routine.scratch(height * nbytes) for it, nbytes in row_bytes.items()}

    first, last, tasks = routine.split(batches * parts)
    with f.loop(first, last) as item:
        batch, part = item // size(parts), item % size(parts)
        first_gemm.prepack(batch)
        last_gemm.prepack(batch)
        with f.loop(*part_of(part, size(blocks), size(parts))) as block:
            start, stop = block * size(height), ((block + 1) * size(height)).min(size(rows))
            batch_start = batch * size(rows)
            # The stages index whole tensors, so the base addresses are moved back to row 0.
            for buffer, nbytes in row_bytes.items():
                skipped = (batch_start + start) * size(nbytes)
                routine.thread_local[buffer] = memory[buffer] + -skipped
            first_gemm.write(batch, (start, stop), first_gemm.all_panels, height)
            for writer in row_writers:
                writer.write(batch_start + start, batch_start + stop)
            last_gemm.write(batch, (start, stop), last_gemm.all_panels, height)
    work = sizes.total([first_gemm.work, last_gemm.work, *(writer.work for writer in row_writers)])
    return routine.launch("pipeline", tasks, work)

"""Cutting a product into tasks: a block of rows by a group of panels."""

from __future__ import annotations

import math

from tensorkiln.backends.cpu.gemm.macrokernel import ProductWriter
from tensorkiln.backends.cpu.gemm.packing import WeightPacker
from tensorkiln.backends.cpu.llvm import part_of
from tensorkiln.backends.cpu.maps import MapWriter
from tensorkiln.backends.cpu.routine import Routine
from tensorkiln.graph import Size, sizes
from tensorkiln.graph.sizes import ceildiv
from tensorkiln.runtime.assembler import THREADS, Launch
from tensorkiln.schedule.kernels import Contraction, Map, Pipeline

_MOST_TILES = 40  # in a block of rows
_FEWEST_TILES = 4  # below this a panel is not used enough to pay for fetching it
_TASKS_PER_THREAD = 6

_PIPELINE_TASKS_PER_THREAD = 4


def write_gemm(routine: Routine, packer: WeightPacker, kernel: Contraction) -> Launch:
    """Threads start on neighbouring tasks, so the tasks' order decides what they divide."""
    writer, size = ProductWriter(routine, packer, kernel), routine.size
    batches, rows, height = kernel.batch.limit, kernel.row.limit, writer.tile.height
    tiles, panels = ceildiv(rows, height), writer.panels
    wanted = ceildiv(THREADS * _TASKS_PER_THREAD, sizes.maximum(batches, 1))
    by_rows = _is_better_by_rows(kernel)
    for_threads = sizes.maximum(ceildiv(wanted, sizes.maximum(panels, 1)), by_rows * THREADS)
    for_threads = sizes.minimum(for_threads, tiles // _FEWEST_TILES)
    blocks = sizes.maximum(ceildiv(tiles, _MOST_TILES), for_threads, sizes.minimum(tiles, 1))
    groups = sizes.minimum(ceildiv(wanted, sizes.maximum(blocks, 1)), panels)

    first, last, tasks = routine.share_evenly(batches * blocks * groups)
    with routine.f.loop(first, last) as unit:
        batch, part = unit // size(blocks * groups), unit % size(blocks * groups)
        by_columns = size(by_rows).equals(0)
        block = by_columns.select(part % size(blocks), part // size(groups))
        group = by_columns.select(part // size(blocks), part % size(groups))
        start, stop = part_of(block, size(tiles), size(blocks))
        row_range = (start * height, (stop * height).min(size(rows)))
        panel_range = part_of(group, size(panels), size(groups))
        writer.write(batch, row_range, panel_range, sizes.minimum(tiles, _MOST_TILES) * height)
    kind = "product" if kernel.tap.limit == 1 else "convolution"
    return routine.launch(kind, tasks, writer.work)


def _is_better_by_rows(kernel: Contraction) -> Size:
    """1 or 0. Dividing columns saves reading the weights twice, but rows then change cores."""
    rows, depth, columns = kernel.row.limit, kernel.inner.limit, kernel.column.limit
    return sizes.clamp(2 * rows * (depth + columns) - kernel.tap.limit * depth * columns, 0, 1)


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
    parts = sizes.minimum(
        ceildiv(THREADS * _PIPELINE_TASKS_PER_THREAD, sizes.maximum(batches, 1)), blocks
    )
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

"""Cutting a product into tasks: a block of rows by a group of panels."""

from __future__ import annotations

from tensorkiln.backends.cpu.gemm.macrokernel import ProductWriter
from tensorkiln.backends.cpu.gemm.packing import WeightPacker
from tensorkiln.backends.cpu.llvm import part_of
from tensorkiln.backends.cpu.routine import Routine
from tensorkiln.graph import Size, sizes
from tensorkiln.graph.sizes import ceildiv
from tensorkiln.runtime.assembler import THREADS, Launch
from tensorkiln.schedule.kernels import Contraction

_MOST_TILES = 40  # in a block of rows
_FEWEST_TILES = 4  # below this a panel is not used enough to pay for fetching it
_TASKS_PER_THREAD = 6


def write_contraction(routine: Routine, packer: WeightPacker, kernel: Contraction) -> Launch:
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

"""The outermost loops: dividing a GEMM into tasks for the threads."""

from __future__ import annotations

from tensorkiln.backends.cpu.gemm.blocks.macrokernel import BlockMacrokernel
from tensorkiln.backends.cpu.gemm.gemv import is_gemv, write_gemv
from tensorkiln.backends.cpu.gemm.macrokernel import Macrokernel
from tensorkiln.backends.cpu.gemm.packing import WeightPacker
from tensorkiln.backends.cpu.llvm import part_of
from tensorkiln.backends.cpu.points import Point
from tensorkiln.backends.cpu.routine import Routine
from tensorkiln.graph import Size, sizes
from tensorkiln.graph.sizes import ceildiv
from tensorkiln.runtime.assembler import THREADS, Launch
from tensorkiln.schedule.kernels import Contraction

_MAX_TILES = 40  # in a block of rows; MC is this times MR
_MIN_TILES = 4  # with fewer, a panel is not reused enough to pay for fetching it
_TASKS_PER_THREAD = 6
_MIN_PANELS_PER_PACK = 48


def write_gemm(routine: Routine, packer: WeightPacker, kernel: Contraction) -> Launch:
    """A task is a block of rows by a group of panels.

    Each thread starts on a range of consecutive tasks, so their order decides whether threads
    divide M or N.
    """
    macro = (BlockMacrokernel if kernel.blocks else Macrokernel)(routine, packer, kernel)
    size = routine.size
    batches, rows, mr = kernel.batch.limit, kernel.row.limit, macro.micro.mr
    tiles, panels = ceildiv(rows, mr), macro.panels
    if macro.packs_a:
        by_rows: Size = 1
        blocks, groups = _parts_for_packed_rows(tiles, panels)
    else:
        by_rows = _should_split_rows(kernel)
        blocks, groups = _parts(tiles, panels, batches, by_rows)
    if (gemv := is_gemv(kernel)) != 0:  # longer runs of a row are read faster
        sharing = ceildiv(THREADS, sizes.maximum(batches, 1))
        groups = sizes.minimum(groups, sharing + (1 - gemv) * panels)

    first, last, tasks = routine.split(batches * blocks * groups)
    with routine.f.loop(first, last) as item:
        batch, part = item // size(blocks * groups), item % size(blocks * groups)
        by_columns = size(by_rows).equals(0)
        block = by_columns.select(part % size(blocks), part // size(groups))
        group = by_columns.select(part // size(blocks), part % size(groups))
        start, stop = part_of(block, size(tiles), size(blocks))
        row_range = (start * mr, (stop * mr).min(size(rows)))
        panel_range = part_of(group, size(panels), size(groups))
        for is_one_row in [gemv] if isinstance(gemv, int) else routine.f.cases(size(gemv), [0, 1]):
            if is_one_row:
                write_gemv(macro, kernel, Point(routine, {kernel.batch: batch}), panel_range)
            else:
                macro.write(batch, row_range, panel_range, sizes.minimum(tiles, _MAX_TILES) * mr)
    kind = "product" if kernel.tap.limit == 1 else "convolution"
    return routine.launch(kind, tasks, macro.work)


def _parts(tiles: Size, panels: Size, batches: Size, by_rows: Size) -> tuple[Size, Size]:
    """How many blocks of rows, and how many groups of panels."""
    wanted = ceildiv(THREADS * _TASKS_PER_THREAD, sizes.maximum(batches, 1))
    for_threads = sizes.maximum(ceildiv(wanted, sizes.maximum(panels, 1)), by_rows * THREADS)
    for_threads = sizes.minimum(for_threads, tiles // _MIN_TILES)
    blocks = sizes.maximum(ceildiv(tiles, _MAX_TILES), for_threads, 1)
    groups = sizes.minimum(ceildiv(wanted, blocks), panels)
    return _filling_threads(blocks, batches * groups, tiles), groups


def _filling_threads(blocks: Size, tasks_each: Size, tiles: Size) -> Size:
    """More blocks, and smaller ones, for the threads that would be idle during the last tasks."""
    places = ceildiv(blocks * tasks_each, THREADS) * THREADS
    return sizes.minimum(places // sizes.maximum(tasks_each, 1), tiles)


def _parts_for_packed_rows(tiles: Size, panels: Size) -> tuple[Size, Size]:
    """Like `_parts`. Each group packs the rows again, so N is split only for idle threads.

    A very wide product is split further, so that a slow thread's work can be stolen.
    """
    sharing = sizes.clamp(tiles // _MIN_TILES, 1, THREADS)  # threads that have rows of their own
    blocks = ceildiv(ceildiv(tiles, _MAX_TILES), sharing) * sharing
    groups = ceildiv(THREADS, sharing)
    spare = panels // (groups * sizes.maximum(blocks, 1) * _MIN_PANELS_PER_PACK)
    groups = sizes.minimum(groups * sizes.clamp(spare, 1, _TASKS_PER_THREAD), panels)
    return _filling_threads(blocks, groups, tiles), groups


def _should_split_rows(kernel: Contraction) -> Size:
    """1 or 0. Splitting N lets each thread read less of B, but moves A and C between cores."""
    m, k, n = kernel.row.limit, kernel.inner.limit, kernel.column.limit
    return sizes.clamp(2 * m * (k + n) - kernel.tap.limit * k * n, 0, 1)

"""Which function writes the kernel of each standalone operator."""

from __future__ import annotations

from collections.abc import Callable

from tensorkiln.backends.cpu.routine import Routine
from tensorkiln.backends.cpu.standalone.compaction import write_count, write_listing
from tensorkiln.backends.cpu.standalone.determinants import write_elimination
from tensorkiln.backends.cpu.standalone.fourier import write_fourier
from tensorkiln.backends.cpu.standalone.interpolation import write_interpolation
from tensorkiln.backends.cpu.standalone.regions import write_blend
from tensorkiln.backends.cpu.standalone.sorting import write_row_sort, write_search, write_selection
from tensorkiln.backends.cpu.standalone.suppression import write_picks, write_suppression
from tensorkiln.runtime.assembler import Launch
from tensorkiln.schedule.kernels import OperatorKernel
from tensorkiln.schedule.primitives import Standalone
from tensorkiln.schedule.standalone import (
    compaction,
    fourier,
    regions,
    sorting,
    suppression,
    unchanged,
)

_WRITERS: dict[type[Standalone], Callable[[Routine, OperatorKernel], Launch]] = {
    sorting.SmallestKeys: write_selection,
    sorting.SortedKeyRows: write_row_sort,
    compaction.CountTrue: write_count,
    compaction.ListTrue: write_listing,
    suppression.PickBoxes: write_suppression,
    suppression.ListPicks: write_picks,
    regions.ChannelsLastBlend: write_blend,
    fourier.FastFourier: write_fourier,
    unchanged.Elimination: write_elimination,
    unchanged.Interpolation: write_interpolation,
    unchanged.BinarySearch: write_search,
}


def write_operator(routine: Routine, kernel: OperatorKernel) -> Launch:
    return _WRITERS[type(kernel.op)](routine, kernel)

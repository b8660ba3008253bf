"""A depthwise convolution and its neighbours in one kernel, which takes an image band by band.

A band is a range of the stencil's strips, small enough for all its intermediates to stay in the L2
cache. The head's result is kept by *slabs*: the rows of an image, the planes of a volume, or the
pixels of a signal. Those that the next band reads too are moved to the start of the memory.
"""

from __future__ import annotations

import math

from tensorkiln.backends.cpu.convolution.depthwise import DepthwiseWriter
from tensorkiln.backends.cpu.gemm.macrokernel import Macrokernel
from tensorkiln.backends.cpu.gemm.packing import WeightPacker
from tensorkiln.backends.cpu.llvm import I8, Val, Variable
from tensorkiln.backends.cpu.maps import MapWriter, row_ranges
from tensorkiln.backends.cpu.routine import Routine
from tensorkiln.graph import Size, sizes
from tensorkiln.graph.sizes import ceildiv
from tensorkiln.runtime.assembler import THREADS, Launch
from tensorkiln.schedule import indexing
from tensorkiln.schedule.bands import pixel_bytes
from tensorkiln.schedule.kernels import Bands, Contraction, Map, Stencil

_CACHE_SHARE = 4  # a band's intermediates take this part of the cache
_MAX_TASKS_PER_THREAD = 4
_SLABS_PER_OVERLAP = 16  # a thread gets more tasks only if each has this many for one redone


def write_bands(routine: Routine, packer: WeightPacker, kernel: Bands) -> Launch:
    return _BandWriter(routine, packer, kernel).write()


class _BandWriter:
    def __init__(self, routine: Routine, packer: WeightPacker, kernel: Bands) -> None:
        self._routine, self._f = routine, routine.f
        routine.mutable.update(kernel.intermediates)
        (stencil,) = (it for it in kernel.stages if isinstance(it, Stencil))
        middle = kernel.stages.index(stencil)
        self._stencil, self._depthwise = stencil, DepthwiseWriter(routine, stencil)
        self._head = kernel.stages[0] if middle else None
        self._writers = {
            stage: Macrokernel(routine, packer, stage)
            if isinstance(stage, Contraction)
            else MapWriter(routine, stage)
            for stage in kernel.stages
            if isinstance(stage, Contraction | Map)
        }
        self._tail, self._kept = kernel.stages[middle + 1 :], kernel.stages[middle:-1]
        positions = stencil.loops[1:-1]
        self._image_strips = indexing.trip_count(positions[:-1]) * self._depthwise.row_strips
        self._slab_pixels = sizes.maximum(indexing.trip_count(positions[1:]), 1)
        self._slab_strips: Size = 1
        if len(positions) > 1:
            self._slab_strips = indexing.trip_count(positions[1:-1]) * self._depthwise.row_strips
        window = stencil.windows[0]
        self._overlap = max(window.span - window.stride, 0) if self._head else 0  # in slabs
        self._band = self._band_strips()

    def write(self) -> Launch:
        f, size = self._f, self._routine.size
        unit, per_thread = self._task_size()
        work = sizes.total(it.work for it in (self._depthwise, *self._writers.values()))
        units = self._image_strips // unit
        images = self._stencil.loops[0].limit
        first, last, tasks = self._routine.split_by_work(images * units, work, per_thread)
        extents = [size(images), size(sizes.maximum(units, 1))]
        for (image,), first_unit, end_unit in row_ranges(first, last, extents):
            held = Variable(f.integer(0)), Variable(f.integer(0))
            end = end_unit * size(unit)
            with f.loop(first_unit * size(unit), end, size(self._band)) as start:
                self._write_band(image, start, (start + size(self._band)).min(end), held)
        return self._routine.launch("bands", tasks, work)

    def _band_strips(self) -> Size:
        nbytes = sizes.total(map(pixel_bytes, self._kept))
        if self._head:
            nbytes += pixel_bytes(self._head) * math.prod(it.stride for it in self._stencil.windows)
        strip_bytes = sizes.maximum(nbytes * self._depthwise.length, 1)
        fitting = self._routine.target.cache_bytes // _CACHE_SHARE // strip_bytes
        if self._head:  # whole slabs, and no fewer than are moved for each band
            slab = sizes.maximum(self._slab_strips, 1)
            fitting = sizes.maximum(fitting // slab, self._overlap, 1) * slab
        return sizes.maximum(sizes.minimum(fitting, self._image_strips), 1)

    def _task_size(self) -> tuple[Size, Size]:
        """The strips that a task has a multiple of, and the most tasks for each thread."""
        if not self._head:
            return 1, _MAX_TASKS_PER_THREAD
        slabs = indexing.trip_count(self._stencil.loops[:2])
        read = slabs * self._stencil.windows[0].stride
        each = read // (THREADS * _SLABS_PER_OVERLAP * max(self._overlap, 1))
        unit = sizes.maximum(self._slab_strips * sizes.minimum(slabs // THREADS, 1), 1)
        return unit, sizes.clamp(each, 1, _MAX_TASKS_PER_THREAD)

    def _write_band(self, image: Val, start: Val, stop: Val, held: tuple[Variable, ...]) -> None:
        routine, size = self._routine, self._routine.size
        first, end = self._pixel(start), self._pixel(stop)
        most = self._band * self._depthwise.length
        if isinstance(self._head, Contraction):
            slab = size(self._slab_pixels)
            count = ceildiv(most, self._slab_pixels) + 1
            self._write_head(self._head, image, (first // slab, (end - 1) // slab), count, held)
        before = image * size(indexing.trip_count(self._stencil.loops[1:-1]))
        rows = before + first, before + end
        # The stages index whole tensors, so the base addresses are moved back to pixel 0.
        for stage in self._kept:
            memory = routine.scratch(most * pixel_bytes(stage))
            routine.thread_local[stage.store.buffer] = memory + -rows[0] * size(pixel_bytes(stage))
        before = image * size(self._image_strips)
        self._depthwise.write(before + start, before + stop)
        for writer in (self._writers[it] for it in self._writers if it in self._tail):
            if isinstance(writer, MapWriter):
                writer.write(*rows)
            else:
                writer.write(self._f.integer(0), rows, writer.all_panels, most)

    def _pixel(self, strip: Val) -> Val:
        """The first of a strip, within its image."""
        size = self._routine.size
        strips = size(sizes.maximum(self._depthwise.row_strips, 1))
        width = size(self._stencil.loops[-2].limit)
        return strip // strips * width + strip % strips * self._depthwise.length

    def _write_head(
        self,
        head: Contraction,
        image: Val,
        outputs: tuple[Val, Val],
        most_outputs: Size,
        held: tuple[Variable, ...],
    ) -> None:
        """Compute the slabs that are read from the first to the last output slab, unless `held`."""
        f, routine, size = self._f, self._routine, self._routine.size
        window, (axis, *others) = self._stencil.windows[0], self._stencil.places
        pixels, vector = indexing.trip_count(others), I8.times(routine.target.vector_bytes)
        capacity = sizes.minimum((most_outputs - 1) * window.stride + window.span, axis.limit)
        slab_bytes = pixels * pixel_bytes(head)
        memory = routine.scratch(capacity * slab_bytes + vector.nbytes)
        first, end = (
            (output * window.stride - size(window.before - reach)).max(0).min(size(axis.limit))
            for output, reach in zip(outputs, (0, window.span), strict=True)
        )
        old_first, old_end = (it.get() for it in held)
        missing = old_end.max(first)
        source = memory + (first - old_first) * size(slab_bytes)
        with f.loop(0, (missing - first) * size(slab_bytes), vector.nbytes) as offset:
            f.store(f.load(vector, source + offset), memory + offset)
        before = image * size(axis.limit)
        routine.thread_local[head.store.buffer] = memory + -(before + first) * size(slab_bytes)
        writer = self._writers[head]
        assert isinstance(writer, Macrokernel)
        rows = (before + missing) * size(pixels), (before + end) * size(pixels)
        with f.when(missing < end):
            writer.write(f.integer(0), rows, writer.all_panels, capacity * pixels)
        held[0].set(first)
        held[1].set(end)

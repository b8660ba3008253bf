"""The depthwise microkernel. It sums a *strip*: adjacent outputs of a row, which share their loads.

Its caller lists the *lines* that the row reads, one for each tap of the outer axes. From those it
makes an indirection buffer, in which padding is a pointer like any other, and which serves all the
channels. Sizes are arguments, so that layers with the same window share one function.

In a group of several channels, the lanes of each group are rotated between rounds of the taps, so
that every input channel passes every filter.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from tensorkiln.backends.cpu import casts, summation
from tensorkiln.backends.cpu.convolution.sums import even_part, shifts, slide, summing_loop
from tensorkiln.backends.cpu.llvm import I1, I8, I32, I64, PTR, Function, Module, Val, Variable
from tensorkiln.graph import Size, sizes
from tensorkiln.graph.estimates import estimate_in_image
from tensorkiln.operators.windows import Window
from tensorkiln.runtime.target import Target
from tensorkiln.schedule.kernels import Stencil
from tensorkiln.tensor.dtypes import DType

MAX_CHANNELS = 256  # in one call, so that the sums stay in the L1 cache
_MAX_LENGTH = 14
_USUAL_LENGTH = 8  # in a row of unknown length, whose last strip is partly wasted
_FIELDS = (PTR, I64, PTR)
LINE_BYTES = sum(it.nbytes for it in _FIELDS)


class Line(NamedTuple):
    pixels: Val  # the address of the first
    width: Val  # 0 if the whole line is padding
    weights: Val  # the address of its first tap

    def store(self, lines: Val, number: Val) -> None:
        for field, value in enumerate(self):
            value.function.store(value, (lines + number * LINE_BYTES).offset(I64, field))

    @staticmethod
    def load(lines: Val, number: Val) -> Line:
        f, start = lines.function, lines + number * LINE_BYTES
        return Line(*(f.load(type, start.offset(I64, n)) for n, type in enumerate(_FIELDS)))


class Strip(NamedTuple):
    """The arguments of one call."""

    lines: Val
    line_count: Val
    start: Val  # the place in a line that the first tap of the first output reads
    pixel_bytes: Val  # from one pixel of a line to the next
    weight_bytes: Val  # from one row of the weights to the next
    padding: Val  # a pixel that holds the fill
    skips_padding: Val  # whether products with it are sure to be 0
    first_channel: Val
    end_channel: Val
    indirection: Val  # scratch memory
    sums: Val  # for the first channel; a vector's room must come before it


_PARAMETERS = (PTR, I64, I64, I64, I64, PTR, I1, I64, I64, PTR, PTR)


class _Chunks(NamedTuple):
    """A run of a line's taps, in `parts` of `taps` each, whose weights fit in registers."""

    first_tap: int
    parts: int
    taps: int


@dataclass(frozen=True)
class StripKernel:
    source: DType
    weights: DType
    dtype: DType
    lanes: int
    window: Window  # of the last axis, without its padding
    group_size: int
    unrolled: int  # taps
    length: int  # outputs
    is_narrow: bool  # there may be fewer channels than lanes
    is_long: bool  # the sums need compensation

    @staticmethod
    def choose(target: Target, kernel: Stencil) -> StripKernel:
        window, lanes = kernel.windows[-1].unpadded(), target.vector_bytes // kernel.dtype.itemsize
        registers = target.registers - 2 - (kernel.source.dtype is not kernel.dtype)
        unrolled = even_part(window.taps, registers // 2 if kernel.group_size == 1 else 3)
        limit = registers - unrolled
        if kernel.group_size > 1:  # then the inputs are held too
            fitting = (n for n in range(1, registers) if n + len(shifts(window, n, 3)) < registers)
            limit = max(fitting)
        extent = kernel.loops[-2].limit
        if isinstance(extent, int):
            length = even_part(extent, min(limit, _MAX_LENGTH))
        else:
            is_wide = (
                unrolled > 3 and estimate_in_image(extent, len(kernel.windows)) > 4 * _MAX_LENGTH
            )
            length = min(limit, _MAX_LENGTH if is_wide else _USUAL_LENGTH)
        return StripKernel(
            *(kernel.source.dtype, kernel.weights.dtype, kernel.dtype, lanes),
            *(window, kernel.group_size, unrolled, length),
            is_narrow=not sizes.at_most(lanes, kernel.loops[-1].limit),
            is_long=kernel.dtype.is_float and not sizes.at_most(kernel.tap.limit, summation.BLOCK),
        )

    @property
    def vector_bytes(self) -> int:
        return self.lanes * self.dtype.itemsize

    @property
    def sums_stride(self) -> int:
        """The bytes from one output's sums to the next's."""
        return MAX_CHANNELS * self.dtype.itemsize + self.vector_bytes

    @property
    def chunks(self) -> list[_Chunks]:
        whole, rest = divmod(self.window.taps, self.unrolled)
        last = [_Chunks(self.window.taps - rest, 1, rest)] if rest else []
        return [_Chunks(0, whole, self.unrolled), *last]

    @property
    def entry_bytes(self) -> int:
        """An entry of the indirection buffer has pointers to a chunk's inputs and its weights."""
        pointers = len(shifts(self.window, self.length, self.unrolled)) + 1
        return math.ceil(pointers * PTR.nbytes / self.vector_bytes) * self.vector_bytes

    def indirection_bytes(self, lines: Size) -> Size:
        return lines * sum(it.parts for it in self.chunks) * self.entry_bytes

    def call(self, f: Function, strip: Strip) -> None:
        f.invoke(f.module.helper("strip", partial(_write_strip, f.module, self), self), *strip)


def _write_strip(module: Module, kernel: StripKernel) -> Function:
    return _StripWriter(Function(module, _PARAMETERS), kernel).write()


class _StripWriter:
    def __init__(self, f: Function, kernel: StripKernel) -> None:
        self._f, self._kernel, self._strip = f, kernel, Strip(*f.parameters)
        self._vector = casts.register_type(kernel.dtype).times(kernel.lanes)
        count = self._strip.end_channel.resized(I32)
        self._mask = f.numbers(I32, range(kernel.lanes)) < count if kernel.is_narrow else None

    def write(self) -> Function:
        f, kernel, strip = self._f, self._kernel, self._strip
        terms = kernel.unrolled * kernel.group_size  # of an entry
        block = summation.BLOCK // terms if kernel.is_long else None
        bounds = [f.integer(0)]
        for chunks in kernel.chunks:
            bounds.append(self._list_entries(chunks, bounds[-1]))
        with f.loop(strip.first_channel, strip.end_channel, kernel.lanes) as first:
            # The last vector overlaps the one before it, and so needs no mask.
            channel = first.min(strip.end_channel - kernel.lanes).max(0)
            sums = [Variable(f.constant(self._vector, 0)) for _ in range(kernel.length)]
            for chunks, start, stop in zip(kernel.chunks, bounds, bounds[1:], strict=False):
                for entry in summing_loop(start, stop, kernel.entry_bytes, sums, block):
                    self._add_products(strip.indirection + entry, chunks.taps, channel, sums)
            results = strip.sums.offset(self._vector.scalar, channel - strip.first_channel)
            for number, total in enumerate(sums):
                f.store(total.get(), results + number * kernel.sums_stride)
        return f

    def _list_entries(self, chunks: _Chunks, start: Val) -> Val:
        """Extend the indirection buffer from this offset, and return its new end."""
        f, kernel, strip, end = self._f, self._kernel, self._strip, Variable(start)
        places = shifts(kernel.window, kernel.length, chunks.taps)
        spread = f.numbers(I64, places + [0] * (kernel.entry_bytes // PTR.nbytes - len(places)))
        last_tap = chunks.first_tap + chunks.parts * chunks.taps
        with f.loop(0, strip.line_count) as number:
            line = Line.load(strip.lines, number)
            with f.loop(chunks.first_tap, last_tap, chunks.taps) as tap:
                place, offset = strip.start + tap * kernel.window.dilation, end.get()
                is_inside = (spread + place).compare("ult", line.width)
                corner = line.pixels + place * strip.pixel_bytes
                pixels = corner.offset(I8, spread * strip.pixel_bytes)
                entry = strip.indirection + offset
                f.store(is_inside.select(pixels, strip.padding), entry)
                weights = line.weights + tap * kernel.group_size * strip.weight_bytes
                f.store(weights, entry.offset(PTR, len(places)))
                is_needed = is_inside.any() | ~strip.skips_padding
                end.set(is_needed.select(offset + kernel.entry_bytes, offset))
        return end.get()

    def _add_products(self, entry: Val, taps: int, channel: Val, sums: list[Variable]) -> None:
        f, kernel, size = self._f, self._kernel, self._kernel.group_size
        count, row_bytes = len(shifts(kernel.window, kernel.length, taps)), self._strip.weight_bytes
        pixels = (f.load(PTR, entry.offset(PTR, number)) for number in range(count))
        inputs = (self._load(pixel, kernel.source, channel) for pixel in pixels)
        weights = f.load(PTR, entry.offset(PTR, count))

        def factors(first: Val) -> list[Val]:
            rows = (first + row_bytes * (tap * size) for tap in range(taps))
            return [self._load(row, kernel.weights, channel) for row in rows]

        if size == 1:
            slide(kernel.window, inputs, factors(weights), sums)
            return
        held = list(map(Variable, inputs))
        rotation = [lane - lane % size + (lane + 1) % size for lane in range(kernel.lanes)]
        with f.loop(0, size) as turn:
            current = [x.get() for x in held]
            slide(kernel.window, current, factors(weights + turn * row_bytes), sums)
            for variable, x in zip(held, current, strict=True):
                variable.set(x.shuffle(x, rotation))

    def _load(self, row: Val, dtype: DType, channel: Val) -> Val:
        element, kernel = casts.memory_type(dtype), self._kernel
        x = self._f.load(element.times(kernel.lanes), row.offset(element, channel), self._mask)
        return casts.cast(x, dtype, kernel.dtype)

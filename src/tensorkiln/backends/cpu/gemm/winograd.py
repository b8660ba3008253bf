"""3x3 convolution by Winograd's F(2x2, 3x3) or F(4x4, 3x3), where that is cheaper than a GEMM.

The output is cut into square *patches*. A task transforms the inputs of some patches, runs one
small GEMM for each position of the transformed patch, and transforms the accumulators back.

With bytes this is exact. With floats, the transforms spread each input's rounding error, NaN or
infinity over its whole patch. So a patch is convolved directly unless it is *safe*: finite, and
with no input far larger than all those in some output's own window. Outputs that should be exactly
0 therefore stay so.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorkiln.backends.cpu.formulas import filled_row
from tensorkiln.backends.cpu.gemm.instructions import Instruction, word_instruction
from tensorkiln.backends.cpu.gemm.macrokernel import Macrokernel, microkernel_for
from tensorkiln.backends.cpu.gemm.microkernel import KBlock, Microkernel, Tile
from tensorkiln.backends.cpu.gemm.packing import WeightPacker
from tensorkiln.backends.cpu.gemm.patches import MAX_SAFE_MAGNITUDE, input_function, output_function
from tensorkiln.backends.cpu.gemm.transforms import (
    FLOAT_TRANSFORMS,
    INTEGER_TRANSFORMS,
    IntegerTransform,
    Transform,
)
from tensorkiln.backends.cpu.llvm import (
    I1,
    I8,
    PTR,
    Val,
    part_of,
)
from tensorkiln.backends.cpu.points import Point
from tensorkiln.backends.cpu.routine import Derived, Routine
from tensorkiln.backends.cpu.target import CACHE_LINE
from tensorkiln.graph import Shape, sizes
from tensorkiln.graph.estimates import estimate
from tensorkiln.graph.sizes import ceildiv
from tensorkiln.runtime.assembler import THREADS, Launch
from tensorkiln.runtime.target import Target
from tensorkiln.schedule.kernels import Contraction, ImageInput, Weights
from tensorkiln.tensor.dtypes import Array, DType

# Costs in multiply-adds of float32: of fetching 4 bytes of weights, and of transforming an element.
_FETCH_COST = 8
_TRANSFORM_COST = 14
_INTEGER_TRANSFORM_COST = 6
_DIRECT_DISCOUNT = 0.85  # for being more accurate
_DIRECT_BYTES_DISCOUNT = 0.9  # for keeping the weights narrow
_MAX_INTEGER_FILTERS = 2**22  # elements; transformed, they take up to eight times the memory
_MAX_TILES = 6  # of patches, in a task
_TYPICAL_SIDE = 32  # of an image whose size is symbolic


def best_transform(kernel: Contraction, target: Target) -> Transform | None:
    """The cheapest transform by a cost model, or None if a direct convolution is better."""
    images, right = kernel.images, kernel.right
    if images is None or not isinstance(right, Weights):
        return None
    if any((it.taps, it.stride, it.dilation) != (3, 1, 1) for it in images.windows):
        return None
    direct = microkernel_for(target, kernel).instruction
    if direct.a is DType.float32:
        candidates, inner = _float_transforms(right.array), direct
        discount, transform_cost = _DIRECT_DISCOUNT, _TRANSFORM_COST
    elif right.dtype is DType.int8 and (words := word_instruction(target)):
        candidates, inner = _integer_transforms(right.array), words
        discount, transform_cost = _DIRECT_BYTES_DISCOUNT, _INTEGER_TRANSFORM_COST
    else:
        return None
    sides = [it if isinstance(it, int) else _TYPICAL_SIDE for it in _output_shape(images)[1:]]
    count = estimate(images.places[0].limit, 1)
    depth, columns = right.array.shape[2:]
    padded_depth, padded_columns = (it + -it % target.lanes for it in (depth, columns))

    def products(instruction: Instruction, rows: int) -> float:
        speed = 1 if instruction.acc.is_float else 1 + instruction.temporaries / 2
        return float(depth * padded_columns / instruction.kr * (rows * speed + _FETCH_COST))

    def cost(transform: Transform | None) -> float:
        if transform is None:
            return discount * 9 * products(direct, count * math.prod(sides))
        patches = count * math.prod(math.ceil(side / transform.outputs) for side in sides)
        transforming = patches * (padded_depth + padded_columns) * transform_cost
        return float(transform.inputs**2 * (products(inner, patches) + transforming))

    return min((None, *candidates), key=cost)


def _float_transforms(filters: Array) -> Sequence[Transform]:
    extremes = np.array([filters.min(initial=0), filters.max(initial=0)], np.float32)
    if not np.abs(extremes).max() < MAX_SAFE_MAGNITUDE:
        return ()
    are_integers = all(np.array_equal(it, it.round()) for it in filters[0])
    return () if are_integers else FLOAT_TRANSFORMS  # sums of integers must stay exact


def _integer_transforms(filters: Array) -> Sequence[Transform]:
    """The inputs are unsigned bytes, perhaps widened, which bounds the sums."""
    halves = (np.maximum(filters, 0), np.minimum(filters, 0))
    largest = 255 * max(np.abs(it.sum((0, 1, 2), np.int64)).max(initial=0) for it in halves)
    exact = (it for it in INTEGER_TRANSFORMS if largest <= it.largest_output)
    return [it for it in exact if filters.size // 9 * it.inputs**2 <= _MAX_INTEGER_FILTERS]


def _output_shape(images: ImageInput) -> Shape:
    count, *sides = (it.limit for it in images.places)
    return (count, *(it.positions(side) for it, side in zip(images.windows, sides, strict=True)))


def write_winograd(
    routine: Routine, packer: WeightPacker, kernel: Contraction, transform: Transform
) -> Launch:
    """Each group of panels repeats the input transform, so N is split only for idle threads."""
    writer = _WinogradWriter(routine, packer, kernel, transform)
    size = routine.size
    patches, panels = writer.patches, writer.direct.panels
    min_blocks = sizes.maximum(ceildiv(patches, writer.max_patches), 1)
    groups = sizes.minimum(ceildiv(THREADS, min_blocks), panels)
    wanted = ceildiv(min_blocks * groups, THREADS) * THREADS  # equally many for each thread
    blocks = sizes.minimum(ceildiv(wanted, groups), patches)
    first, last, tasks = routine.split(blocks * groups)
    with routine.f.loop(first, last) as item:
        block, group = item // size(groups), item % size(groups)
        writer.write(
            part_of(block, size(patches), size(blocks)), part_of(group, size(panels), size(groups))
        )
    return routine.launch("winograd", tasks, writer.direct.work // transform.outputs)


class _PatchOrigin(NamedTuple):
    image: Val
    y: Val
    x: Val


class _WinogradWriter:
    def __init__(
        self, routine: Routine, packer: WeightPacker, kernel: Contraction, transform: Transform
    ) -> None:
        assert kernel.images is not None
        assert isinstance(kernel.right, Weights)
        self._routine, self._f, self._transform = routine, routine.f, transform
        self._images, self._batch, self._columns = kernel.images, kernel.batch, kernel.column.limit
        self._fill = kernel.fill
        self._is_exact = isinstance(transform, IntegerTransform)
        words = word_instruction(routine.target) if self._is_exact else None
        own = Microkernel.choose(routine.target, words, self._columns) if words else None
        self.direct = Macrokernel(routine, packer, kernel, own)
        self._micro = micro = own or dataclasses.replace(self.direct.micro, b_type=DType.float32)
        self._filters = kernel.right.array
        form = (micro.nr, micro.kr, transform.filter_transform, micro.b_type)
        self._weights = Derived(self._filters, lambda it: packer.pack_mixed(it, *form))
        self._shape = _output_shape(kernel.images)
        self._depth = kernel.right.array.shape[2]
        self._counts = [ceildiv(side, transform.outputs) for side in self._shape[1:]]
        self.patches = sizes.product([self._shape[0], *self._counts])

        self._positions = transform.inputs**2
        self._stride = self._depth + -self._depth % (micro.lanes * micro.kr)
        # Patches and positions are padded by a cache line, to avoid conflict misses.
        self._patch_bytes = (
            self._positions * self._stride * micro.instruction.a.itemsize + CACHE_LINE
        )
        needed = self._patch_bytes + self._positions * micro.row_bytes
        fitting = routine.target.cache_bytes * 2 // 3 // needed
        self.max_patches = min(max(fitting // micro.mr, 3), _MAX_TILES) * micro.mr
        self._position_bytes = self.max_patches * micro.row_bytes + CACHE_LINE

    def write(self, patches: tuple[Val, Val], panels: tuple[Val, Val]) -> None:
        f, routine, size = self._f, self._routine, self._routine.size
        first, count = patches[0], patches[1] - patches[0]
        most, pixel_bytes = _MAX_TILES * self._micro.mr, self._positions * PTR.nbytes
        indirection, safe = f.stack(PTR, most), f.stack(I1, most)
        pixels = routine.scratch(self.max_patches * pixel_bytes)
        inputs = routine.scratch(self.max_patches * self._patch_bytes)
        padding = filled_row(routine, self._fill, self._stride * self._images.source.dtype.itemsize)
        acc = routine.scratch(self._positions * self._position_bytes)
        with f.loop(0, count) as number:
            origin, own_pixels = self._origin(first + number), pixels + number * pixel_bytes
            target = inputs + number * size(self._patch_bytes)
            self._find_pixels(origin, padding, own_pixels)
            is_safe = self._transform_inputs(origin, own_pixels, target)
            f.store(target, indirection.offset(PTR, number))
            f.store(is_safe.resized(I8, signed=False), safe + number)
        outputs = f.stack(self._micro.vector, self._transform.outputs**2 * self._micro.vectors)
        with f.loop(*panels) as panel:
            self._multiply(indirection, count, panel, acc)
            with f.loop(0, count) as number:
                self._transform_outputs(acc + number * self._micro.row_bytes, outputs)
                if not self._is_exact:
                    with f.when(f.load(I8, safe + number).equals(0)):
                        self._convolve_directly(pixels + number * pixel_bytes, panel, outputs)
                self._write_outputs(self._origin(first + number), panel, outputs)

    def _origin(self, patch: Val) -> _PatchOrigin:
        down, across = map(self._routine.size, self._counts)
        side = self._transform.outputs
        return _PatchOrigin(
            patch // across // down, patch // across % down * side, patch % across * side
        )

    def _find_pixels(self, origin: _PatchOrigin, padding: Val, pointers: Val) -> None:
        f, images, side, size = self._f, self._images, self._transform.inputs, self._routine.size
        top, left = (size(window.before) for window in images.windows)
        height, width = (size(it.limit) for it in images.places[1:])
        with f.loop(0, side) as down, f.loop(0, side) as across:
            y, x = origin.y - top + down, origin.x - left + across
            places = dict(zip(images.places, (origin.image, y, x), strict=True))
            address = Point(self._routine, places).address(images.source)
            is_inside = y.compare("ult", height) & x.compare("ult", width)
            f.store(is_inside.select(address, padding), pointers.offset(PTR, down * side + across))

    def _transform_inputs(self, origin: _PatchOrigin, pixels: Val, target: Val) -> Val:
        f, size, source = self._f, self._routine.size, self._images.source.dtype
        form = (self._transform, source, self._micro.instruction.a, self._depth != self._stride)
        name = f.module.helper("winograd_inputs", lambda: input_function(f.module, *form), form)
        _, rows, columns = map(size, self._shape)
        return f.call(
            name, I1, pixels, size(self._depth), target, rows - origin.y, columns - origin.x
        )

    def _multiply(self, indirection: Val, count: Val, panel: Val, acc: Val) -> None:
        """For each position, a GEMM whose rows are the patches."""
        f, micro, size = self._f, self._micro, self._routine.size
        tiles, steps = (count + (micro.mr - 1)) // micro.mr, size(self._depth // micro.kr)
        zero, weights = f.integer(0), self._routine.address(self._weights)
        with f.loop(0, self._positions) as position, f.loop(0, tiles) as number:
            first, last = part_of(number, count, tiles)
            b = weights + (panel * self._positions + position) * (steps * micro.step_bytes)
            tile_acc = acc + position * size(self._position_bytes) + first * micro.row_bytes
            first_step = position * size(self._stride // micro.kr)
            block = KBlock(zero, f.integer(1), first_step, steps)
            a = indirection.offset(PTR, first)
            m, n = last - first, size(self._columns) - panel * micro.nr
            micro.call(Tile(m, n, a, tile_acc, number, tiles), block, b, overwrite=True)

    def _transform_outputs(self, acc: Val, outputs: Val) -> None:
        f, form = self._f, (self._transform, self._micro.vector, self._micro.vectors)
        name = f.module.helper("winograd_sums", lambda: output_function(f.module, *form), form)
        f.invoke(name, acc, self._routine.size(self._position_bytes), outputs)

    def _convolve_directly(self, pixels: Val, panel: Val, outputs: Val) -> None:
        """Each row of the patch's outputs is one tile of a GEMM with nine taps."""
        f, micro, size = self._f, self.direct.micro, self._routine.size
        side, wide = self._transform.outputs, self._transform.inputs
        zero, steps, pointers = f.integer(0), size(self._depth), f.stack(PTR, 9 * micro.mr)
        weights = self._routine.address(self.direct.packed(self._filters, micro.kr))
        b, n = (
            weights + panel * steps * (9 * micro.step_bytes),
            size(self._columns) - panel * micro.nr,
        )
        with f.loop(0, side) as down:
            with f.loop(0, 9) as tap:
                row = f.load(
                    PTR.times(side), pixels.offset(PTR, (down + tap // 3) * wide + tap % 3)
                )
                f.store(row, pointers.offset(PTR, tap * micro.mr))
            line = outputs + down * (side * micro.row_bytes)
            tile = Tile(f.integer(side), n, pointers, line, zero, f.integer(1))
            micro.call(tile, KBlock(zero, f.integer(9), zero, steps), b, overwrite=True)

    def _write_outputs(self, origin: _PatchOrigin, panel: Val, outputs: Val) -> None:
        f, micro, side = self._f, self._micro, self._transform.outputs
        _, height, width = map(self._routine.size, self._shape)
        point = Point(self._routine, {self._batch: f.integer(0)})
        count = (width - origin.x).min(side)
        with f.loop(0, (height - origin.y).min(side)) as down:
            row = (origin.image * height + origin.y + down) * width + origin.x
            line = outputs + down * (side * micro.row_bytes)
            self.direct.epilogue.prefetch(point, row + side, count, panel * micro.nr)
            self.direct.epilogue.write(point, row, count, panel * micro.nr, line)

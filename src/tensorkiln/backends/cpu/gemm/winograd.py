"""3x3 convolution by Winograd's F(2x2, 3x3) or F(4x4, 3x3), where that is cheaper than a GEMM.

The output is cut into square *patches*. A task transforms the inputs of some patches, runs one
small GEMM for each position of the transformed patch, and transforms the accumulators back.

The transforms spread each input's rounding error, NaN or infinity over its whole patch. So a patch
is convolved directly unless it is *safe*: finite, and with no input far larger than all those in
some output's own window. Outputs that should be exactly 0 therefore stay so.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

from tensorkiln.backends.cpu.gemm.macrokernel import Macrokernel
from tensorkiln.backends.cpu.gemm.microkernel import KBlock, Microkernel, Tile
from tensorkiln.backends.cpu.gemm.packing import WeightPacker
from tensorkiln.backends.cpu.llvm import (
    F32,
    I1,
    I8,
    I32,
    I64,
    PTR,
    Function,
    Module,
    Type,
    Val,
    Variable,
    part_of,
)
from tensorkiln.backends.cpu.points import Point
from tensorkiln.backends.cpu.routine import Routine
from tensorkiln.backends.cpu.target import CACHE_LINE
from tensorkiln.graph import Shape, sizes
from tensorkiln.graph.sizes import ceildiv
from tensorkiln.runtime.assembler import THREADS, Launch
from tensorkiln.runtime.target import Target
from tensorkiln.schedule.kernels import Contraction, ImageInput, Weights
from tensorkiln.tensor.dtypes import Array, DType

# Products of inputs and weights below this stay far from overflow.
_MAX_SAFE_MAGNITUDE = 2.0**40
_MAX_SAFE_RATIO = 64.0

# Costs in multiply-adds: of fetching a weight, and of transforming one element.
_FETCH_COST = 8
_TRANSFORM_COST = 14
_TYPICAL_SIDE = 32  # of an image whose size is symbolic


@dataclass(frozen=True)
class Transform:
    """The 1-D transforms F(n, 3), which take `n + 2` multiplications for `n` outputs.

    They evaluate polynomials at 0, at infinity, and at plus and minus each of the `points`.
    """

    points: tuple[float, ...]

    @property
    def outputs(self) -> int:
        return 2 * len(self.points)

    @property
    def inputs(self) -> int:
        return self.outputs + 2

    def transform_filters(self, filters: Array) -> Array:
        """From `[1, 9, K, N]` to `[1, inputs**2, K, N]`."""
        finite = [0, *(point * sign for point in self.points for sign in (1, -1))]
        scales = [np.prod([at - other for other in finite if other != at]) for at in finite]
        matrix = np.vstack([np.vander(finite, 3, increasing=True) / np.c_[scales], [0, 0, 1]])
        made = np.kron(matrix, matrix) @ filters.reshape(9, -1)
        return made.astype(filters.dtype).reshape(1, -1, *filters.shape[2:])

    def transform_inputs(self, line: Sequence[Val]) -> list[Val]:
        ends = _polynomial_with_roots(self.points)
        results = [_dot(ends, line[0::2])]
        for point in self.points:
            others = _polynomial_with_roots([other for other in self.points if other != point])
            even, odd = _dot(others, line[2::2]), _dot(others, line[1::2])
            results += [odd.multiply_add(point, even), odd.multiply_add(-point, even)]
        return [*results, _dot(ends, line[1::2])]

    def transform_outputs(self, line: Sequence[Val]) -> list[Val]:
        pairs = list(zip(line[1:-1:2], line[2:-1:2], strict=True))
        by_parity = [a + b for a, b in pairs], [a - b for a, b in pairs]
        results = [
            _dot([point**power for point in self.points], by_parity[power % 2])
            for power in range(self.outputs)
        ]
        return [results[0] + line[0], *results[1:-1], results[-1] + line[-1]]


# These points lose about four times less to rounding than the usual 1 and 2.
TRANSFORMS = (Transform((1,)), Transform((0.625, 1.5)))


def _transform_2d(
    transform: Callable[[Sequence[Val]], list[Val]],
    side: int,
    vector: Type,
    load: Callable[[Val], Val],
    store: Callable[[Val, Val], None],
    temporary: Val,
) -> None:
    """Apply a 1-D transform to the columns, then the rows. Positions are in row-major order."""
    f = temporary.function
    with f.loop(0, side) as x:
        column = transform([load(x + y * side) for y in range(side)])
        for y, value in enumerate(column):
            f.store(value, temporary.offset(vector, x + y * side))
    with f.loop(0, len(column)) as number:
        row = [f.load(vector, temporary.offset(vector, number * side + n)) for n in range(side)]
        for position, value in enumerate(transform(row)):
            store(number * len(column) + position, value)


def _polynomial_with_roots(points: Sequence[float]) -> list[float]:
    """The coefficients, lowest power first, of the polynomial whose roots are `points**2`."""
    return list(np.polynomial.polynomial.polyfromroots(np.square(points)))


def _dot(weights: Sequence[float], values: Sequence[Val]) -> Val:
    *others, (last_weight, last) = zip(weights, values, strict=False)
    total = last * last_weight
    for weight, value in others:
        total = value.multiply_add(weight, total)
    return total


def best_transform(kernel: Contraction, target: Target) -> Transform | None:
    """The cheapest transform by a cost model, or None if a direct convolution is better."""
    images, right = kernel.images, kernel.right
    if (
        images is None
        or not isinstance(right, Weights)
        or kernel.left.dtype is not DType.float32
        or right.dtype is not DType.float32
    ):
        return None
    if any((it.taps, it.stride, it.dilation) != (3, 1, 1) for it in images.windows):
        return None
    if not np.abs(right.array).max(initial=0) < _MAX_SAFE_MAGNITUDE:
        return None
    if all(np.array_equal(it, it.round()) for it in right.array[0]):  # integer sums must stay exact
        return None
    sides = [it if isinstance(it, int) else _TYPICAL_SIDE for it in _output_shape(images)[1:]]
    depth, columns = right.array.shape[2:]
    padded_depth, padded_columns = (it + -it % target.lanes for it in (depth, columns))

    def cost(transform: Transform | None) -> float:
        if transform is None:  # direct convolution is more accurate, so it gets a discount
            return float(0.85 * 9 * depth * padded_columns * (sides[0] * sides[1] + _FETCH_COST))
        patches = np.prod([math.ceil(side / transform.outputs) for side in sides])
        transforming = patches * (padded_depth + padded_columns) * _TRANSFORM_COST
        products = depth * padded_columns * (patches + _FETCH_COST)
        return float(transform.inputs**2 * (products + transforming))

    return min((None, *TRANSFORMS), key=cost)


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
        self.direct = Macrokernel(routine, packer, kernel)
        self._micro = micro = self.direct.micro
        self._weights = packer.pack(
            transform.transform_filters(kernel.right.array), micro.nr, micro.kr
        )
        self._shape = _output_shape(kernel.images)
        self._depth = kernel.right.array.shape[2]
        self._counts = [ceildiv(side, transform.outputs) for side in self._shape[1:]]
        self.patches = sizes.product([self._shape[0], *self._counts])

        self._positions = transform.inputs**2
        self._stride = self._depth + -self._depth % micro.lanes
        # Patches and positions are padded by a cache line, to avoid conflict misses.
        self._patch_bytes = self._positions * self._stride * F32.nbytes + CACHE_LINE
        needed = self._patch_bytes + self._positions * micro.row_bytes
        fitting = routine.target.cache_bytes * 2 // 3 // needed
        self.max_patches = min(max(fitting // micro.mr, 3), 6) * micro.mr
        self._position_bytes = self.max_patches * micro.row_bytes + CACHE_LINE

    def write(self, patches: tuple[Val, Val], panels: tuple[Val, Val]) -> None:
        f, routine = self._f, self._routine
        first, count = patches[0], patches[1] - patches[0]
        indirection, safe = f.stack(PTR, self.max_patches), f.stack(I1, self.max_patches)
        inputs = routine.scratch(self.max_patches * self._patch_bytes)
        zeros = routine.zeroed_scratch(self._stride * F32.nbytes)
        acc = routine.scratch(self._positions * self._position_bytes)
        with f.loop(0, count) as number:
            target = inputs + number * self._patch_bytes
            is_safe = self._transform_inputs(self._origin(first + number), zeros, target)
            f.store(target, indirection.offset(PTR, number))
            f.store(is_safe.resized(I8, signed=False), safe + number)
        with f.loop(*panels) as panel:
            self._multiply(indirection, count, panel, acc)
            with f.loop(0, count) as number:
                is_safe = f.load(I8, safe + number) > 0
                tile_acc = acc + number * self._micro.row_bytes
                self._write_outputs(self._origin(first + number), panel, tile_acc, is_safe)

    def _origin(self, patch: Val) -> _PatchOrigin:
        down, across = map(self._routine.size, self._counts)
        side = self._transform.outputs
        return _PatchOrigin(
            patch // across // down, patch // across % down * side, patch % across * side
        )

    def _transform_inputs(self, origin: _PatchOrigin, zeros: Val, target: Val) -> Val:
        f, images, side = self._f, self._images, self._transform.inputs
        size, pointers = self._routine.size, f.stack(PTR, self._positions)
        top, left = (size(window.before) for window in images.windows)
        height, width = (size(it.limit) for it in images.places[1:])
        with f.loop(0, side) as down, f.loop(0, side) as across:
            y, x = origin.y - top + down, origin.x - left + across
            at = Point(self._routine, dict(zip(images.places, (origin.image, y, x), strict=True)))
            is_inside = y.compare("ult", height) & x.compare("ult", width)
            address = is_inside.select(at.address(images.source), zeros)
            f.store(address, pointers.offset(PTR, down * side + across))
        name = f"winograd_inputs_{side}_{self._depth}"
        f.module.helper(name, lambda: self._input_function(f.module))
        _, rows, columns = map(size, self._shape)
        return f.call(name, I1, pointers, target, rows - origin.y, columns - origin.x)

    def _input_function(self, module: Module) -> Function:
        """The input transform of one patch. It returns whether the patch is safe.

        It takes a pointer to each pixel, and the rows and columns of output that remain. Every
        output's window has one of the four central pixels, so only those are held to the ratio.
        """
        f, vector = Function(module, [PTR, PTR, I64, I64], I1), self._micro.vector
        pointers, target, *remaining = f.parameters
        temporary = f.stack(vector, self._positions)
        side = self._transform.inputs
        ys, xs = ([count.min(side // 2 - 1), count.min(side // 2)] for count in remaining)
        middle = [y * side + x for y in ys for x in xs]
        largest, *peaks = (Variable(f.constant(I32.times(vector.lanes), 0)) for _ in range(5))
        with f.loop(0, self._depth, vector.lanes) as channel:
            lanes = f.numbers(I32, range(vector.lanes)) + channel.resized(I32)
            mask = None if self._depth == self._stride else lanes < self._depth

            def load(position: Val, peak: Variable = largest) -> Val:
                pixel = f.load(PTR, pointers.offset(PTR, position))
                value = f.load(vector, pixel.offset(F32, channel), mask)
                peak.set(peak.get().max(abs(value).viewed(I32)))  # as bits, NaN is the largest
                return value

            def store(position: Val, value: Val) -> None:
                f.store(value, target.offset(F32, position * self._stride + channel))

            _transform_2d(self._transform.transform_inputs, side, vector, load, store, temporary)
            for position, peak in zip(middle, peaks, strict=True):
                load(position, peak)
        smallest_peak = reduce(Val.min, (peak.get().reduced("smax") for peak in peaks)).viewed(F32)
        bound = (smallest_peak * _MAX_SAFE_RATIO).min(_MAX_SAFE_MAGNITUDE)
        f.ret(largest.get().reduced("smax").viewed(F32) <= bound)
        return f

    def _multiply(self, indirection: Val, count: Val, panel: Val, acc: Val) -> None:
        """For each position, a GEMM whose rows are the patches."""
        f, micro = self._f, self._micro
        tiles = (count + (micro.mr - 1)) // micro.mr
        zero, weights = f.integer(0), self._routine.address(self._weights)
        with f.loop(0, self._positions) as position, f.loop(0, tiles) as number:
            first, last = part_of(number, count, tiles)
            b = weights + (panel * self._positions + position) * (self._depth * micro.step_bytes)
            tile_acc = acc + position * self._position_bytes + first * micro.row_bytes
            block = KBlock(zero, f.integer(1), position * self._stride, f.integer(self._depth))
            a = indirection.offset(PTR, first)
            m, n = last - first, self._routine.size(self._columns) - panel * micro.nr
            micro.call(Tile(m, n, a, tile_acc, number, tiles), block, b, overwrite=True)

    def _write_outputs(self, origin: _PatchOrigin, panel: Val, acc: Val, is_safe: Val) -> None:
        f, micro, side = self._f, self._micro, self._transform.outputs
        _, height, width = map(self._routine.size, self._shape)
        outputs = f.stack(micro.vector, side * side * micro.vectors)
        name = f"winograd_sums_{side}_{micro.nr}"
        f.module.helper(name, lambda: _output_function(f.module, self._transform, micro))
        f.invoke(name, acc, f.integer(self._position_bytes), outputs)
        point = Point(self._routine, {self._batch: f.integer(0)})
        count = (width - origin.x).min(side)
        with f.loop(0, (height - origin.y).min(side)) as down:
            row = (origin.image * height + origin.y + down) * width + origin.x
            line = outputs + down * (side * micro.row_bytes)
            self.direct.epilogue.prefetch(point, row + side, count, panel * micro.nr)
            with f.when(is_safe):
                self.direct.epilogue.write(point, row, count, panel * micro.nr, line)
            with f.when(~is_safe):
                self.direct.write(f.integer(0), (row, row + count), (panel, panel + 1), side)


def _output_function(module: Module, transform: Transform, micro: Microkernel) -> Function:
    f, vector = Function(module, [PTR, I64, PTR]), micro.vector
    acc, stride, outputs = f.parameters
    temporary = f.stack(vector, transform.inputs**2)
    with f.loop(0, micro.vectors) as number:

        def load(position: Val) -> Val:
            return f.load(vector, acc.offset(vector, number) + position * stride)

        def store(position: Val, value: Val) -> None:
            f.store(value, outputs.offset(vector, number) + position * micro.row_bytes)

        _transform_2d(transform.transform_outputs, transform.inputs, vector, load, store, temporary)
    return f

"""3x3 convolution by Winograd's method, where that is cheaper.

A task transforms the inputs of some squares of outputs, makes one small matrix product for each
transformed place, and transforms the sums back.

The transforms spread each input's rounding error, NaN or infinity over its whole square. So a
square is convolved directly unless it is *ordinary*: finite, and with no input that dwarfs all
those in some output's own window. Zeros that should be exact thereby stay so.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

from tensorkiln.backends.cpu.gemm.macrokernel import ProductWriter
from tensorkiln.backends.cpu.gemm.microkernel import Block, Tile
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
_LARGEST_ORDINARY = 2.0**40
_LARGEST_CONTRAST = 64.0

# Costs in multiply-adds: of fetching a weight, and of transforming one element.
_FETCH_COST = 8
_TRANSFORM_COST = 14
_TYPICAL_SIDE = 32  # of an image whose size is free


@dataclass(frozen=True)
class Transform:
    """`points` has the positive one of each pair."""

    points: tuple[float, ...]

    @property
    def outputs(self) -> int:
        return 2 * len(self.points)

    @property
    def inputs(self) -> int:
        return self.outputs + 2

    def of_filters(self, filters: Array) -> Array:
        """From `[1, 9, channels, columns]` to as many taps as a square has inputs."""
        finite = [0, *(point * sign for point in self.points for sign in (1, -1))]
        scales = [np.prod([at - other for other in finite if other != at]) for at in finite]
        matrix = np.vstack([np.vander(finite, 3, increasing=True) / np.c_[scales], [0, 0, 1]])
        made = np.kron(matrix, matrix) @ filters.reshape(9, -1)
        return made.astype(filters.dtype).reshape(1, -1, *filters.shape[2:])

    def of_inputs(self, line: Sequence[Val]) -> list[Val]:
        ends = _with_square_roots(self.points)
        results = [_weighted(ends, line[0::2])]
        for point in self.points:
            others = _with_square_roots([other for other in self.points if other != point])
            even, odd = _weighted(others, line[2::2]), _weighted(others, line[1::2])
            results += [odd.multiply_add(point, even), odd.multiply_add(-point, even)]
        return [*results, _weighted(ends, line[1::2])]

    def of_sums(self, line: Sequence[Val]) -> list[Val]:
        pairs = list(zip(line[1:-1:2], line[2:-1:2], strict=True))
        by_parity = [a + b for a, b in pairs], [a - b for a, b in pairs]
        results = [
            _weighted([point**power for point in self.points], by_parity[power % 2])
            for power in range(self.outputs)
        ]
        return [results[0] + line[0], *results[1:-1], results[-1] + line[-1]]


# These points lose about four times less to rounding than the usual 1 and 2.
TRANSFORMS = (Transform((1,)), Transform((0.625, 1.5)))


def over_square(
    transform: Callable[[Sequence[Val]], list[Val]],
    side: int,
    vector: Type,
    load: Callable[[Val], Val],
    store: Callable[[Val, Val], None],
    room: Val,
) -> None:
    """Down the columns, then along the rows. Elements are loaded and stored by their numbers."""
    f = room.function
    with f.loop(0, side) as x:
        column = transform([load(x + y * side) for y in range(side)])
        for y, value in enumerate(column):
            f.store(value, room.offset(vector, x + y * side))
    with f.loop(0, len(column)) as number:
        row = [f.load(vector, room.offset(vector, number * side + n)) for n in range(side)]
        for place, value in enumerate(transform(row)):
            store(number * len(column) + place, value)


def _with_square_roots(points: Sequence[float]) -> list[float]:
    """The polynomial whose roots are the squares of these, lowest power first."""
    return list(np.polynomial.polynomial.polyfromroots(np.square(points)))


def _weighted(weights: Sequence[float], values: Sequence[Val]) -> Val:
    *others, (last_weight, last) = zip(weights, values, strict=False)
    total = last * last_weight
    for weight, value in others:
        total = value.multiply_add(weight, total)
    return total


def best_transform(kernel: Contraction, target: Target) -> Transform | None:
    images, right = kernel.images, kernel.right
    if images is None or not isinstance(right, Weights) or kernel.left.dtype is not DType.float32:
        return None
    if any((it.taps, it.stride, it.dilation) != (3, 1, 1) for it in images.windows):
        return None
    if not np.abs(right.array).max(initial=0) < _LARGEST_ORDINARY:
        return None
    if all(np.array_equal(it, it.round()) for it in right.array[0]):  # it may be counting exactly
        return None
    sides = [it if isinstance(it, int) else _TYPICAL_SIDE for it in _output_shape(images)[1:]]
    depth, columns = right.array.shape[2:]
    padded_depth, padded_columns = (it + -it % target.lanes for it in (depth, columns))

    def cost(transform: Transform | None) -> float:
        if transform is None:  # it is the more accurate, so the others must clearly win
            return float(0.85 * 9 * depth * padded_columns * (sides[0] * sides[1] + _FETCH_COST))
        squares = np.prod([math.ceil(side / transform.outputs) for side in sides])
        transforming = squares * (padded_depth + padded_columns) * _TRANSFORM_COST
        products = depth * padded_columns * (squares + _FETCH_COST)
        return float(transform.inputs**2 * (products + transforming))

    return min((None, *TRANSFORMS), key=cost)


def _output_shape(images: ImageInput) -> Shape:
    count, *sides = (place.limit for place in images.places)
    return (count, *(it.positions(side) for it, side in zip(images.windows, sides, strict=True)))


def write_winograd(
    routine: Routine, packer: WeightPacker, kernel: Contraction, transform: Transform
) -> Launch:
    """Groups of panels each transform the same inputs, so there are no more than threads need."""
    writer = _WinogradWriter(routine, packer, kernel, transform)
    size = routine.size
    squares, panels = writer.squares, writer.direct.panels
    fewest = sizes.maximum(ceildiv(squares, writer.most_squares), 1)
    groups = sizes.minimum(ceildiv(THREADS, fewest), panels)
    blocks = sizes.minimum(ceildiv(ceildiv(fewest * groups, THREADS) * THREADS, groups), squares)
    first, last, tasks = routine.share_evenly(blocks * groups)
    with routine.f.loop(first, last) as unit:
        block, group = unit // size(groups), unit % size(groups)
        writer.write(
            part_of(block, size(squares), size(blocks)), part_of(group, size(panels), size(groups))
        )
    return routine.launch("winograd", tasks, writer.direct.work // transform.outputs)


class _Corner(NamedTuple):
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
        self.direct = ProductWriter(routine, packer, kernel)
        self._tile = tile = self.direct.tile
        self._weights = packer.panels(transform.of_filters(kernel.right.array), tile)
        self._shape = _output_shape(kernel.images)
        self._depth = kernel.right.array.shape[2]
        self._counts = [ceildiv(side, transform.outputs) for side in self._shape[1:]]
        self.squares = sizes.product([self._shape[0], *self._counts])

        # An extra cache line keeps neighbours from meeting in the same set of the cache.
        self._places, self._stride = transform.inputs**2, self._depth + -self._depth % tile.lanes
        self._square_bytes = self._places * self._stride * F32.nbytes + CACHE_LINE
        needed = self._square_bytes + self._places * tile.step_bytes
        fitting = routine.target.cache_bytes * 2 // 3 // needed
        self.most_squares = min(max(fitting // tile.height, 3), 6) * tile.height
        self._place_bytes = self.most_squares * tile.step_bytes + CACHE_LINE

    def write(self, squares: tuple[Val, Val], panels: tuple[Val, Val]) -> None:
        f, routine = self._f, self._routine
        first, count = squares[0], squares[1] - squares[0]
        table, ordinary = f.stack(PTR, self.most_squares), f.stack(I1, self.most_squares)
        inputs = routine.scratch(self.most_squares * self._square_bytes)
        zeros = routine.cleared_scratch(self._stride * F32.nbytes)
        sums = routine.scratch(self._places * self._place_bytes)
        with f.loop(0, count) as number:
            target = inputs + number * self._square_bytes
            is_ordinary = self._transform_inputs(self._corner(first + number), zeros, target)
            f.store(target, table.offset(PTR, number))
            f.store(is_ordinary.resized(I8, signed=False), ordinary + number)
        with f.loop(*panels) as panel:
            self._multiply(table, count, panel, sums)
            with f.loop(0, count) as number:
                is_ordinary = f.load(I8, ordinary + number) > 0
                own = sums + number * self._tile.step_bytes
                self._finish(self._corner(first + number), panel, own, is_ordinary)

    def _corner(self, square: Val) -> _Corner:
        down, across = map(self._routine.size, self._counts)
        side = self._transform.outputs
        return _Corner(
            square // across // down, square // across % down * side, square % across * side
        )

    def _transform_inputs(self, corner: _Corner, zeros: Val, target: Val) -> Val:
        f, images, side = self._f, self._images, self._transform.inputs
        size, pointers = self._routine.size, f.stack(PTR, self._places)
        top, left = (size(window.before) for window in images.windows)
        height, width = (size(place.limit) for place in images.places[1:])
        with f.loop(0, side) as down, f.loop(0, side) as across:
            y, x = corner.y - top + down, corner.x - left + across
            at = Point(self._routine, dict(zip(images.places, (corner.image, y, x), strict=True)))
            is_inside = y.compare("ult", height) & x.compare("ult", width)
            address = is_inside.select(at.address(images.source), zeros)
            f.store(address, pointers.offset(PTR, down * side + across))
        name = f"winograd_inputs_{side}_{self._depth}"
        f.module.helper(name, lambda: self._input_function(f.module))
        _, rows, columns = map(size, self._shape)
        return f.call(name, I1, pointers, target, rows - corner.y, columns - corner.x)

    def _input_function(self, module: Module) -> Function:
        """Takes a pointer to each pixel, and the outputs that are left down and across.

        Tells whether the square is ordinary. Every output's window holds a middle pixel, so
        only those are held against the largest.
        """
        f, vector = Function(module, [PTR, PTR, I64, I64], I1), self._tile.vector
        pointers, target, *left = f.parameters
        room = f.stack(vector, self._places)
        side = self._transform.inputs
        ys, xs = ([count.min(side // 2 - 1), count.min(side // 2)] for count in left)
        middle = [y * side + x for y in ys for x in xs]
        largest, *peaks = (Variable(f.constant(I32.times(vector.lanes), 0)) for _ in range(5))
        with f.loop(0, self._depth, vector.lanes) as channel:
            lanes = f.numbers(I32, range(vector.lanes)) + channel.resized(I32)
            mask = None if self._depth == self._stride else lanes < self._depth

            def load(place: Val, peak: Variable = largest) -> Val:
                pixel = f.load(PTR, pointers.offset(PTR, place))
                value = f.load(vector, pixel.offset(F32, channel), mask)
                peak.set(peak.get().max(abs(value).viewed(I32)))  # NaN is largest of all
                return value

            def store(place: Val, value: Val) -> None:
                f.store(value, target.offset(F32, place * self._stride + channel))

            over_square(self._transform.of_inputs, side, vector, load, store, room)
            for place, peak in zip(middle, peaks, strict=True):
                load(place, peak)
        faintest = reduce(Val.min, (_greatest_lane(peak.get()) for peak in peaks)).viewed(F32)
        bound = (faintest * _LARGEST_CONTRAST).min(_LARGEST_ORDINARY)
        f.ret(_greatest_lane(largest.get()).viewed(F32) <= bound)
        return f

    def _multiply(self, table: Val, count: Val, panel: Val, sums: Val) -> None:
        f, tile = self._f, self._tile
        tiles = (count + (tile.height - 1)) // tile.height
        zero, weights = f.integer(0), self._routine.address(self._weights)
        with f.loop(0, self._places) as place, f.loop(0, tiles) as number:
            first, last = part_of(number, count, tiles)
            right = weights + (panel * self._places + place) * (self._depth * tile.step_bytes)
            own = sums + place * self._place_bytes + first * tile.step_bytes
            block = Block(zero, f.integer(1), place * self._stride, f.integer(self._depth))
            entries = table.offset(PTR, first)
            extent = (last - first, self._routine.size(self._columns) - panel * tile.width)
            tile.add_up(extent, entries, block, right, own, (number, tiles), afresh=True)

    def _finish(self, corner: _Corner, panel: Val, sums: Val, is_ordinary: Val) -> None:
        f, tile, side = self._f, self._tile, self._transform.outputs
        _, height, width = map(self._routine.size, self._shape)
        outputs = f.stack(tile.vector, side * side * tile.vectors)
        name = f"winograd_sums_{side}_{tile.width}"
        f.module.helper(name, lambda: _sums_function(f.module, self._transform, tile))
        f.invoke(name, sums, f.integer(self._place_bytes), outputs)
        point = Point(self._routine, {self._batch: f.integer(0)})
        count = (width - corner.x).min(side)
        with f.loop(0, (height - corner.y).min(side)) as down:
            row = (corner.image * height + corner.y + down) * width + corner.x
            line = outputs + down * (side * tile.step_bytes)
            self.direct.finisher.prefetch(point, row + side, count, panel * tile.width)
            with f.when(is_ordinary):
                self.direct.finisher.write(point, row, count, panel * tile.width, line)
            with f.when(~is_ordinary):
                self.direct.write(f.integer(0), (row, row + count), (panel, panel + 1), side)


def _greatest_lane(vector: Val) -> Val:
    name = f"llvm.vector.reduce.smax.{vector.type.suffix}"
    return vector.function.call(name, vector.type.scalar, vector)


def _sums_function(module: Module, transform: Transform, tile: Tile) -> Function:
    f, vector = Function(module, [PTR, I64, PTR]), tile.vector
    sums, stride, outputs = f.parameters
    room = f.stack(vector, transform.inputs**2)
    with f.loop(0, tile.vectors) as number:

        def load(place: Val) -> Val:
            return f.load(vector, sums.offset(vector, number) + place * stride)

        def store(place: Val, value: Val) -> None:
            f.store(value, outputs.offset(vector, number) + place * tile.step_bytes)

        over_square(transform.of_sums, transform.inputs, vector, load, store, room)
    return f

"""The kernel of `Interpolate`.

It takes a vector of points at a time, and first tabulates the address and the weight of each of
their *corners*, the pixels around them. Then it blends each point's corners, along the channels.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from tensorkiln.backends.cpu.llvm import I32, I64, PTR, Val
from tensorkiln.backends.cpu.routine import Routine
from tensorkiln.backends.cpu.standalone.channels import Channels
from tensorkiln.backends.cpu.standalone.pointers import Pointer, first_lanes, lanes_of, operands
from tensorkiln.graph import sizes
from tensorkiln.runtime.assembler import Launch
from tensorkiln.schedule.kernels import OperatorKernel


class _Tap(NamedTuple):
    """The neighbours of some points on one side, along one axis."""

    offset: Val
    weight: Val
    is_inside: Val


class _Corner:
    """A table with a place for each lane. Outside the image, every chunk reads the same zeros."""

    def __init__(self, routine: Routine, pixels: Pointer, lanes: int) -> None:
        self._zeros, self._element = routine.zeros, pixels.element
        tables = (Pointer(routine.f.stack(it, lanes), it) for it in (PTR, I64, pixels.element))
        self._addresses, self._advances, self._weights = tables

    def tabulate(self, pixels: Pointer, taps: Sequence[_Tap], gains: Sequence[Val]) -> None:
        offset, weight, is_inside = taps[0]
        for tap in taps[1:]:
            offset, weight = offset + tap.offset, weight * tap.weight
            is_inside &= tap.is_inside
        self._addresses[0] = is_inside.select((pixels + offset).address, self._zeros)
        self._advances[0] = is_inside.resized(I64)  # a mask for the channel's number
        self._weights[0] = math.prod(gains, start=is_inside.select(weight, 0))

    def read(self, point: Val, channel: Val) -> tuple[Pointer, Val]:
        pixel = Pointer(self._addresses[point], self._element)
        return pixel + (channel & self._advances[point]), self._weights[point]


def write_interpolation(routine: Routine, kernel: OperatorKernel) -> Launch:
    f, (images, which, *points, result) = routine.f, operands(routine, kernel)
    batch, *extents, depth = kernel.inputs[0].type.shape
    rows, count, _ = kernel.result.type.shape
    channels, lanes = Channels(routine, depth, images.element), lanes_of(f, images.element)
    corners = [_Corner(routine, images, lanes) for _ in range(2 ** len(extents))]
    work, vectors = rows * count * len(corners) * (2 + depth // lanes), sizes.ceildiv(count, lanes)
    first, last, tasks = routine.split_by_work(rows * vectors, work)
    numbers, width, per_row, *sides = map(routine.size, (batch, count, vectors, *extents))
    strides = [math.prod(sides[axis:], start=channels.count) for axis in range(len(sides) + 1)]
    with f.loop(first, last) as unit:
        row, start = unit // per_row, unit % per_row * lanes
        given = which[row]
        image = (given < 0).select(given + numbers, given)
        with f.when(~image.compare("ult", numbers)):
            routine.report_bad_index(kernel.origins[0], given, numbers)
            f.ret()
        at, left = row * width + start, (width - start).min(lanes)
        own = [it.load(at, lanes, first_lanes(left, lanes)) for it in points]
        neighbours = itertools.product(*map(_taps, own, sides, strides[1:]))
        for corner, taps in zip(corners, neighbours, strict=True):
            corner.tabulate(images + image * strides[0], taps, own[len(sides) :])
        with f.loop(0, left) as point:
            for chunk in channels.loop():
                total = channels.zeros
                for pixel, weight in (it.read(point, chunk.first) for it in corners):
                    total = pixel.load(0, chunk.lanes, chunk.mask).multiply_add(weight, total)
                chunk.store(result, (at + point) * channels.count, total)
    return routine.launch("interpolation", tasks, work)


def _taps(place: Val, size: Val, stride: Val) -> tuple[_Tap, _Tap]:
    below = place.intrinsic("floor")
    is_near = (below >= -1) & (below < 2**31)  # or it cannot be converted
    index, beyond = is_near.select(below, -2).convert("fptosi", I32), place - below

    def tap(at: Val, weight: Val) -> _Tap:
        return _Tap(at.resized(I64) * stride, weight, at.compare("ult", size.resized(I32)))

    return tap(index, 1 - beyond), tap(index + 1, beyond)

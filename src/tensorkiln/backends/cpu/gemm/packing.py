"""Panels: the right operand of a product, laid out in the order that the tile reads it."""

from __future__ import annotations

import math

from tensorkiln.backends.cpu import costs
from tensorkiln.backends.cpu.formulas import evaluate
from tensorkiln.backends.cpu.gemm.microkernel import Tile
from tensorkiln.backends.cpu.llvm import Val
from tensorkiln.backends.cpu.points import Point
from tensorkiln.graph import TensorType
from tensorkiln.runtime.storage import WeightStore
from tensorkiln.schedule.buffers import Buffer
from tensorkiln.schedule.formulas import Formula
from tensorkiln.schedule.kernels import Contraction
from tensorkiln.tensor.dtypes import Array


class WeightPacker:
    """Packs constants at compile time, and once only where layers share them."""

    def __init__(self) -> None:
        self.store = WeightStore()
        self._packed: dict[object, tuple[Array, Buffer]] = {}

    def panels(self, weights: Array, tile: Tile) -> Buffer:
        """`[matrices, panels, taps, steps, width, group]`; the last panel is filled with zeros."""
        key = (weights.ctypes.data, weights.shape, weights.strides, weights.dtype, tile.width)
        if key not in self._packed:
            packed = self._pack(weights, tile.width, tile.group)
            if packed.dtype.name == "bfloat16":  # a warm start must not import ml_dtypes
                packed = packed.view("uint16")
            self._packed[key] = (weights, Buffer(TensorType.of(packed), packed))
        return self._packed[key][1]

    def _pack(self, weights: Array, width: int, group: int) -> Array:
        matrices, taps, depth, columns = weights.shape
        shape = (matrices, math.ceil(columns / width), taps, depth // group, width, group)
        packed = self.store.take(shape, weights.dtype)
        grouped = weights.reshape(matrices, taps, depth // group, group, columns).swapaxes(-1, -2)
        packed[:, -1] = 0
        for panel, first in enumerate(range(0, columns, width)):
            packed[:, panel, ..., : columns - first, :] = grouped[..., first : first + width, :]
        return packed


def write_packing(
    kernel: Contraction, tile: Tile, point: Point, column: Val, first: Val, steps: Val, panel: Val
) -> None:
    """Evaluate a right operand that is not constant, for one tap and `steps` from `first`.

    The panel is laid out as `WeightPacker` lays it out: each lane holds one step's group.
    """
    right, f, group = kernel.right, point.f, tile.group
    assert isinstance(right, Formula)
    columns = point.routine.size(kernel.column.limit)
    if len(costs.scattered(right, kernel.column)) <= len(costs.scattered(right, kernel.inner)):
        with f.loop(0, steps) as step:
            for vector in range(tile.vectors):
                members = []
                for member in range(group):
                    at = point.at({kernel.inner: (first + step) * group + member})
                    at = at.vector(kernel.column, column + vector * tile.lanes, tile.lanes)
                    members.append(evaluate(right, at.given(at.before(columns))).splat(tile.lanes))
                place = panel.offset(tile.vector, step * tile.vectors + vector)
                f.store(_interleaved(members), place)
        return
    with f.loop(0, tile.vectors) as number, f.loop(0, steps, tile.lanes) as step:
        lines = []
        for lane in range(tile.lanes):
            place = (column + number * tile.lanes + lane).min(columns - 1)
            at = point.at({kernel.column: place})
            at = at.vector(kernel.inner, (first + step) * group, tile.lanes * group)
            line = evaluate(right, at.until((first + steps) * group)).splat(at.lanes)
            lines.append(line.viewed(tile.vector.scalar))
        for lane, line in enumerate(transposed(lines)):
            f.store(line, panel.offset(tile.vector, (step + lane) * tile.vectors + number))


def _interleaved(vectors: list[Val]) -> Val:
    """The first lane of each vector, then the second of each, and so on."""
    if len(vectors) == 1:
        return vectors[0]
    even, odd = _interleaved(vectors[::2]), _interleaved(vectors[1::2])
    return even.shuffle(odd, [n // 2 + n % 2 * even.lanes for n in range(2 * even.lanes)])


def transposed(lines: list[Val]) -> list[Val]:
    """Transpose a square of vectors. Each round swaps a bit of the line number with the lane's."""
    count, lines = len(lines), list(lines)
    for bit in (1 << power for power in range(count.bit_length() - 1)):
        low = [count + lane - bit if lane & bit else lane for lane in range(count)]
        high = [count + lane if lane & bit else lane + bit for lane in range(count)]
        for number in (it for it in range(count) if not it & bit):
            a, b = lines[number], lines[number + bit]
            lines[number], lines[number + bit] = a.shuffle(b, low), a.shuffle(b, high)
    return lines

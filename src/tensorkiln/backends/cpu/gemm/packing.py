"""Packing B into panels of NR columns, in the order in which the microkernel reads it.

A panel is `[taps, steps, NR, KR]`, so one step is a few whole vectors, each of whose lanes holds
KR consecutive elements of one column.
"""

from __future__ import annotations

import math

import numpy as np

from tensorkiln.backends.cpu import costs
from tensorkiln.backends.cpu.formulas import evaluate
from tensorkiln.backends.cpu.gemm.microkernel import KBlock, Microkernel
from tensorkiln.backends.cpu.llvm import Val, interleaved
from tensorkiln.backends.cpu.points import Point
from tensorkiln.graph import TensorType
from tensorkiln.runtime.storage import WeightStore
from tensorkiln.schedule.buffers import Buffer
from tensorkiln.schedule.formulas import Formula
from tensorkiln.schedule.kernels import Contraction
from tensorkiln.tensor.dtypes import Array

_SAMPLES = 61  # elements that tell most weights apart; a prime, to fall in many columns


class WeightPacker:
    """Packs constant B operands at compile time. Layers that share weights share the panels."""

    def __init__(self) -> None:
        self._store = WeightStore()
        self._packed: dict[object, tuple[Array, Buffer]] = {}

    def pack(self, weights: Array, nr: int, kr: int) -> Buffer:
        """From `[matrices, taps, K, N]` to `[matrices, panels, *panel]`, padded with zeros.

        Rewrites convert shared weights once for each layer, so equal copies are looked for too.
        """
        form = (weights.shape, weights.dtype, nr, kr)
        by_address = (form, weights.ctypes.data, weights.strides)
        if by_address in self._packed:
            return self._packed[by_address][1]
        by_sample = (form, weights.flat[:: weights.size // _SAMPLES + 1].tobytes())
        if (similar := self._packed.get(by_sample)) and _have_same_bits(similar[0], weights):
            return similar[1]
        packed = self._pack(weights, nr, kr)
        if packed.dtype.name == "bfloat16":  # a warm start must not import ml_dtypes
            packed = packed.view("uint16")
        buffer = Buffer(TensorType.of(packed), packed)
        self._packed[by_address] = self._packed[by_sample] = (weights, buffer)
        return buffer

    def _pack(self, weights: Array, nr: int, kr: int) -> Array:
        matrices, taps, k, n = weights.shape
        shape = (matrices, math.ceil(n / nr), taps, k // kr, nr, kr)
        packed = self._store.take(shape, weights.dtype)
        grouped = weights.reshape(matrices, taps, k // kr, kr, n).swapaxes(-1, -2)
        packed[:, -1] = 0
        for panel, first in enumerate(range(0, n, nr)):
            packed[:, panel, ..., : n - first, :] = grouped[..., first : first + nr, :]
        return packed


def _have_same_bits(one: Array, other: Array) -> bool:
    bits = f"u{one.itemsize}"
    return np.array_equal(one.view(bits), other.view(bits))


def pack_at_run_time(
    kernel: Contraction, micro: Microkernel, point: Point, column: Val, block: KBlock, panel: Val
) -> None:
    """Emit code that evaluates a non-constant B into a panel, for one tap of a K block."""
    right, f, kr = kernel.right, point.f, micro.kr
    assert isinstance(right, Formula)
    first, steps = block.first_step, block.steps
    columns = point.routine.size(kernel.column.limit)
    along_n, along_k = (costs.non_contiguous(right, it) for it in (kernel.column, kernel.inner))
    if len(along_n) <= len(along_k):
        with f.loop(0, steps) as step:
            for vector in range(micro.vectors):
                parts = []
                for k in range(kr):
                    at = point.at({kernel.inner: (first + step) * kr + k})
                    at = at.vector(kernel.column, column + vector * micro.lanes, micro.lanes)
                    at = at.predicated(at.lanes_before(columns))
                    parts.append(evaluate(right, at).splat(micro.lanes))
                address = panel.offset(micro.vector, step * micro.vectors + vector)
                f.store(interleaved(parts), address)
        return
    # B is contiguous along K, as the keys of attention are: load along K and transpose.
    with f.loop(0, micro.vectors) as number, f.loop(0, steps, micro.lanes) as step:
        rows = []
        for lane in range(micro.lanes):
            n = (column + number * micro.lanes + lane).min(columns - 1)
            at = point.at({kernel.column: n})
            at = at.vector(kernel.inner, (first + step) * kr, micro.lanes * kr)
            row = evaluate(right, at.masked_to((first + steps) * kr)).splat(at.lanes)
            rows.append(row.viewed(micro.vector.scalar))
        for lane, row in enumerate(_transpose(rows)):
            f.store(row, panel.offset(micro.vector, (step + lane) * micro.vectors + number))


def _transpose(rows: list[Val]) -> list[Val]:
    """Transpose a square of vectors. Each round swaps one bit of the row and lane numbers."""
    count, rows = len(rows), list(rows)
    for bit in (1 << power for power in range(count.bit_length() - 1)):
        low = [count + lane - bit if lane & bit else lane for lane in range(count)]
        high = [count + lane if lane & bit else lane + bit for lane in range(count)]
        for number in (it for it in range(count) if not it & bit):
            a, b = rows[number], rows[number + bit]
            rows[number], rows[number + bit] = a.shuffle(b, low), a.shuffle(b, high)
    return rows

"""Packing B into panels of NR columns, in the order in which the microkernel reads it.

A panel is `[taps, steps, NR, KR]`, so one step is a few whole vectors, each of whose lanes holds
KR consecutive elements of one column.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Hashable
from functools import partial

import numpy as np

from tensorkiln.backends.cpu import costs
from tensorkiln.backends.cpu.formulas import evaluate
from tensorkiln.backends.cpu.gemm.microkernel import KBlock, Microkernel
from tensorkiln.backends.cpu.llvm import Val, interleaved, transposed
from tensorkiln.backends.cpu.points import Point
from tensorkiln.graph import TensorType
from tensorkiln.runtime.background import Background
from tensorkiln.runtime.storage import WeightStore
from tensorkiln.schedule.buffers import Buffer, ravel_index, unravel_index
from tensorkiln.schedule.formulas import Formula, Load
from tensorkiln.schedule.kernels import Contraction
from tensorkiln.tensor.dtypes import Array, DType

_SMALLEST_SHARED_TABLE = 2**18  # bytes
_BYTES_PER_JOB = 2**24  # few enough for two threads to share a large matrix
_SAMPLES = 61  # elements that tell most weights apart; a prime, to fall in many columns


class WeightPacker:
    """Packs constant B operands at compile time. Layers that share weights share the panels.

    It keeps no operand alive, so that a large model's weights are never all in memory twice.
    With a `background`, the panels have their elements only once that has finished.
    """

    def __init__(self, background: Background | None = None) -> None:
        self._store, self._background = WeightStore(), background
        self._by_place: dict[Hashable, tuple[weakref.ref[Array], dict[Hashable, Buffer]]] = {}
        self._by_sample: dict[Hashable, Buffer] = {}

    def pack(self, weights: Array, nr: int, kr: int) -> Buffer:
        """From `[matrices, taps, K, N]` to `[matrices, panels, *panel]`, padded with zeros."""
        forms = self._packed_forms(weights)
        if (nr, kr) not in forms:
            forms[nr, kr] = self._equal_or_new(weights, nr, kr)
        return forms[nr, kr]

    def pack_mixed(self, weights: Array, nr: int, kr: int, mix: Array, dtype: DType) -> Buffer:
        """Like `pack`, with the taps replaced by `mix @ taps`, as Winograd's method needs."""
        forms, key = self._packed_forms(weights), (nr, kr, mix.tobytes())
        if key not in forms:
            _, _, k, n = weights.shape
            panels = self._store.take(
                (1, math.ceil(n / nr), len(mix), k // kr, nr, kr), dtype.numpy
            )
            _fill(panels, _in_steps(weights, kr), partial(_mix, mix), self._background)
            forms[key] = Buffer(TensorType.of(panels), panels)
        return forms[key]

    def redirect(self, load: Load) -> None:
        """If the load reads a matrix whose rows were packed as columns, make it read the panels.

        A table of embeddings that is also the model's last layer is then stored only once.
        """
        table = load.buffer.data
        if table is None or table.ndim != 2 or table.nbytes < _SMALLEST_SHARED_TABLE:
            return
        if packed := next(iter(self._packed_forms(table.T[None, None]).values()), None):
            _, *shape = packed.type.shape
            nr, kr = shape[-2:]
            n, k = unravel_index(load.offset, table.shape)
            load.buffer = packed
            load.indices = (ravel_index((n // nr, 0, k // kr, n % nr, k % kr), shape),)

    def _packed_forms(self, weights: Array) -> dict[Hashable, Buffer]:
        """Of the array that lies at this place, by NR and KR."""
        place = (weights.ctypes.data, weights.shape, weights.dtype, weights.squeeze().strides)
        if place not in self._by_place or self._by_place[place][0]() is None:
            owner = weights.base if isinstance(weights.base, np.ndarray) else weights
            self._by_place[place] = weakref.ref(owner), {}
        return self._by_place[place][1]

    def _equal_or_new(self, weights: Array, nr: int, kr: int) -> Buffer:
        """Rewrites convert shared weights once for each layer, so equal copies are looked for."""
        matrices, taps, k, n = weights.shape
        shape = (matrices, math.ceil(n / nr), taps, k // kr, nr, kr)
        sample = (shape, weights.dtype, weights.flat[:: weights.size // _SAMPLES + 1].tobytes())
        if (similar := self._by_sample.get(sample)) is not None:
            assert similar.data is not None
            if self._background:
                self._background.finish()
            if _have_same_bits(similar.data, _packed(weights, np.empty(shape, weights.dtype))):
                return similar
        packed = _packed(weights, self._store.take(shape, weights.dtype), self._background)
        if packed.dtype.name == "bfloat16":  # a warm start must not import ml_dtypes
            packed = packed.view("uint16")
        self._by_sample[sample] = Buffer(TensorType.of(packed), packed)
        return self._by_sample[sample]


def _packed(weights: Array, panels: Array, background: Background | None = None) -> Array:
    kr = panels.shape[-1]
    grouped, into = _in_steps(weights, kr), panels
    if grouped.strides[-1] == grouped.itemsize:  # whole steps are copied several times faster
        grouped, into = (it.view(f"u{kr * it.itemsize}") for it in (grouped, panels))
    _fill(into, grouped, np.copyto, background)
    return panels


def _in_steps(weights: Array, kr: int) -> Array:
    """As `[matrices, taps, steps, N, KR]`."""
    matrices, taps, k, n = weights.shape
    return weights.reshape(matrices, taps, k // kr, kr, n).swapaxes(-1, -2)


def _fill(
    panels: Array, steps: Array, copy: Callable[[Array, Array], None], background: Background | None
) -> None:
    *_, nr, kr = panels.shape
    whole, rest = divmod(steps.shape[3], nr)
    if rest:
        panels[:, -1, ..., rest:, :] = 0
        copy(panels[:, -1:, ..., :rest, :], steps[:, None, ..., whole * nr :, :])
    split = steps[..., : whole * nr, :].reshape(*steps.shape[:3], whole, nr, kr)
    source, into = np.moveaxis(split, 3, 1), panels[:, :whole]
    at_once = _BYTES_PER_JOB // max(into[:, :1].nbytes, 1) + 1
    for first in range(0, whole, at_once):
        part = np.s_[:, first : first + at_once]
        if background:
            background.add(partial(copy, into[part], source[part]), into[part].nbytes)
        else:
            copy(into[part], source[part])


def _mix(mix: Array, into: Array, source: Array) -> None:
    """A small product for each step. A large one would wake BLAS's threads, which then spin."""
    taps = source.astype(mix.dtype, order="C").reshape(*source.shape[:4], -1)
    rows = into.reshape(*into.shape[:4], -1)  # a view, since the last two axes are dense
    np.matmul(mix, taps.swapaxes(2, 3), out=rows.swapaxes(2, 3), casting="unsafe")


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
        for lane, row in enumerate(transposed(rows)):
            f.store(row, panel.offset(micro.vector, (step + lane) * micro.vectors + number))

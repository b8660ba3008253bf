"""Choosing how each convolution is computed, where a channels-last GEMM is not the best way.

A GEMM has a lane for each filter of a group. If those are few, several groups can share a vector,
or else the lanes can be positions, with the channels first. That also spares two transposes
where a tensor comes and goes in that order. A rough count of cycles decides.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from tensorkiln.backends.cpu import summation
from tensorkiln.backends.cpu.convolution.columns import ColumnKernel
from tensorkiln.backends.cpu.convolution.tiles import MAX_STRIDE, TileKernel
from tensorkiln.graph import Graph, Node, Shape, TensorType, Value, sizes
from tensorkiln.graph.estimates import estimate_in_image
from tensorkiln.operators import Term, Writer
from tensorkiln.operators.convolution import Conv
from tensorkiln.operators.elementwise import Elementwise
from tensorkiln.operators.movement import Movement
from tensorkiln.operators.windows import Fold, Unfold, Window
from tensorkiln.runtime.target import Target
from tensorkiln.schedule.layout import KERNEL_OPERATORS, Orders, result_order
from tensorkiln.schedule.preparation import FEW_CHANNELS, absorb_padding
from tensorkiln.schedule.primitives import Copy, Depthwise, PlanarConv
from tensorkiln.tensor.dtypes import DType

# In cycles for one vector. A load is unaligned, and a pointer is one row's for one tap of a GEMM.
_PRODUCT, _TILE_PRODUCT, _STRIP_PRODUCT = 0.55, 0.67, 0.7
_LOAD, _POINTER, _STORE, _LATENCY, _COPY, _TRANSPOSE = 1.3, 2, 3, 4, 4, 8
_FEW_PLANES = 4  # are interleaved as cheaply as they are copied
_PLANAR_MARGIN = 1.5  # among channels-last layers, whose neighbours may be fused with a GEMM
_WINOGRAD_GAIN, _WINOGRAD_CHANNELS = 2, 32
_MAX_COVER = 2.5  # outputs that Winograd's patches cover, for each that is wanted
_FEW_FILTERS = 8
_MAX_COLUMN_STRIDE = 2
_SHORT_CHAIN = 8  # additions; the processor overlaps such a sum with the next
_FILTERS_PER_TAP = 4  # with more, strided inputs are picked once rather than by each tile
_MAX_TERMS = 2**16  # each task lists them
_MAX_PLANAR_WEIGHTS = 2**17  # of a group; every block of outputs reads them all


Form = Callable[[Conv, Term, Term], Term]


def choose_convolutions(graph: Graph, target: Target, precision: str) -> None:
    """Follows the orders of axes as the layout will assign them."""
    if not any(isinstance(node.op, Conv) for node in graph):
        return
    orders, leaving = Orders(), _leaving_channels_first(graph)
    for node in list(graph):
        if not isinstance(node.op, Conv):
            if isinstance(node.op, KERNEL_OPERATORS):
                orders[node.output] = result_order(node, orders)
            continue
        op, result, form = node.op, node.output, None
        x, w = map(Writer.replacing(node).term, node.inputs)
        if op.windows and _has_choice(op, w.type, precision):
            long_axes = [axis for axis in orders[x.value] if x.shape[axis] != 1]
            comes_planar = long_axes[-1:] == [x.rank - 1]
            form = _Layer(op, w.type, result.shape, comes_planar, result in leaving, target).form()
        if form is _subgrids and not w.value.is_constant:
            form = None
        if form:
            result = form(op, x, w).reshape(result.shape).value
            graph.replace(node, [result])
        if form not in (_tiles, _columns):
            orders[result] = (0, *range(2, x.rank), 1)


def _has_choice(op: Conv, w: TensorType, precision: str) -> bool:
    """Only a GEMM can lower the precision, which gains more unless it has few filters."""
    is_fixed = all(isinstance(it, int) and it > 0 for it in w.shape)
    if type(op) is not Conv or not w.dtype.is_float or not is_fixed:
        return False
    return precision == "fp32" or op.groups > 1 or sizes.at_most(w.shape[0], _FEW_FILTERS)


def _leaving_channels_first(graph: Graph) -> set[Value]:
    """The values from which only moves and elementwise operators lead to the graph's outputs."""
    found: set[Value] = set()
    for node in reversed(graph):
        for value in node.outputs:
            if all(it is graph.end or _passes_on(it, found) for it in value.readers):
                found.add(value)
    return found


def _passes_on(node: Node, leaving: set[Value]) -> bool:
    return isinstance(node.op, Elementwise | Movement | Fold) and node.output in leaving


class _Layer:
    """Its costs are cycles for as many positions as a vector has lanes."""

    def __init__(
        self,
        op: Conv,
        w: TensorType,
        shape: Shape,
        comes_planar: bool,
        leaves_planar: bool,
        target: Target,
    ) -> None:
        self._op, self._dtype, self._target = op, w.dtype, target
        self._sides = [estimate_in_image(side, len(op.windows)) for side in shape[2:]]
        self._comes_planar, self._leaves_planar = comes_planar, leaves_planar
        self._lanes = target.vector_bytes // w.dtype.itemsize
        self._outputs, self._channels = sizes.fixed(w.shape[:2])
        self._filters, self._terms = self._outputs // op.groups, self._channels * math.prod(op.taps)
        self._inputs = self._channels * op.groups * math.prod(it.stride for it in op.windows)

    def form(self) -> Form | None:
        """None for what `prepare` makes of it."""
        planar = {_tiles: self._tiles_cost(), _columns: self._columns_cost()}
        best = min(planar, key=planar.__getitem__)
        moved = (not self._comes_planar) * self._inputs + (not self._leaves_planar) * self._outputs
        cost = (planar[best] + moved * _TRANSPOSE) * (_PLANAR_MARGIN if moved else 1)
        if self._dtype is DType.float32 and cost < self._channels_last_cost():
            return best
        if self._gains_by_subgrids:
            return _subgrids
        return _small_groups if self._channels > 1 and self._shares_vectors else None

    @property
    def _shares_vectors(self) -> bool:
        """Whether whole groups fill a vector, once the inputs are repeated to match the filters."""
        divides = self._lanes % self._channels == self._filters % self._channels == 0
        is_small = self._channels == 1 or self._filters <= self._lanes
        return self._op.groups > 1 and divides and is_small

    @property
    def _is_wide(self) -> bool:
        return min(self._channels, self._filters) >= _WINOGRAD_CHANNELS

    @property
    def _gains_by_subgrids(self) -> bool:
        """Winograd's method takes 36 products for 4 x 4 outputs, of which some may be padding."""
        windows, sides = self._op.windows, self._sides
        steps = [it.dilation for it in windows]
        if windows != tuple(Window(3, 1, step, step, step) for step in steps) or len(steps) != 2:
            return False
        covered = math.prod(map(_rounded_up, sides, [4 * step for step in steps]))
        is_dilated = max(steps) > 1 and self._op.groups == 1 and self._dtype is DType.float32
        return is_dilated and self._is_wide and covered <= _MAX_COVER * math.prod(sides)

    def _channels_last_cost(self) -> float:
        op, lanes = self._op, self._lanes
        if self._shares_vectors:
            cost = (_STRIP_PRODUCT * self._terms + _STORE) * _rounded_up(self._outputs, lanes)
            cost += (self._filters > self._channels) * self._outputs * lanes
        else:
            cost = (_PRODUCT * self._terms + _STORE) * _rounded_up(self._filters, lanes)
            is_merged = op.groups == 1 and self._channels < FEW_CHANNELS
            pointers = math.prod(op.taps[:-1] if is_merged else op.taps)
            cost = (cost + pointers * lanes * _POINTER) * op.groups
            is_3x3 = [it[:3] for it in op.windows] == [(3, 1, 1)] * 2 and op.groups == 1
            if self._gains_by_subgrids or (is_3x3 and self._is_wide):
                cost /= _WINOGRAD_GAIN
        is_interleaved = self._channels * op.groups <= _FEW_PLANES
        cost += self._comes_planar * self._inputs * (_COPY if is_interleaved else _TRANSPOSE)
        return cost + self._leaves_planar * self._outputs * _TRANSPOSE

    def _tiles_cost(self) -> float:
        op, stride = self._op, self._op.windows[-1].stride
        is_large = self._terms > _MAX_TERMS or self._terms * self._filters > _MAX_PLANAR_WEIGHTS
        if stride > MAX_STRIDE or is_large:
            return math.inf
        filters = TileKernel.choose(self._target, self._filters, self._terms, stride).filters
        step = max(_TILE_PRODUCT * filters + (stride - 1) / 2, _LOAD * stride)
        cost = op.groups * self._terms * math.ceil(self._filters / filters) * step
        is_flat = self._comes_planar and _is_pointwise(op.windows)
        width = math.prod(self._sides) if is_flat else self._sides[-1]
        cost = (cost + _STORE * self._outputs) / _filled(width, self._lanes)
        cost *= 2 if width < self._lanes else 1  # a tile is then one vector
        return cost + _COPY * self._inputs * any(it != it.unpadded() for it in op.windows)

    def _columns_cost(self) -> float:
        """Only x86 has masked loads, and only from AVX on."""
        target, windows = self._target, (Window(1), *self._op.windows)[-2:]
        down, across = windows
        if (
            (self._channels, "avx" in target.features) != (1, True)
            or len(self._op.windows) > 2
            or across.stride > _MAX_COLUMN_STRIDE
            or down.taps > target.registers // 2
            or self._terms > summation.BLOCK
        ):
            return math.inf
        micro = ColumnKernel.choose(target, windows, (1, *self._sides)[-2])
        loads = _LOAD * across.stride * len(micro.shifts)
        wait = _LATENCY if across.taps > _SHORT_CHAIN else 0
        step = max(_PRODUCT * down.taps * micro.height, loads, wait) / micro.height
        return self._outputs * (across.taps * step + _STORE) / _filled(self._sides[-1], self._lanes)


def _rounded_up(count: int, unit: int) -> int:
    return count + -count % unit


def _filled(width: int, lanes: int) -> float:
    """The share of a row's lanes that are in use."""
    return width / _rounded_up(width, lanes)


def _is_pointwise(windows: tuple[Window, ...]) -> bool:
    return all(window == Window(1) for window in windows)


def _columns(op: Conv, x: Term, w: Term) -> Term:
    x, windows = absorb_padding(x, op.windows, 0)
    if len(windows) == 1:
        x, windows = x.unsqueeze(2), (Window(1), *windows)
    return PlanarConv(windows, x.dtype, op.groups, by_columns=True)(x, w.merge_axes(1, w.rank))


def _tiles(op: Conv, x: Term, w: Term) -> Term:
    x, windows = absorb_padding(x, op.windows, 0)
    if _is_pointwise(windows):
        x, windows = x.merge_axes(2, x.rank), (Window(1),)
    *outer, last = windows
    if last.stride > 2 and sizes.at_most(_FILTERS_PER_TAP * last.taps * op.groups, w.shape[0]):
        # The taps of the last axis become an axis before it, as the weights have them.
        along_last = Unfold((*[Window(1)] * len(outer), last.unpadded()))
        unfolded = along_last(Unfold(windows).padded(x, 0))
        x = Copy()(unfolded.moveaxis(-1, x.rank - 1))
        x = x.reshape(x.shape[: len(windows) + 3])
        windows = (*map(Window.unpadded, outer), Window(last.taps), Window(1))
    elif any(it != it.unpadded() for it in windows):
        x = _padded_copy(x, windows)
    unpadded = tuple(map(Window.unpadded, windows))
    return PlanarConv(unpadded, x.dtype, op.groups)(x, w.merge_axes(1, w.rank))


def _padded_copy(x: Term, windows: tuple[Window, ...]) -> Term:
    """Both ends get the larger padding, so that the phases of a ConvTranspose share one copy."""
    margins = (0, 0, *(sizes.maximum(it.before, it.after) for it in windows))
    padded = Copy()(x.pad(margins, margins))
    for axis, window in enumerate(windows, 2):
        length = x.shape[axis] + window.before + window.after
        padded = padded.slice(axis, margins[axis] - window.before, length)
    return padded


def _subgrids(op: Conv, x: Term, w: Term) -> Term:
    """With dilation d, every d-th pixel is an image of its own, and needs no dilation."""
    (batch, _, *sides), (down, across) = x.shape, (it.dilation for it in op.windows)
    rows, columns = map(sizes.ceildiv, sides, (down, across))
    # Zeros at the far end would lie amid a patch, which would then be convolved directly.
    top, left = rows * down - sides[0], columns * across - sides[1]
    padded = x.pad((0, 0, top, left), (0,) * 4)
    images = padded.reshape((*x.shape[:2], rows, down, columns, across)).transpose(0, 3, 5, 1, 2, 4)
    y = Conv((Window(3, 1, 1, 1, 1),) * 2)(images.merge_axes(0, 3), w)
    y = y.split_axis(0, (batch, down, across)).transpose(0, 3, 4, 1, 5, 2)
    return y.merge_axes(4, 6).merge_axes(2, 4).slice(2, top, sides[0]).slice(3, left, sides[1])


def _small_groups(op: Conv, x: Term, w: Term) -> Term:
    filters, size = sizes.fixed(w.shape[:2])
    x, windows = absorb_padding(x, op.windows, 0)
    x = x.moveaxis(1, -1)
    if (repeats := filters // (op.groups * size)) > 1:
        x = x.split_axis(-1, (op.groups, size)).repeated(x.rank - 1, repeats, whole=False)
        x = x.merge_axes(x.rank - 2, x.rank)
    turn, filter = np.ogrid[:size, :filters]
    rows = x.writer.constant(filter * size + (filter + turn) % size)
    turned = w.merge_axes(2, w.rank).merge_axes(0, 2).gather(rows).moveaxis(-1, 0).merge_axes(0, 2)
    return Depthwise(windows, x.dtype, group_size=size)(x, turned).moveaxis(-1, 1)

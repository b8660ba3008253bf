"""Choosing how each convolution is computed, where a channels-last GEMM is not the best way.

A GEMM has a lane for each filter of a group. If those are few, several groups can share a vector,
or else the lanes can be positions, with the channels first. That also spares two transposes
where a tensor comes and goes in that order. A rough count of cycles decides.
"""

from __future__ import annotations

import math

import numpy as np

from tensorkiln.backends.cpu.convolution.tiles import MAX_STRIDE, TileKernel
from tensorkiln.graph import Graph, Node, Size, Value, sizes
from tensorkiln.operators import Term, Writer
from tensorkiln.operators.convolution import Conv
from tensorkiln.operators.elementwise import Elementwise
from tensorkiln.operators.movement import Movement
from tensorkiln.operators.windows import Fold, Window
from tensorkiln.runtime.target import Target
from tensorkiln.schedule.layout import KERNEL_OPERATORS, Orders, result_order
from tensorkiln.schedule.preparation import absorb_padding
from tensorkiln.schedule.primitives import Copy, Depthwise, PlanarConv
from tensorkiln.tensor.dtypes import DType

# In cycles for one vector.
_TRANSPOSE, _COPY, _GROUP_TAP = 12, 3, 4
_FEW_PLANES = 4  # are interleaved as cheaply as they are copied
_PLANAR_MARGIN = 1.3  # among channels-last layers, whose neighbours may be fused with a GEMM
_WINOGRAD_GAIN, _WINOGRAD_CHANNELS = 2, 32
_MAX_TERMS = 2**16  # each task lists them
_MAX_PLANAR_WEIGHTS = 2**17  # of a group; every block of outputs reads them all


def choose_convolutions(graph: Graph, target: Target) -> None:
    """Follows the orders of axes as the layout will assign them."""
    if not any(isinstance(node.op, Conv) for node in graph):
        return
    orders, leaving = Orders(), _leaving_channels_first(graph)
    for node in list(graph):
        if not isinstance(node.op, Conv):
            if isinstance(node.op, KERNEL_OPERATORS):
                orders[node.output] = result_order(node, orders)
            continue
        op, result = node.op, node.output
        x, w = map(Writer.replacing(node).term, node.inputs)
        long_axes = [axis for axis in orders[x.value] if x.shape[axis] != 1]
        ends = (long_axes[-1:] == [x.rank - 1], result in leaving)
        is_plain = type(op) is Conv and all(isinstance(it, int) and it > 0 for it in w.shape)
        if is_plain and x.dtype is DType.float32 and _is_planar_better(node, op, target, *ends):
            graph.replace(node, [_planar(op, x, w).reshape(result.shape).value])
            continue
        if (
            is_plain
            and x.dtype.is_float
            and w.shape[1] != 1
            and _shares_vectors(op, w.value, target)
        ):
            result = _small_groups(op, x, w).reshape(result.shape).value
            graph.replace(node, [result])
        orders[result] = (0, *range(2, x.rank), 1)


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


def _shares_vectors(op: Conv, w: Value, target: Target) -> bool:
    """Whether whole groups fill a vector, once the inputs are repeated to match the filters."""
    filters, channels = sizes.fixed([w.shape[0] // op.groups, w.shape[1]])
    lanes = target.vector_bytes // w.dtype.itemsize
    fits = lanes % channels == filters % channels == 0 and (channels == 1 or filters <= lanes)
    return op.groups > 1 and fits


def _is_planar_better(
    node: Node, op: Conv, target: Target, comes_planar: bool, leaves_planar: bool
) -> bool:
    w, lanes, last = node.inputs[1], target.lanes, op.windows[-1]
    total, channels = sizes.fixed(w.shape[:2])
    filters, taps = total // op.groups, math.prod(op.taps)
    terms = channels * taps
    if last.stride > MAX_STRIDE or terms > _MAX_TERMS or terms * filters > _MAX_PLANAR_WEIGHTS:
        return False
    inputs = channels * op.groups * math.prod(it.stride for it in op.windows)

    # Both counts are for as many positions as a vector has lanes.
    if _shares_vectors(op, w, target):
        gemm = (
            0.7 * terms * _rounded_up(total, lanes) + (total > channels * op.groups) * total * lanes
        )
    else:
        gemm = 0.55 * op.groups * terms * _rounded_up(filters, lanes)
        gemm += op.groups * taps * lanes * _GROUP_TAP / 2
        is_3x3 = [it[:3] for it in op.windows] == [(3, 1, 1)] * 2 and op.groups == 1
        gemm /= _WINOGRAD_GAIN if is_3x3 and min(channels, filters) >= _WINOGRAD_CHANNELS else 1
    is_interleaved = channels * op.groups <= _FEW_PLANES
    gemm += comes_planar * inputs * (_COPY if is_interleaved else _TRANSPOSE)
    gemm += leaves_planar * total * _TRANSPOSE

    micro = TileKernel.choose(target, filters, terms, last.stride)
    step = max(0.6 * micro.filters + (last.stride - 1) / 2, 1.2 * last.stride)
    planar = op.groups * terms * math.ceil(filters / micro.filters) * step
    is_flat = comes_planar and _is_pointwise(op.windows)
    planar /= _filled(sizes.product(node.output.shape[2 if is_flat else -1 :]), lanes)
    planar += _COPY * inputs * any(it != it.unpadded() for it in op.windows)
    planar += _TRANSPOSE * ((not comes_planar) * inputs + (not leaves_planar) * total)
    return planar * (1 if leaves_planar else _PLANAR_MARGIN) < gemm


def _rounded_up(count: int, unit: int) -> int:
    return count + -count % unit


def _filled(width: Size, lanes: int) -> float:
    """The share of a row's lanes that are in use. A masked vector counts as two."""
    if not isinstance(width, int) or width == 0:
        return 1
    return width / _rounded_up(width, lanes) / (2 if width < lanes else 1)


def _is_pointwise(windows: tuple[Window, ...]) -> bool:
    return all(window == Window(1) for window in windows)


def _planar(op: Conv, x: Term, w: Term) -> Term:
    """Both ends get the larger padding, so that the phases of a ConvTranspose share one copy."""
    x, windows = absorb_padding(x, op.windows, 0)
    if _is_pointwise(windows):
        x, windows = x.merge_axes(2, x.rank), (Window(1),)
    margins = (0, 0, *(sizes.maximum(it.before, it.after) for it in windows))
    padded = x.pad(margins, margins) if any(it != 0 for it in margins) else x
    if padded is not x:
        padded = Copy()(padded)
    for axis, window in enumerate(windows, 2):
        length = x.shape[axis] + window.before + window.after
        padded = padded.slice(axis, margins[axis] - window.before, length)
    unpadded = tuple(map(Window.unpadded, windows))
    return PlanarConv(unpadded, x.dtype, op.groups)(padded, w.merge_axes(1, w.rank))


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

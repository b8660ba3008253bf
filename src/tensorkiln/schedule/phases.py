"""Transposed convolutions as ordinary ones, by the sub-pixel method.

With stride s, the outputs at q * s + r form *phase* r, which is a convolution of stride 1 by every
s-th tap. Adjacent phases that read the same inputs are one convolution with more filters. So no
patches are stored and summed, as they are in the operator's own decomposition.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tensorkiln.graph import Graph, Node, Shape, Value, sizes
from tensorkiln.operators import Term, Writer, op_of
from tensorkiln.operators.activations import Activation
from tensorkiln.operators.convolution import Conv, ConvTranspose
from tensorkiln.operators.elementwise import Elementwise
from tensorkiln.operators.normalization import BatchNorm
from tensorkiln.operators.terms import concatenate
from tensorkiln.operators.windows import Window
from tensorkiln.tensor.dtypes import Array

_WIDE = 64  # columns, which fill a GEMM's tile
_MAX_ROWS = 4  # of phases; each reads the input again


class _Phases(NamedTuple):
    """Along one axis. `taps` has a row for each phase, with the taps that the window takes."""

    window: Window
    taps: Array


class _Split(NamedTuple):
    """A tensor in pieces, one for each choice of `_Phases` along the axes.

    A piece is `[batch, groups * phases * filters, *positions]`.
    """

    axes: Sequence[Sequence[_Phases]]
    groups: int
    pieces: Sequence[Value]

    @property
    def counts(self) -> list[list[int]]:
        """Of each piece's phases, along the axes."""
        return [[len(it.taps) for it in chosen] for chosen in itertools.product(*self.axes)]

    def spread(self, vector: Term, counts: list[int]) -> Term:
        """A parameter for each filter, repeated for a piece's phases."""
        grouped = vector.reshape((self.groups, vector.type.size // self.groups))
        return grouped.repeated(1, math.prod(counts), whole=True).merge_axes(0, 2)

    def joined(self, writer: Writer, shape: Shape) -> Term:
        rank, filters = len(self.axes), shape[1] // self.groups
        pairs = [axis for n in range(rank) for axis in (3 + rank + n, 2 + n)]
        parts = [
            writer.term(piece)
            .split_axis(1, (self.groups, *counts, filters))
            .transpose(0, 1, 2 + rank, *pairs)
            .merge_axes(1, 3)
            for piece, counts in zip(self.pieces, self.counts, strict=True)
        ]
        for axis, count in reversed(list(enumerate(map(len, self.axes)))):
            runs = (parts[first : first + count] for first in range(0, len(parts), count))
            parts = [concatenate(run, 3 + 2 * axis) for run in runs]
        (y,) = parts
        for axis, length in enumerate(shape[2:], 2):
            y = y.merge_axes(axis, axis + 2).slice(axis, 0, length)
        return y


def split_phases(graph: Graph) -> None:
    """Elementwise operators that follow are applied to the pieces, as their epilogues."""
    splits: dict[Value, _Split] = {}
    for node in list(graph):
        if type(node.op) is ConvTranspose and node.output.type.size != 0:
            split = _convolved(node.op, *map(Writer.replacing(node).term, node.inputs))
        elif _is_channelwise(node, splits):
            split = _mapped(node, splits)
        else:
            continue
        if split:
            joined = split.joined(Writer.replacing(node), node.output.shape).value
            graph.replace(node, [joined])
            splits[joined] = split


def _convolved(op: ConvTranspose, x: Term, w: Term, *bias: Term) -> _Split | None:
    """The phases are padded with zeros, which are harmless only if the weights are finite."""
    # A Conv, here or in the decomposition, refuses an empty result that its kernels can cope with.
    x.writer.waive_guards()
    weights = w.value.array if w.value.is_constant else None
    if weights is None or weights.size == 0 or not np.isfinite(weights).all():
        return None
    axes = list(map(_phases_along, op.windows))
    if not all(axes):
        return None
    *strides, last = (it.stride for it in op.windows)
    if op.groups == 1 and weights.shape[1] * last >= _WIDE and math.prod(strides) <= _MAX_ROWS:
        # With a piece for each row of phases, the GEMMs can write their pixels in order.
        axes[:-1] = [
            [it._replace(taps=row[None]) for it in axis for row in it.taps] for axis in axes[:-1]
        ]
    split, pieces = _Split(axes, op.groups, ()), []
    for chosen, counts in zip(itertools.product(*axes), split.counts, strict=True):
        convolve = Conv(tuple(it.window for it in chosen), op.groups)
        filters = x.writer.constant(_filters(weights, op.groups, chosen))
        pieces.append(convolve(x, filters, *(split.spread(it, counts) for it in bias)).value)
    return split._replace(pieces=pieces)


def _is_channelwise(node: Node, splits: Mapping[Value, _Split]) -> bool:
    """Whether it is elementwise on tensors that are split alike, and on constants by channel."""
    tensors = [it for it in node.inputs if it in splits]
    if not tensors or not isinstance(node.op, Elementwise | Activation | BatchNorm):
        return False
    first, shape = splits[tensors[0]], node.output.shape
    by_channel = (shape[1], *[1] * (len(shape) - 2))
    vectors = [shape[1:2]] if isinstance(node.op, BatchNorm) else [by_channel, (1, *by_channel)]
    return all(
        splits[x].axes is first.axes and x.shape == shape
        if x in splits
        else x.is_constant and (x.type.size == 1 or x.shape in vectors)
        for x in node.inputs
    )


def _mapped(node: Node, splits: Mapping[Value, _Split]) -> _Split:
    writer, first = Writer.replacing(node), next(splits[it] for it in node.inputs if it in splits)
    writer.waive_guards()  # as above, since a scale may be folded into the Conv

    def operand(x: Value, number: int) -> Term:
        if x in splits:
            return writer.term(splits[x].pieces[number])
        if isinstance(node.op, BatchNorm):
            return first.spread(writer.term(x), first.counts[number])
        if x.type.size == 1:
            return writer.term(x)
        return first.spread(writer.term(x), first.counts[number]).along(1, node.output.type.rank)

    numbers = range(len(first.pieces))
    pieces = (op_of(node)(*(operand(x, number) for x in node.inputs)) for number in numbers)
    return first._replace(pieces=[it.value for it in pieces])


def _phases_along(window: Window) -> list[_Phases]:
    """Empty if a phase would have no taps or skip inputs, or if the padding is not known."""
    stride, before, after = window.stride, window.before, window.after
    if not isinstance(before, int) or not isinstance(after, int):
        return []
    if stride > 1 and (window.dilation > 1 or window.taps < stride):
        return []
    extra = -((before + after - window.span) // stride) - 1  # positions, beyond one for each input

    def padded(phase: int) -> Window:
        last, first_tap = divmod(phase + before, stride)
        plain = Window(len(range(first_tap, window.taps, stride)), 1, window.dilation)
        return plain._replace(before=plain.span - 1 - last, after=last + extra)

    found = []
    for plain, phases in itertools.groupby(range(stride), padded):
        taps = [range((it + before) % stride, window.taps, stride)[::-1] for it in phases]
        found.append(_Phases(plain, np.array(taps)))
    margins = (margin for it in found for margin in (it.window.before, it.window.after))
    return found if all(sizes.at_most(0, it) for it in margins) else []


def _filters(weights: Array, groups: int, chosen: Sequence[_Phases]) -> Array:
    rank, channels = len(chosen), len(weights) // groups
    for axis, phases in reversed(list(enumerate(chosen, 2))):
        weights = weights.take(phases.taps, axis)
    grouped = weights.reshape(groups, channels, *weights.shape[1:])
    order = (0, *range(3, 3 + 2 * rank, 2), 2, 1, *range(4, 4 + 2 * rank, 2))
    return grouped.transpose(order).reshape(-1, channels, *weights.shape[3::2])

"""Convolution and pooling.

Window `o` starts at `o * stride - begin`, and the result's shape says how many there are.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tensorkiln.errors import FormatError, ShapeError, UnsupportedError
from tensorkiln.formats.nnc.codes import AXIS_ORDERS, NCHW, NHWC
from tensorkiln.formats.nnc.importer.commands.movement import reformatted
from tensorkiln.formats.nnc.importer.context import CommandContext, converts, converts_backward
from tensorkiln.formats.nnc.parameters import Hint
from tensorkiln.graph import Shape, TensorType, sizes
from tensorkiln.operators import Term
from tensorkiln.operators.convolution import Conv, ConvTranspose
from tensorkiln.operators.windows import Fold, MaxPool, SumPool, Window


class _Placement(NamedTuple):
    """The windows, and the rows and columns of an `image` of this size that they cover."""

    windows: tuple[Window, ...]
    covered: tuple[range, ...]
    image: tuple[int, ...]

    def cropped(self, x: Term) -> Term:
        for axis, kept in enumerate(self.covered, 2):
            x = x if len(kept) == x.shape[axis] else x.slice(axis, kept.start, len(kept))
        return x

    def restored(self, x: Term) -> Term:
        before = [kept.start for kept in self.covered]
        after = [size - kept.stop for size, kept in zip(self.image, self.covered, strict=True)]
        return x.pad([0, 0, *before], [0, 0, *after])

    def window_sizes(self, like: Term) -> Term:
        return SumPool(self.windows)(like.coerce(1).expand((1, 1, *map(len, self.covered))))


def _placement(
    cmd: CommandContext, image: Sequence[int], counts: Sequence[int] | None, taps: Shape
) -> _Placement:
    hint, windows, covered = cmd.hint, [], []
    if hint == Hint() and counts and _may_guess_hint(cmd):
        hint = _guessed_hint(image, counts, cmd["size"])
    dilations = cmd["dilation"] if cmd.name == "CONVOLUTION" else (1, 1)
    for axis, (size, extent) in enumerate(zip(image, sizes.fixed(taps), strict=True)):
        stride, begin, end = (pair[axis] for pair in hint)
        window = Window(extent, max(stride, 1), dilations[axis] or 1)
        count = counts[axis] if counts else (size + begin + end - window.span) // window.stride + 1
        stop = (count - 1) * window.stride + window.span - begin
        covered.append(range(max(-begin, 0), min(stop, size)))
        if count < 1 or not covered[-1]:
            raise ShapeError(f"no window of {window.span} lies in a size of {size}")
        windows.append(window._replace(before=max(begin, 0), after=max(stop - size, 0)))
    return _Placement(tuple(windows), tuple(covered), tuple(image))


def _may_guess_hint(cmd: CommandContext) -> bool:
    """ccv infers a missing hint only from declared shapes, those of the forward command."""
    forward = cmd.forward()
    if forward is None:
        return True
    image, result = forward.declared_input(0), forward.declared(0)
    if image is None or result is None:
        return False
    return (image.rank, forward.input_format(0)) == (result.rank, forward.output_format(0))


def _guessed_hint(image: Sequence[int], counts: Sequence[int], taps: Sequence[int]) -> Hint:
    strides, begins = [], []
    for size, count, extent in zip(image, counts, taps, strict=False):
        strides.append((size + count // 2) // count)
        begins.append(math.trunc(((count - 1) * strides[-1] - size + extent + 1) / 2))
    return Hint(tuple(strides), tuple(begins))


def _height_and_width(type: TensorType, format: int) -> tuple[int, ...]:
    if type.rank not in (3, 4):
        raise UnsupportedError(f"only images of rank 3 or 4 are supported, not {type}")
    if format not in AXIS_ORDERS:
        raise FormatError(f"format {format} is not one of NNC's")
    first = AXIS_ORDERS[format].replace("N" if type.rank == 3 else "", "").index("H")
    return sizes.fixed(type.shape[first : first + 2])


def _image(cmd: CommandContext, slot: int) -> Term:
    """`[batch, channels, height, width]`."""
    x = reformatted(cmd.input(slot), cmd.input_format(slot), NCHW)
    return x.unsqueeze(0) if x.rank == 3 else x


def _as_output(cmd: CommandContext, y: Term) -> Term:
    if cmd.output_type(0).rank == 3:
        y = y.squeeze(0)
    return reformatted(y, NCHW, cmd.output_format(0))


def _forward_placement(cmd: CommandContext, taps: Shape) -> _Placement:
    declared = cmd.declared(0)
    counts = _height_and_width(declared, cmd.output_format(0)) if declared else None
    image = _height_and_width(cmd.input(0).type, cmd.input_format(0))
    return _placement(cmd, image, counts, taps)


def _backward_placement(cmd: CommandContext, taps: Shape) -> _Placement:
    counts = _height_and_width(cmd.input(0).type, cmd.input_format(0))
    image = _height_and_width(cmd.output_type(0, 1), cmd.input_format(0))
    return _placement(cmd, image, counts, taps)


def _filter_format(cmd: CommandContext) -> int:
    if (format := cmd.input_format(0)) not in (NCHW, NHWC):
        raise UnsupportedError("a convolution must be in NCHW or NHWC")
    return format


def _filters(cmd: CommandContext, slot: int) -> Term:
    filters = cmd.input(slot)
    if filters.rank != 4:
        raise UnsupportedError(f"only filters of rank 4 are supported, not {filters.type}")
    return reformatted(filters, _filter_format(cmd), NCHW)


@converts("CONVOLUTION")
def convolution(cmd: CommandContext) -> Term:
    filters = _filters(cmd, 1)
    placement = _forward_placement(cmd, filters.shape[2:])
    bias = [cmd.input(2).reshape(filters.shape[:1])] if cmd.has_input(2) else []
    conv = Conv(placement.windows, cmd["groups"])
    return _as_output(cmd, conv(placement.cropped(_image(cmd, 0)), filters, *bias))


@converts_backward("CONVOLUTION")
def convolution_gradient(cmd: CommandContext, slot: int) -> Term:
    g = _image(cmd, 0)
    groups = max(cmd["groups"], 1)
    format = _filter_format(cmd)
    if slot == 2:
        return g.sum([0, 2, 3])
    if slot == 0:
        filters = _filters(cmd, 2)
        placement = _backward_placement(cmd, filters.shape[2:])
        spread = ConvTranspose(placement.windows, groups)(g, filters)
        return _as_output(cmd, placement.restored(spread))
    taps = _height_and_width(cmd.output_type(1, 2), format)
    placement = _backward_placement(cmd, taps)
    x = placement.cropped(_image(cmd, 1))
    shape = (g.shape[1], x.shape[1] // groups, *taps)
    return reformatted(Conv(placement.windows, groups).filter_gradient(g, x, shape), NCHW, format)


@converts("MAX_POOL", "AVERAGE_POOL")
def pool(cmd: CommandContext) -> Term:
    """Every image of a batch, though ccv's CPU kernels stop after the first."""
    placement = _forward_placement(cmd, tuple(cmd["size"][:2]))
    x = placement.cropped(_image(cmd, 0))
    if cmd.name == "MAX_POOL":
        return _as_output(cmd, MaxPool(placement.windows)(x))
    return _as_output(cmd, SumPool(placement.windows)(x) / placement.window_sizes(x))


@converts_backward("MAX_POOL", "AVERAGE_POOL")
def pool_gradient(cmd: CommandContext, slot: int) -> Term:
    """Every element that equals its window's maximum gets the whole gradient."""
    placement = _backward_placement(cmd, tuple(cmd["size"][:2]))
    g, fold = _image(cmd, 0), Fold(placement.windows)
    if cmd.name == "MAX_POOL":
        patches = fold.unfolded(placement.cropped(_image(cmd, 1)), 0)
        shares = patches.equals(_image(cmd, 2).unsqueeze(4, 5)).where(g.unsqueeze(4, 5), 0)
    else:
        shares = (g / placement.window_sizes(g)).unsqueeze(4, 5).expand(g.shape + fold.taps)
    return _as_output(cmd, placement.restored(fold(shares)))

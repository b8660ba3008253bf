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
from tensorkiln.formats.nnc.importer.context import Call, command, gradient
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

    def cell_counts(self, like: Term) -> Term:
        return SumPool(self.windows)(like.coerce(1).expand((1, 1, *map(len, self.covered))))


def _placement(
    call: Call, image: Sequence[int], counts: Sequence[int] | None, taps: Shape
) -> _Placement:
    hint, windows, covered = call.hint, [], []
    if hint == Hint() and counts and _may_guess_hint(call):
        hint = _guessed_hint(image, counts, call["size"])
    dilations = call["dilation"] if call.command == "CONVOLUTION" else (1, 1)
    for axis, (size, reach) in enumerate(zip(image, sizes.fixed(taps), strict=True)):
        stride, begin, end = (pair[axis] for pair in hint)
        window = Window(reach, max(stride, 1), dilations[axis] or 1)
        count = counts[axis] if counts else (size + begin + end - window.span) // window.stride + 1
        stop = (count - 1) * window.stride + window.span - begin
        covered.append(range(max(-begin, 0), min(stop, size)))
        if count < 1 or not covered[-1]:
            raise ShapeError(f"no window of {window.span} lies in a size of {size}")
        windows.append(window._replace(before=max(begin, 0), after=max(stop - size, 0)))
    return _Placement(tuple(windows), tuple(covered), tuple(image))


def _may_guess_hint(call: Call) -> bool:
    """Only between images whose shapes are declared. A backward command does as its forward."""
    forward = call.forward()
    if forward is None:
        return True
    image, result = forward.declared_input(0), forward.declared(0)
    if image is None or result is None:
        return False
    return (image.rank, forward.input_format(0)) == (result.rank, forward.output_format(0))


def _guessed_hint(image: Sequence[int], counts: Sequence[int], taps: Sequence[int]) -> Hint:
    strides, begins = [], []
    for size, count, reach in zip(image, counts, taps, strict=False):
        strides.append((size + count // 2) // count)
        begins.append(math.trunc(((count - 1) * strides[-1] - size + reach + 1) / 2))
    return Hint(tuple(strides), tuple(begins))


def _height_and_width(type: TensorType, format: int) -> tuple[int, ...]:
    if type.rank not in (3, 4):
        raise UnsupportedError(f"only images of rank 3 or 4 are supported, not {type}")
    if format not in AXIS_ORDERS:
        raise FormatError(f"format {format} is not one of NNC's")
    first = AXIS_ORDERS[format].replace("N" if type.rank == 3 else "", "").index("H")
    return sizes.fixed(type.shape[first : first + 2])


def _image(call: Call, slot: int) -> Term:
    """`[batch, channels, height, width]`."""
    x = reformatted(call.input(slot), call.input_format(slot), NCHW)
    return x.unsqueeze(0) if x.rank == 3 else x


def _as_output(call: Call, y: Term) -> Term:
    if call.output_type(0).rank == 3:
        y = y.squeeze(0)
    return reformatted(y, NCHW, call.output_format(0))


def _forward_placement(call: Call, taps: Shape) -> _Placement:
    declared = call.declared(0)
    counts = _height_and_width(declared, call.output_format(0)) if declared else None
    image = _height_and_width(call.input(0).type, call.input_format(0))
    return _placement(call, image, counts, taps)


def _backward_placement(call: Call, taps: Shape) -> _Placement:
    counts = _height_and_width(call.input(0).type, call.input_format(0))
    image = _height_and_width(call.output_type(0, 1), call.input_format(0))
    return _placement(call, image, counts, taps)


def _filter_format(call: Call) -> int:
    if (format := call.input_format(0)) not in (NCHW, NHWC):
        raise UnsupportedError("a convolution must be in NCHW or NHWC")
    return format


def _filters(call: Call, slot: int) -> Term:
    filters = call.input(slot)
    if filters.rank != 4:
        raise UnsupportedError(f"only filters of rank 4 are supported, not {filters.type}")
    return reformatted(filters, _filter_format(call), NCHW)


@command("CONVOLUTION")
def convolution(call: Call) -> Term:
    filters = _filters(call, 1)
    placement = _forward_placement(call, filters.shape[2:])
    bias = [call.input(2).reshape(filters.shape[:1])] if call.has(2) else []
    conv = Conv(placement.windows, call["groups"])
    return _as_output(call, conv(placement.cropped(_image(call, 0)), filters, *bias))


@gradient("CONVOLUTION")
def convolution_gradient(call: Call, slot: int) -> Term:
    g = _image(call, 0)
    groups = max(call["groups"], 1)
    format = _filter_format(call)
    if slot == 2:
        return g.sum([0, 2, 3])
    if slot == 0:
        filters = _filters(call, 2)
        placement = _backward_placement(call, filters.shape[2:])
        spread = ConvTranspose(placement.windows, groups)(g, filters)
        return _as_output(call, placement.restored(spread))
    taps = _height_and_width(call.output_type(1, 2), format)
    placement = _backward_placement(call, taps)
    x = placement.cropped(_image(call, 1))
    shape = (g.shape[1], x.shape[1] // groups, *taps)
    return reformatted(Conv(placement.windows, groups).filter_gradient(g, x, shape), NCHW, format)


@command("MAX_POOL", "AVERAGE_POOL")
def pool(call: Call) -> Term:
    """Every image of a batch, though ccv's CPU kernels stop after the first."""
    placement = _forward_placement(call, tuple(call["size"][:2]))
    x = placement.cropped(_image(call, 0))
    if call.command == "MAX_POOL":
        return _as_output(call, MaxPool(placement.windows)(x))
    return _as_output(call, SumPool(placement.windows)(x) / placement.cell_counts(x))


@gradient("MAX_POOL", "AVERAGE_POOL")
def pool_gradient(call: Call, slot: int) -> Term:
    """Every cell that equals its window's maximum gets the whole gradient."""
    placement = _backward_placement(call, tuple(call["size"][:2]))
    g, fold = _image(call, 0), Fold(placement.windows)
    if call.command == "MAX_POOL":
        patches = fold.unfolded(placement.cropped(_image(call, 1)), 0)
        shares = patches.equals(_image(call, 2).unsqueeze(4, 5)).where(g.unsqueeze(4, 5), 0)
    else:
        shares = (g / placement.cell_counts(g)).unsqueeze(4, 5).expand(g.shape + fold.taps)
    return _as_output(call, placement.restored(fold(shares)))

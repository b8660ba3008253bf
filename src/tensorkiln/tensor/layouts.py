"""The three layouts of a dense tensor, and conversions between them in host memory."""

from __future__ import annotations

from enum import StrEnum
from typing import NamedTuple

import numpy as np

from tensorkiln.errors import OptionError
from tensorkiln.tensor.dtypes import Array

BLOCK = 4  # the channels that NC4HW4 keeps side by side


class Layout(StrEnum):
    NHWC = "NHWC"
    NCHW = "NCHW"
    NC4HW4 = "NC4HW4"

    @staticmethod
    def named(name: object) -> Layout:
        if not isinstance(name, str) or name.upper() not in Layout.__members__:
            raise OptionError(f"layout cannot be {name!r}; it may be {', '.join(Layout)}")
        return Layout(name.upper())


class Form(NamedTuple):
    """A layout, and a shape in that layout's order. NC4HW4's shape is NCHW's, with C unpadded."""

    shape: tuple[int, ...]
    layout: Layout

    @property
    def is_packed(self) -> bool:
        """Below rank 2 there are no channels to pack."""
        return self.layout is Layout.NC4HW4 and len(self.shape) >= 2

    @property
    def has_channels_last(self) -> bool:
        """Below rank 3, NHWC is the same as NCHW."""
        return self.layout is Layout.NHWC and len(self.shape) >= 3

    @property
    def memory_shape(self) -> tuple[int, ...]:
        if not self.is_packed:
            return self.shape
        batch, channels, *spatial = self.shape
        return ((channels + BLOCK - 1) // BLOCK, batch, *spatial, BLOCK)

    @property
    def channels_first(self) -> tuple[int, ...]:
        shape = self.shape
        return (shape[0], shape[-1], *shape[1:-1]) if self.has_channels_last else shape

    def to(self, layout: Layout) -> Form:
        shape = self.channels_first
        if Form(shape, layout).has_channels_last:
            shape = (shape[0], *shape[2:], shape[1])
        return Form(shape, layout)

    def has_same_order(self, other: Form) -> bool:
        """Whether the two forms store the same elements at the same offsets."""
        is_packed_alike = self.is_packed == other.is_packed
        return is_packed_alike and self.has_channels_last == other.has_channels_last

    def extent(self, letter: str) -> int:
        """The size of the axis that this letter has in the layout's name, or 1 if there is none."""
        axis = self.layout.replace("4", "").index(letter)
        return self.shape[axis] if axis < len(self.shape) else 1

    def __str__(self) -> str:
        return f"[{', '.join(map(str, self.shape))}] {self.layout}"


def convert(source: Array, source_form: Form, target: Array, target_form: Form) -> None:
    """Copy a tensor's elements from one form to another. The arrays may overlap."""
    if source_form.has_same_order(target_form):
        target[...] = source
    elif source_form.is_packed:
        _unpack(_without_overlap(source, target), _as_nchw(target, target_form))
    elif target_form.is_packed:
        _pack(_as_nchw(_without_overlap(source, target), source_form), target)
    else:
        _as_nchw(target, target_form)[...] = _as_nchw(source, source_form)
    clear_padding(target, target_form)


def clear_padding(memory: Array, form: Form) -> None:
    if form.is_packed and (used := form.shape[1] % BLOCK):
        memory[-1, ..., used:] = 0


def _without_overlap(source: Array, target: Array) -> Array:
    return source.copy() if np.may_share_memory(source, target) else source


def _as_nchw(memory: Array, form: Form) -> Array:
    return np.moveaxis(memory, -1, 1) if form.has_channels_last else memory


def _pack(plain: Array, packed: Array) -> None:
    for lane in range(BLOCK):
        channels = plain[:, lane::BLOCK].swapaxes(0, 1)
        packed[: len(channels), ..., lane] = channels


def _unpack(packed: Array, plain: Array) -> None:
    for lane in range(BLOCK):
        channels = plain[:, lane::BLOCK].swapaxes(0, 1)
        channels[...] = packed[: len(channels), ..., lane]

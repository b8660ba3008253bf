"""Palettised tensors: each block is a palette, and then an index into it for every element."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import numpy as np

from tensorkiln.errors import FormatError
from tensorkiln.formats.nnc.codes import DATATYPES, PALETTISED, element_type
from tensorkiln.tensor.dtypes import Array, DType

INDEX_BITS = range(4, 9)
_KMEANS_ITERATIONS = 10
_BATCH_ELEMENTS = 2**16


class Palette(NamedTuple):
    """Blocks of `block` elements, whose indices have this many `bits`."""

    dtype: DType
    bits: int
    block: int

    @staticmethod
    def of(datatype: int) -> Palette:
        palette = Palette(element_type((datatype & 0xFF) << 12), datatype >> 8 & 15, datatype >> 32)
        if palette.bits not in INDEX_BITS or palette.block < 1 or not palette.dtype.is_float:
            raise FormatError(f"datatype {datatype:#x} does not describe a palette")
        return palette

    @property
    def datatype(self) -> int:
        return self.block << 32 | PALETTISED | self.bits << 8 | DATATYPES[self.dtype] >> 12

    def nbytes(self, count: int) -> int:
        """The bytes that this many elements take, with their palettes."""
        blocks, rest = divmod(count, self.block)
        return blocks * self._block_bytes(self.block) + (self._block_bytes(rest) if rest else 0)

    def _block_bytes(self, count: int) -> int:
        return (self.dtype.itemsize << self.bits) + math.ceil(count * self.bits / 8)

    def decode(self, data: Array, count: int) -> Array:
        """Many blocks at a time, and then the last one if it is short."""
        elements = np.empty(count, self.dtype.numpy)
        whole = count - count % self.block
        step = max(_BATCH_ELEMENTS // self.block, 1) * self.block
        for start, stop in itertools.pairwise([*range(0, whole, step), whole, count]):
            if length := min(self.block, stop - start):
                blocks = data[self.nbytes(start) : self.nbytes(stop)]
                rows = blocks.reshape(-1, self._block_bytes(length))
                elements[start:stop] = self._decoded_rows(rows, length).reshape(-1)
        return elements

    def _decoded_rows(self, blocks: Array, length: int) -> Array:
        head = self._block_bytes(0)
        entries = np.ascontiguousarray(blocks[:, :head]).view(self.dtype.numpy)
        packed = np.pad(blocks[:, head:], [(0, 0), (0, 1)]).astype(np.uint16)
        # An index lies within two neighbouring bytes.
        byte, bit = np.divmod(np.arange(length) * self.bits, 8)
        pairs = packed[:, :-1] << 8 | packed[:, 1:]
        indices = pairs.take(byte, axis=1) << bit.astype(np.uint16) >> 16 - self.bits
        return np.take_along_axis(entries, indices, axis=1)

    def encode(self, array: Array) -> bytes:
        flat, parts = array.reshape(-1), []
        for start in range(0, len(flat), self.block):
            block = flat[start : start + self.block].astype(np.float64)
            entries = _choose_palette(np.sort(block), 2**self.bits).astype(self.dtype.numpy)
            indices = _nearest(entries.astype(np.float64), block).astype(np.uint8)
            digits = np.unpackbits(indices[:, None], axis=1)[:, 8 - self.bits :]
            parts += [entries.tobytes(), np.packbits(digits).tobytes()]
        return b"".join(parts)


def _choose_palette(block: Array, count: int) -> Array:
    """A sorted palette: the block's own values if it has few, and otherwise k-means centres."""
    distinct = np.unique(block)
    if len(distinct) <= count:
        return np.pad(distinct, (0, count - len(distinct)), "edge")
    # Start between quantiles, which neglect the tails, and even steps, which neglect the middle.
    shares = (np.arange(count) + 0.5) / count
    centres: Array = (np.quantile(distinct, shares) + np.quantile(distinct[[0, -1]], shares)) / 2
    for _ in range(_KMEANS_ITERATIONS):
        nearest = _nearest(centres, block)
        members = np.bincount(nearest, minlength=count)
        means = np.bincount(nearest, block, count) / np.maximum(members, 1)
        centres = np.where(members, means, centres)
    return centres


def _nearest(entries: Array, block: Array) -> Array:
    return np.searchsorted(entries[:-1] / 2 + entries[1:] / 2, block)

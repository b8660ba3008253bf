"""The microkernel for channels first: a few filters by a few vectors of positions, in registers.

It is a GEMM's microkernel with the roles exchanged: weights are broadcast, and inputs are loaded as
vectors. Two tables stand for all the geometry. One has each term's offset in the input. The other
has the *spots*: each vector's offset in the input, and in the sums.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

from tensorkiln.backends.cpu import summation
from tensorkiln.backends.cpu.convolution.sums import even_part, summing_loop
from tensorkiln.backends.cpu.llvm import F32, I32, I64, PTR, Function, Module, Val, Variable
from tensorkiln.runtime.target import Target

MAX_STRIDE = 8  # a vector of inputs is picked out of this many
MAX_VECTORS = 8  # each takes a general register for its pointer
TILES_PER_CALL = 8
SPOT_BYTES = 2 * I64.nbytes


class Tiles(NamedTuple):
    """The arguments of one call."""

    source: Val
    weights: Val  # as `[filters, terms]`
    filters: Val  # that are left; the last stands in for any that are missing
    terms: Val
    term_count: Val
    spots: Val
    spot_count: Val
    width: Val  # the lanes that are in use, if the kernel `is_narrow`
    sums: Val


_PARAMETERS = (PTR, PTR, I64, PTR, I64, PTR, I64, I64, PTR)


@dataclass(frozen=True)
class TileKernel:
    lanes: int
    filters: int
    vectors: int
    stride: int
    is_long: bool  # the sums need compensation
    is_narrow: bool = False  # rows are shorter than a vector

    @staticmethod
    def choose(target: Target, filters: int, terms: int, stride: int) -> TileKernel:
        registers = target.registers - (1 if stride == 1 else 4)
        count = even_part(filters, 6 if target.registers > 16 else 4)
        sizes = range(1, MAX_VECTORS + 1)
        vectors = max(n for n in sizes if n * count + min(n, count) <= registers)
        return TileKernel(target.lanes, count, vectors, stride, terms > 4 * summation.BLOCK)

    @property
    def capacity(self) -> int:
        """The most spots in one call."""
        return self.vectors * TILES_PER_CALL

    @property
    def sums_stride(self) -> int:
        """The bytes from one filter's sums to the next's. A vector's room comes before each."""
        return (self.capacity + 1) * self.lanes * F32.nbytes

    def call(self, f: Function, tiles: Tiles) -> None:
        f.invoke(f.module.helper("tiles", partial(_write_tiles, f.module, self), self), *tiles)


def _write_tiles(module: Module, kernel: TileKernel) -> Function:
    f = Function(module, _PARAMETERS)
    tiles, vector = Tiles(*f.parameters), F32.times(kernel.lanes)
    count = 1 if kernel.is_narrow else kernel.vectors
    filters = [
        tiles.weights.offset(F32, (tiles.filters - 1).min(number) * tiles.term_count)
        for number in range(kernel.filters)
    ]
    with f.loop(0, tiles.spot_count, count) as first:
        spots = [
            tiles.spots + (first + number).min(tiles.spot_count - 1) * SPOT_BYTES
            for number in range(count)
        ]
        sources = [tiles.source + f.load(I64, spot) for spot in spots]
        sums = {
            (row, spot): Variable(f.constant(vector, 0))
            for row in range(kernel.filters)
            for spot in range(count)
        }
        block = summation.BLOCK if kernel.is_long else None
        for term in summing_loop(f.integer(0), tiles.term_count, 1, list(sums.values()), block):
            offset = f.load(I64, tiles.terms.offset(I64, term))
            inputs: dict[int, Val] = {}
            weights: dict[int, Val] = {}
            # The fewer of the two kinds stay in registers, and each of the others is used at once.
            for row, spot in sorted(sums, key=lambda it: it[kernel.filters < count]):
                if spot not in inputs:
                    inputs[spot] = _load(kernel, sources[spot] + offset, tiles.width)
                if row not in weights:
                    weights[row] = f.load(F32, filters[row].offset(F32, term))
                sums[row, spot].set(inputs[spot].multiply_add(weights[row], sums[row, spot].get()))
        targets = [tiles.sums + f.load(I64, spot + I64.nbytes) for spot in spots]
        for (row, spot), total in sums.items():
            f.store(total.get(), targets[spot] + row * kernel.sums_stride)
    return f


def _load(kernel: TileKernel, address: Val, width: Val) -> Val:
    """A vector of strided inputs. Nothing beyond the last of them is read."""
    f, lanes, stride = address.function, kernel.lanes, kernel.stride
    vector, places = F32.times(lanes), range(0, lanes * stride, stride)
    if kernel.is_narrow:
        addresses = address if stride == 1 else address.offset(F32, f.numbers(I64, places))
        return f.load(vector, addresses, f.numbers(I32, range(lanes)) < width.resized(I32))
    last = places[-1] + 1 - lanes
    starts = [*range(0, last, lanes), last]

    def merged(picked: Val, start: int) -> Val:
        picks = (
            lanes + at - start if 0 <= at - start < lanes else n for n, at in enumerate(places)
        )
        return picked.shuffle(f.load(vector, address.offset(F32, start)), list(picks))

    first = f.load(vector, address)
    if stride == 1:
        return first
    return reduce(merged, starts[1:], first.shuffle(first, [at % lanes for at in places]))

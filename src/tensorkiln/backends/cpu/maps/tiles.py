"""Kernels that transpose: they store along one loop, and load along another.

The two loops are cut into tiles. The body runs along the loop that suits it, and the accesses that
lie the other way use a copy of their tile in scratch memory, which is transposed in registers.
"""

from __future__ import annotations

from typing import NamedTuple

from tensorkiln.backends.cpu import costs
from tensorkiln.backends.cpu.formulas import evaluate
from tensorkiln.backends.cpu.llvm import I64, PTR, Function, Module, Type, Val
from tensorkiln.backends.cpu.llvm.transposes import transposed
from tensorkiln.backends.cpu.maps.nests import row_ranges, row_ranks
from tensorkiln.backends.cpu.maps.strides import ShufflingPoint
from tensorkiln.backends.cpu.points import Point
from tensorkiln.backends.cpu.routine import Routine
from tensorkiln.graph import Size, Symbol, TensorType, sizes
from tensorkiln.schedule import indexing
from tensorkiln.schedule.buffers import Buffer
from tensorkiln.schedule.formulas import Access, Load, Select, Store, copy_formula, postorder
from tensorkiln.schedule.kernels import Map

_SIDE = 64  # of a tile; the last one also takes a remainder of less than a square
_SQUARES = (16, 8)  # the sides of what is transposed at once
_PITCH = _SIDE + max(_SQUARES)  # of a tile's rows in scratch memory
_MAX_STAGED = 2  # tiles


class Tiling(NamedTuple):
    """The body is vectorised `along` one loop. The staged accesses are contiguous `across` it."""

    along: Symbol
    across: Symbol


def tiling_of(kernel: Map) -> Tiling | None:
    store = kernel.body
    if kernel.ordered or len(kernel.loops) < 2 or not isinstance(store, Store):
        return None
    *outer, last = kernel.loops
    gathers = costs.gathers(store, last)
    if not gathers or _is_narrow(last) or row_ranks(kernel):
        return None
    for loop in (it for it in outer if not _is_narrow(it)):
        if not all(_lies_across(it, Tiling(last, loop)) for it in gathers):
            continue
        is_contiguous = not costs.non_contiguous(store.operands[0], loop)
        if is_contiguous and _lies_across(store, Tiling(loop, last)):
            return Tiling(loop, last)
        is_plain = not any(isinstance(it, Select) or it.binds for it in postorder([store]))
        if is_plain and len(gathers) <= _MAX_STAGED:
            return Tiling(last, loop)
    return None


def _is_narrow(loop: Symbol) -> bool:
    return sizes.at_most(loop.limit, min(_SQUARES) - 1)


def _lies_across(access: Access, tiling: Tiling) -> bool:
    along, across = (indexing.stride_along(access.offset, loop) for loop in tiling)
    return across == 1 and along is not None and sizes.symbols_in([along]).isdisjoint(tiling)


class TileWriter:
    """Tasks divide `units`: the tiles, for each iteration of the other loops."""

    def __init__(self, routine: Routine, kernel: Map, tiling: Tiling) -> None:
        self._routine, self._tiling = routine, tiling
        self._body = copy_formula(kernel.body)
        self._outer = [loop for loop in kernel.loops if loop not in tiling]
        self._tiled = [loop for loop in kernel.loops if loop in tiling]
        self._extents = [*(it.limit for it in self._outer), *map(_tile_count, self._tiled)]
        self.units = sizes.product(self._extents)
        vectors = costs.trip_count(kernel.body, kernel.loops) // routine.target.lanes
        self.work = vectors * (costs.cycles(kernel.body) + 2)
        routine.mutable.update(kernel.writes)

    def write(self, first: Val, last: Val) -> None:
        routine = self._routine
        for numbers, start, stop in row_ranges(first, last, list(map(routine.size, self._extents))):
            with routine.f.loop(start, stop) as column:
                *coordinates, row = numbers
                point = ShufflingPoint(routine, dict(zip(self._outer, coordinates, strict=True)))
                tile = zip(self._tiled, (row, column), strict=True)
                self._write_tile(point, {loop: self._range(loop, number) for loop, number in tile})

    def _range(self, loop: Symbol, number: Val) -> tuple[Val, Val]:
        is_last = (number + 1).equals(self._routine.size(_tile_count(loop)))
        return number * _SIDE, is_last.select(self._routine.size(loop.limit), (number + 1) * _SIDE)

    def _write_tile(self, point: Point, ranges: dict[Symbol, tuple[Val, Val]]) -> None:
        store, (along, across) = self._body, self._tiling
        assert isinstance(store, Store)
        corner = point.at({loop: start for loop, (start, _) in ranges.items()})
        counts = {loop: stop - start for loop, (start, stop) in ranges.items()}
        (operand,) = store.operands
        stages_store = _lies_across(store, self._tiling)
        if stages_store and isinstance(operand, Load):  # a plain copy needs no scratch memory
            self._transpose(corner, counts, operand, store, across, along)
            return
        staged = [store] if stages_store else costs.gathers(store, along)
        originals = [self._redirect(access, corner) for access in staged]
        if not stages_store:
            for original, access in zip(originals, staged, strict=True):
                self._transpose(corner, counts, original, access, along, across)
        lanes, interleave = self._routine.target.lanes, costs.interleave_factor(store, along)
        for row in point.iterate(across, *ranges[across], 1):
            for inner in row.iterate(along, *ranges[along], lanes, interleave):
                evaluate(store, inner)
        if stages_store:
            self._transpose(corner, counts, store, originals[0], across, along)

    def _redirect(self, access: Access, corner: Point) -> Access:
        """Have the access use a tile in scratch memory. Returns what it was before."""
        routine, (along, across) = self._routine, self._tiling
        original = Access(access.dtype, access.buffer, indices=access.indices)
        access.buffer = Buffer(TensorType(access.dtype, (_PITCH, _PITCH)))
        access.indices = (across * _PITCH + along,)
        skipped = corner.index(access.offset) * access.dtype.itemsize
        routine.thread_local[access.buffer] = routine.scratch(access.buffer.type.nbytes) + -skipped
        routine.mutable.add(access.buffer)
        return original

    def _transpose(
        self,
        corner: Point,
        counts: dict[Symbol, Val],
        source: Access,
        target: Access,
        row: Symbol,
        column: Symbol,
    ) -> None:
        """Copy a tile. The source is contiguous along `column`, and the target along `row`."""
        f, itemsize = corner.f, source.dtype.itemsize
        fits = (it for it in _SQUARES if not any(sizes.at_most(n.limit, it - 1) for n in counts))
        square = Type(f"i{8 * itemsize}").times(min(next(fits), f.target.vector_bytes // itemsize))
        helper = f.module.helper(f"transpose_{square.suffix}", lambda: _copier(f.module, square))
        arguments = []
        for access, loop in (source, row), (target, column):
            stride = indexing.stride_along(access.offset, loop)
            assert stride is not None
            arguments += [corner.address(access), corner.index(stride * itemsize)]
        f.invoke(helper, *arguments, counts[row], counts[column])


def _tile_count(loop: Symbol) -> Size:
    whole = (loop.limit + _SIDE - max(_SQUARES)) // _SIDE
    return sizes.maximum(whole, sizes.minimum(loop.limit, 1))


def _copier(module: Module, square: Type) -> Function:
    """Transposes a matrix. The last squares overlap the others, which spares masks."""
    f, side, element = Function(module, [PTR, I64, PTR, I64, I64, I64]), square.lanes, square.scalar
    source, source_pitch, target, target_pitch, rows, columns = f.parameters
    with f.when((rows < side) | (columns < side)):
        with f.loop(0, columns) as column, f.loop(0, rows) as row:
            value = f.load(element, (source + row * source_pitch).offset(element, column))
            f.store(value, (target + column * target_pitch).offset(element, row))
        f.ret()
    with f.loop(0, columns, side) as column, f.loop(0, rows, side) as row:
        column, row = column.min(columns - side), row.min(rows - side)
        address, vectors = (source + row * source_pitch).offset(element, column), []
        for _ in range(side):
            vectors.append(f.load(square, address))
            address += source_pitch
        address = (target + column * target_pitch).offset(element, row)
        for vector in transposed(vectors):
            f.store(vector, address)
            address += target_pitch
    return f

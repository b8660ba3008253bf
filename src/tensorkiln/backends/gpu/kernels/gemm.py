"""GEMM kernels. A product runs as a reduction, in the vendor's library, or in tiles.

With free sizes, each run chooses. A convolution is an implicit GEMM, which gathers its left operand
on the fly. The tiled kernel does this:

for each chunk of the depth
    the group starts to read that much of its rows and of its columns
    meanwhile each work item adds the chunk before to its 4 x 4 sums, in registers
    the group puts what it has read into local memory
each work item applies the epilogue, or leaves its sums for a later kernel to add up
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from tensorkiln.backends.gpu.commands import SCRATCH, Command, LibraryProduct, Plan
from tensorkiln.backends.gpu.kernels import arithmetic
from tensorkiln.backends.gpu.kernels.arithmetic import type_of
from tensorkiln.backends.gpu.kernels.contractions import Product, summing
from tensorkiln.backends.gpu.kernels.formulas import BlockedSums, evaluate
from tensorkiln.backends.gpu.kernels.maps import exceeds, write_map
from tensorkiln.backends.gpu.kernels.points import Point
from tensorkiln.backends.gpu.kernels.routine import Module, Routine
from tensorkiln.graph import Size, Symbol, sizes
from tensorkiln.operators.elementwise import Cast
from tensorkiln.schedule import indexing
from tensorkiln.schedule.buffers import Buffer, ravel_index
from tensorkiln.schedule.formulas import Accumulator, Apply, Formula, Load, Store, postorder
from tensorkiln.schedule.kernels import loads_in

_THIN = 4  # rows or columns; a tile would be nearly all padding
_LARGE = 2**26  # multiplications, from which the library is worth its call and a separate epilogue
_DEEPEST_FOR_LIBRARY = 4096  # it may not sum in blocks, and so lose accuracy
_GROUPS_PER_UNIT = 2
_SHALLOWEST_SLICE = 128

_SIDE = 4  # of the square of sums that one work item holds
_CHUNK_BYTES = 64  # of one row


def plan_product(module: Module, product: Product) -> Plan:
    """`thin`, `large` and `tiled` are each 1 or 0, and one of them is 1."""
    kernel, commands = product.kernel, []
    results = indexing.trip_count(product.loops)
    work = results * product.step.limit
    thin = _is_thin(product)
    if thin != 0:
        commands.append(write_map(module, product.as_map(), thin))

    large: Size = 0
    if module.limits.has_library and (plain := _as_library_product(product)):
        action, right = plain
        shape = (kernel.row.limit, product.step.limit, kernel.column.limit)
        large = (1 - thin) * exceeds(work, _LARGE - 1) * exceeds(2**31, sizes.maximum(*shape))
        large *= 1 - exceeds(product.step.limit, _DEEPEST_FOR_LIBRARY)
        commands.append(Command(action, large, 0, (product.left.buffer, right, SCRATCH), shape))

    tiled = 1 - thin - large
    tile = Tile.choose(product, module.limits.group_size)
    slices = sizes.maximum(_slices(module, product, tile) * tiled, 1)
    if tiled != 0:
        commands.append(_write_tiles(module, product, tile, slices, tiled))

    unfinished = large + exceeds(slices, 1)
    if unfinished != 0:
        part, sums = _partial_sums(product, slices)
        commands.append(
            write_map(module, summing(kernel.body, product.loops, sums, [part]), unfinished)
        )

    kind = "product" if kernel.tap.limit == 1 else "convolution"
    scratch = unfinished * slices * results * kernel.dtype.itemsize
    return Plan(kind, [it for it in commands if it.groups != 0], work, scratch)


def _is_thin(product: Product) -> Size:
    """1 if rows or columns are too few for a tile. Sizes that are so only when empty give 0."""
    rows, columns = product.kernel.row.limit, product.kernel.column.limit
    ones = dict.fromkeys(sizes.symbols_in([rows, columns]), 1)
    slight = [it for it in (rows, columns) if sizes.evaluate(it, ones) <= _THIN]
    return exceeds(_THIN + 1, sizes.minimum(*slight)) if slight else 0


def _slices(module: Module, product: Product, tile: Tile) -> Size:
    """The split-K factor: if tiles are too few to fill the device, groups share the depth."""
    tiles = sizes.maximum(sizes.product(tile.grid(product)), 1)
    spare = module.limits.units * _GROUPS_PER_UNIT // tiles
    return sizes.minimum(spare, product.step.limit // _SHALLOWEST_SLICE)


def _as_library_product(product: Product) -> tuple[LibraryProduct, Buffer] | None:
    """The library's product and its right operand, if each operand is a dense matrix of floats."""
    kernel, step, left, right = product.kernel, product.step, product.left, product.right
    if isinstance(right, Apply) and right.op == Cast(right.operands[0].dtype):
        right = right.operands[0]
    if not isinstance(right, Load) or kernel.batch.limit != 1 or product.margins:
        return None
    if not kernel.dtype.is_float or {left.dtype, right.dtype} != {kernel.dtype}:
        return None

    def is_matrix(load: Load, down: Symbol, across: Symbol) -> bool:
        return sizes.substitute(load.offset, {kernel.batch: 0}) == down * across.limit + across

    is_transposed = is_matrix(right, kernel.column, step)
    if is_matrix(left, kernel.row, step) and (
        is_transposed or is_matrix(right, step, kernel.column)
    ):
        return LibraryProduct(kernel.dtype, is_transposed), right.buffer
    return None


class Tile(NamedTuple):
    """A work-group is `down` by `across` work items, and loads `chunk` of the depth at a time."""

    down: int
    across: int
    chunk: int

    @staticmethod
    def choose(product: Product, group_size: int) -> Tile:
        is_narrow = sizes.at_most(product.kernel.column.limit, 8 * _SIDE) or group_size < 256
        across = 8 if is_narrow else 16
        return Tile(group_size // across, across, _CHUNK_BYTES // product.kernel.dtype.itemsize)

    @property
    def height(self) -> int:
        return self.down * _SIDE

    @property
    def width(self) -> int:
        return self.across * _SIDE

    def grid(self, product: Product) -> tuple[Size, Size, Size]:
        batch, rows, columns = (loop.limit for loop in product.loops)
        return batch, sizes.ceildiv(rows, self.height), sizes.ceildiv(columns, self.width)


def _partial_sums(product: Product, slices: Size) -> tuple[Symbol, Load]:
    """The loop over the split-K slices, and the load of a slice's partial sum."""
    loops = (indexing.loop("slice", slices), *product.loops)
    offset = ravel_index(loops, [loop.limit for loop in loops])
    return loops[0], Load(product.kernel.dtype, SCRATCH, indices=(offset,))


def _write_tiles(
    module: Module, product: Product, tile: Tile, slices: Size, enabled: Size
) -> Command:
    """With more than one slice of the depth, each has groups of its own."""
    routine = Routine(module)
    _TileWriter(routine, product, tile, slices).write()
    return routine.command(slices * sizes.product(tile.grid(product)) * enabled)


class _TileWriter:
    def __init__(self, routine: Routine, product: Product, tile: Tile, slices: Size) -> None:
        self._routine, self._product, self._tile, self._slices = routine, product, tile, slices
        self._kernel = kernel = product.kernel
        self._type, let = type_of(kernel.dtype), routine.let
        self._slice, self._partial = _partial_sums(product, slices)
        origin = Point(routine)
        part, batch, down, across = origin.unflattened("group", (slices, *tile.grid(product)))
        self._point = origin.at({self._slice: part, kernel.batch: batch})
        self._top = let("Index", f"{down} * {tile.height}", "top")
        self._side = let("Index", f"{across} * {tile.width}", "side")
        self._y = let("Index", f"item / {tile.across}", "y")
        self._x = let("Index", f"item % {tile.across}", "x")
        # The padding avoids bank conflicts, and keeps each line aligned.
        routine.shared(self._type, "lefts", tile.chunk, tile.height + _SIDE)
        routine.shared(self._type, "rights", tile.chunk, tile.width + _SIDE)

    def write(self) -> None:
        routine, point, chunk = self._routine, self._point, self._tile.chunk
        depth = self._product.step.limit
        length = sizes.ceildiv(sizes.ceildiv(depth, chunk), self._slices) * chunk
        start = point.index(self._slice * length)
        stop = routine.let("Index", f"least({start} + {point.index(length)}, {point.index(depth)})")
        sums = [routine.let(self._type, "0", "sum") for _ in range(_SIDE * _SIDE)]
        blocks = BlockedSums(routine, self._kernel.dtype, sums, depth)
        rows = self._rows_to_read()
        with routine.loop(start, f"{stop} + {chunk}", chunk) as first:
            stores = [*self._read_left(rows, first, stop), *self._read_right(first, stop)]
            with routine.block(f"if ({first} > {start})"):
                self._multiply(sums)
                blocks.count(chunk)
            routine.write("BARRIER;")
            for store in stores:
                routine.write(store)
            routine.write("BARRIER;")
        blocks.finish()
        self._finish(sums)

    def _rows_to_read(self) -> list[tuple[str, Point]]:
        """The rows that this work item loads: line in the tile, and point. They are clamped."""
        routine, product, row = self._routine, self._product, self._kernel.row
        rows = []
        for first in range(0, self._tile.height, routine.group_size // self._tile.chunk):
            line = routine.let("Index", f"item / {self._tile.chunk} + {first}", "line")
            place = f"least({self._top} + {line}, {self._point.index(row.limit)} - 1)"
            point = self._point.at({row: routine.let("Index", place, "row")})
            for index in (product.left.offset, *product.margins):  # divide once, not in the loop
                point.index(sizes.substitute(index, {product.step: 0}))
            rows.append((line, point))
        return rows

    def _read_left(self, rows: list[tuple[str, Point]], first: str, stop: str) -> Iterator[str]:
        """Emit the loads. Like `_read_right`, yields the statements that store to local memory."""
        product, chunk = self._product, self._tile.chunk
        step = self._routine.let("Index", f"{first} + item % {chunk}", "step")
        for line, row in rows:
            point = row.at({product.step: step})
            margins = [point.all_hold(product.margins)] if product.margins else []
            element = self._read(product.left, point, [f"{step} < {stop}", *margins])
            yield f"lefts[item % {chunk}][{line}] = {element};"

    def _read_right(self, first: str, stop: str) -> Iterator[str]:
        product, tile, column = self._product, self._tile, self._kernel.column
        for skipped in range(0, tile.chunk * tile.width, self._routine.group_size):
            line, slot, place = self._share_of_right(f"({skipped} + item)")
            step = self._routine.let("Index", f"{first} + {line}", "step")
            at = self._routine.let("Index", f"{self._side} + {place}", "column")
            is_inside = [f"{step} < {stop}", f"{at} < {self._point.index(column.limit)}"]
            point = self._point.at({product.step: step, column: at})
            yield f"rights[{line}][{slot}] = {self._read(product.right, point, is_inside)};"

    def _share_of_right(self, number: str) -> tuple[str, str, str]:
        """An element's line and slot in local memory, and its column in the tile.

        A work item's columns lie far apart in the result, but side by side in local memory.
        Consecutive numbers read consecutive elements of the operand, so that loads coalesce.
        """
        product, tile = self._product, self._tile
        if any(
            indexing.stride_along(it.offset, product.step) == 1 for it in loads_in(product.right)
        ):
            slot, line = self._point.unflattened(number, (tile.width, tile.chunk))
            return line, slot, f"{slot} % {_SIDE} * {tile.across} + {slot} / {_SIDE}"
        line, place = self._point.unflattened(number, (tile.chunk, tile.width))
        return line, f"{place} % {tile.across} * {_SIDE} + {place} / {tile.across}", place

    def _read(self, operand: Formula, point: Point, conditions: list[str]) -> str:
        """An element, or 0 unless all the conditions hold."""
        element = self._routine.let(self._type, "0")
        with self._routine.block(f"if ({' && '.join(conditions)})"):
            self._routine.write(f"{element} = {evaluate(operand, point)};")
        return element

    def _multiply(self, sums: list[str]) -> None:
        routine, dtype = self._routine, self._kernel.dtype
        with routine.loop(0, self._tile.chunk) as line:
            lefts = self._own_part(f"lefts[{line}]", self._y)
            rights = self._own_part(f"rights[{line}]", self._x)
            for total, (a, b) in zip(sums, itertools.product(lefts, rights), strict=True):
                routine.write(f"{total} = {arithmetic.multiply_add(dtype, a, b, total)};")

    def _own_part(self, line: str, place: str) -> list[str]:
        elements = (f"{line}[{place} * {_SIDE} + {n}]" for n in range(_SIDE))
        return [self._routine.let(self._type, element) for element in elements]

    def _finish(self, sums: list[str]) -> None:
        """A copy of the sums can be indexed, so the epilogue is written only once."""
        routine, kernel = self._routine, self._kernel
        rows, columns = map(self._point.index, (kernel.row.limit, kernel.column.limit))
        routine.write(f"{self._type} totals[] = {{{', '.join(sums)}}};")
        with routine.loop(0, len(sums)) as n:
            row = routine.let("Index", f"{self._top} + {self._y} * {_SIDE} + {n} / {_SIDE}", "row")
            place = f"{self._side} + {self._x} + {n} % {_SIDE} * {self._tile.across}"
            column = routine.let("Index", place, "column")
            point = self._point.at({kernel.row: row, kernel.column: column})
            with routine.block(f"if ({row} < {rows} && {column} < {columns})"):
                self._store(routine.let(self._type, f"totals[{n}]"), point)

    def _store(self, total: str, point: Point) -> None:
        dtype = self._kernel.dtype
        partial = Store(
            dtype, SCRATCH, operands=[Accumulator(dtype)], indices=self._partial.indices
        )
        fewest, most = sizes.bounds(self._slices)
        if fewest <= 1:
            self._where_slices("== 1", self._kernel.body, total, point.nested())
        if most > 1:
            self._where_slices("> 1", partial, total, point.nested())

    def _where_slices(self, test: str, body: Formula, total: str, point: Point) -> None:
        point.known.update({it: total for it in postorder([body]) if isinstance(it, Accumulator)})
        with self._routine.block(f"if ({point.index(self._slices)} {test})"):
            evaluate(body, point)

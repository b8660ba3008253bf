"""Chooses a GEMM's strategy: reduction, library or tiles. With free sizes, each run chooses."""

from __future__ import annotations

from tensorkiln.backends.gpu.commands import SCRATCH, Command, LibraryProduct, Plan
from tensorkiln.backends.gpu.kernels.contractions import Product, summing
from tensorkiln.backends.gpu.kernels.maps import exceeds, write_map
from tensorkiln.backends.gpu.kernels.routine import Module
from tensorkiln.backends.gpu.kernels.tiles import Tile, partial_sums, write_tiles
from tensorkiln.graph import Size, Symbol, sizes
from tensorkiln.operators.elementwise import Cast
from tensorkiln.schedule import indexing
from tensorkiln.schedule.buffers import Buffer
from tensorkiln.schedule.formulas import Apply, Load

_THIN = 4  # rows or columns; a tile would be nearly all padding
_LARGE = 2**26  # multiplications, from which the library is worth its call and a separate epilogue
_DEEPEST_FOR_LIBRARY = 4096  # it may not sum in blocks, and so lose accuracy
_GROUPS_PER_UNIT = 2
_SHALLOWEST_SLICE = 128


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
        commands.append(write_tiles(module, product, tile, slices, tiled))

    unfinished = large + exceeds(slices, 1)
    if unfinished != 0:
        part, sums = partial_sums(product, slices)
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

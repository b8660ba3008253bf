"""Concatenation in place: a piece is kept in the result from the start, and so needs no copy.

The kernels that write and read the piece get new index maps. That is done only if each of them can
still walk through it by vectors.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

from tensorkiln.graph import Size, sizes
from tensorkiln.schedule import indexing
from tensorkiln.schedule.buffers import Buffer, ravel_index, unravel_index
from tensorkiln.schedule.formulas import Access, Load, RetryIfNaN, postorder
from tensorkiln.schedule.kernels import Contraction, LoopNest, Map, PlanarStencil
from tensorkiln.schedule.steps import Step

_SHORTEST_RUN = 64  # bytes; shorter ones would share their cache lines with other pieces


def concatenate_in_place(
    steps: list[Step], copies: Sequence[Map], outputs: Collection[Buffer], state: Collection[Buffer]
) -> list[Step]:
    """Drops what it can of the `copies` of pieces, which are listed from the last to the first."""
    users: dict[Buffer, dict[Step, None]] = defaultdict(dict)
    for step in steps if copies else ():
        for buffer in (*step.reads, *step.produces):
            users[buffer][step] = None
    dropped = set[Step]()
    for copy in copies:
        (load,), whole = copy.store.operands, copy.store.buffer
        if not isinstance(load, Load):
            continue
        piece = load.buffer
        others = [it for it in users[piece] if it is not copy and it not in dropped]
        kernels = [it for it in others if isinstance(it, LoopNest) and it.depth == 0]
        writers = [it for it in kernels if piece in it.writes]
        if piece in outputs or piece in state or whole in state or not writers:
            continue
        # An output that a run does not want gets no memory.
        if whole in outputs and any(it.needed_by != copy.needed_by for it in writers):
            continue
        row = writers[0].column.limit if isinstance(writers[0], Contraction) else 1
        place = _placement(copy, load, row)
        if not place or kernels != others or not all(_can_move(it, piece, place) for it in kernels):
            continue
        for access in {access for it in kernels for access in _accesses(it, piece)}:
            access.buffer, access.indices = whole, (place(access.offset),)
        for writer in writers:
            writer.origins[:0] = copy.origins
            if isinstance(writer, Map):
                writer.partial = True
        users[whole].update(dict.fromkeys(kernels))
        dropped.add(copy)
    return [step for step in steps if step not in dropped]


def _placement(copy: Map, load: Load, row: Size) -> Callable[[Size], Size] | None:
    """From an offset in the piece to that in the whole, if all of it is copied in order."""
    piece, store, shape = load.buffer.type, copy.store, [loop.limit for loop in copy.loops]
    if load.offset != ravel_index(copy.loops, shape) or sizes.product(shape) != piece.size:
        return None
    if not sizes.symbols_in(store.buffer.type.shape) <= sizes.symbols_in(piece.shape):
        return None  # the size of the whole may not be known yet
    extents: list[Size] = [1]
    strides: list[Size] = [1]
    for loop in reversed(copy.loops):
        if (stride := indexing.stride_along(store.offset, loop)) is None:
            return None
        if stride == strides[0] * extents[0]:
            extents[0] *= loop.limit
        else:
            extents, strides = [loop.limit, *extents], [stride, *strides]
    if sizes.at_most(extents[-1] * piece.dtype.itemsize, _SHORTEST_RUN - 1):
        return None
    if len(extents) > 1 and extents[-1] % row == 0:  # dividing by a row first drops the column
        extents[-1:], strides[-1:] = [extents[-1] // row, row], [row, 1]
    start = sizes.substitute(store.offset, dict.fromkeys(copy.loops, 0))

    def place(offset: Size) -> Size:
        coords = zip(unravel_index(offset, extents), strides, strict=True)
        return start + sizes.total(coord * stride for coord, stride in coords)

    return place


def _accesses(kernel: LoopNest, buffer: Buffer) -> dict[Access, Size]:
    """Each with the offset that it stands for, which for a GEMM's rows includes the inner loop."""
    found = [it for it in (*kernel.operands, *postorder([kernel.body])) if isinstance(it, Access)]
    offsets = {it: it.offset for it in found}
    if isinstance(kernel, Contraction):
        rows = [kernel.left, *([kernel.images.source] if kernel.images else [])]
        offsets |= {it: it.offset + kernel.inner for it in rows}
    return {access: offset for access, offset in offsets.items() if access.buffer is buffer}


def _can_move(kernel: LoopNest, piece: Buffer, place: Callable[[Size], Size]) -> bool:
    """Whether strided accesses to the piece stay strided, and contiguous ones contiguous."""
    if any(isinstance(it, RetryIfNaN) for it in postorder([kernel.body])):
        return False
    if isinstance(kernel, PlanarStencil) and kernel.weights.buffer is piece:
        return False
    scalar = (kernel.batch, kernel.row, kernel.tap) if isinstance(kernel, Contraction) else ()
    for offset in _accesses(kernel, piece).values():
        placed = place(offset)
        for loop in indexing.loops_in(offset).difference(scalar):
            old, new = (indexing.stride_along(it, loop) for it in (offset, placed))
            loses_stride = old is not None and new is None
            if loop.limit != 1 and (loses_stride or (old == 1 and new != 1)):
                return False
    return True

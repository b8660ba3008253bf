"""Starting the kernels that write one node's result. Fusion then fills in their formulas."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tensorkiln.graph import Node, Size, Symbol, Value, sizes
from tensorkiln.operators import elementwise
from tensorkiln.operators.absorbing_products import AbsorbingMul
from tensorkiln.operators.indexing import Put
from tensorkiln.operators.movement import Concat
from tensorkiln.operators.reductions import Cumulative
from tensorkiln.schedule import indexing
from tensorkiln.schedule.buffers import Index, offset_in, ravel_index
from tensorkiln.schedule.epilogues import Epilogue
from tensorkiln.schedule.formulas import (
    Accumulator,
    Apply,
    Formula,
    Load,
    Reduce,
    RetryIfNaN,
    Select,
    Store,
)
from tensorkiln.schedule.fusion import Fusion
from tensorkiln.schedule.kernels import Contraction, ImageInput, Kernel, Map, Stencil, Weights
from tensorkiln.schedule.lowering import (
    Draft,
    Element,
    Part,
    Site,
    piece_starts,
    selection,
    zero_padded,
)
from tensorkiln.schedule.primitives import Contract, Depthwise, SumOfProducts
from tensorkiln.tensor.dtypes import DType

_COMBINE = {
    "add": elementwise.Add(),
    "mul": elementwise.Mul(),
    "max": elementwise.Max(),
    "min": elementwise.Min(),
}


def draft_kernels(fusion: Fusion, node: Node) -> list[Kernel]:
    op = node.op
    if node.output.type.size == 0:
        return []
    if epilogue := fusion.epilogues.get(node):
        first = epilogue.nodes[0].op
        if isinstance(first, Contract):
            return [_contraction(fusion, first, epilogue)]
        assert isinstance(first, Depthwise)
        return [_stencil(fusion, first, epilogue)]
    if isinstance(op, Concat):
        axis = node.output.type.axis(op.axis)
        pieces = zip(node.inputs, piece_starts(node, axis), strict=True)
        return [_piece(fusion, node, it, axis, start) for it, start in pieces if it.type.size != 0]
    if isinstance(op, Put) and node.output in fusion.layout.overwriting.hosts:
        return [_updates(fusion, node, op)]
    if isinstance(op, Put):
        return [_piece(fusion, node, node.inputs[0], 0, 0), _updates(fusion, node, op)]
    site = _site(fusion, node, node.output)
    if isinstance(op, Cumulative):
        return [_running(fusion, node, op, site)]
    body = _store(fusion, node.output, site.index, fusion.part_of(node, site))
    return [Map(body, site.loops, origins=site.draft.origins)]


def _site(fusion: Fusion, node: Node, covered: Value) -> Site:
    """Loops over a value's shape, nested as the node's result lies in memory."""
    index = indexing.loops_over(covered.shape)
    loops = indexing.only_loops(tuple(index[axis] for axis in fusion.layout.orders[node.output]))
    return Site(Draft(may_reduce=True, origins=[node.origin]), index, loops)


def _store(fusion: Fusion, value: Value, index: Index, part: Part) -> Formula:
    offset = offset_in(value.shape, fusion.layout.orders[value], index)
    return fusion.attach(Store(value.dtype, fusion.buffer(value), indices=(offset,)), part)


def _load(fusion: Fusion, value: Value, index: Index) -> Load:
    base, offset = fusion.layout.place(value, index)
    return Load(value.dtype, fusion.buffer(base), indices=(offset,))


# Maps


def _piece(fusion: Fusion, node: Node, piece: Value, axis: int, start: Size) -> Map:
    site = _site(fusion, node, piece)
    index = indexing.replaced(site.index, axis, site.index[axis] + start)
    body = _store(fusion, node.output, index, Element(piece, site))
    return Map(body, site.loops, partial=True, origins=site.draft.origins)


def _updates(fusion: Fusion, node: Node, op: Put) -> Map:
    x, updates, *indices = node.inputs
    shape = op.selected_shape(x.type, [it.type for it in indices])
    index = indexing.loops_over(shape)
    site = Site(Draft(may_reduce=False, origins=[node.origin]), index, indexing.only_loops(index))
    positions, symbols, target = selection(x, indices, site)
    update: Part = Element(updates, site.broadcast(shape, updates.shape))
    if op.combine != "replace":
        old = _load(fusion, node.output, target)
        update = fusion.attach(Apply(x.dtype, _COMBINE[op.combine]), old, update)
    store = _store(fusion, node.output, target, update)
    body = fusion.elements.looked_up(node.origin, positions, symbols, store)
    assert isinstance(body, Formula)
    in_turn = 0 if op.distinct else len(shape) - x.type.rank + len(indices)
    ordered = indexing.only_loops(index[:in_turn])
    return Map(body, site.loops, ordered, partial=True, origins=site.draft.origins)


def _running(fusion: Fusion, node: Node, op: Cumulative, site: Site) -> Map:
    x, axis = node.inputs[0], node.output.type.axis(op.axis)
    place, element = site.index[axis], Element(x, site)
    site.draft.may_reduce = False
    previous = _load(fusion, node.output, indexing.replaced(site.index, axis, place - 1))
    combined = fusion.attach(Apply(x.dtype, op.combine), previous, element)
    total = fusion.attach(Select(x.dtype, indices=(place - 1,)), combined, element)
    body = _store(fusion, node.output, site.index, total)
    return Map(body, site.loops, indexing.only_loops((place,)), origins=site.draft.origins)


# Sums of products


def _finish(
    fusion: Fusion, epilogue: Epilogue, draft: Draft, index: Index, loops: tuple[Symbol, ...]
) -> Formula:
    last = epilogue.nodes[-1]
    site = Site(draft, epilogue.last_index(index), loops)
    draft.origins.append(last.origin)
    return _store(fusion, last.output, site.index, fusion.part_of(last, site))


def _contraction(fusion: Fusion, op: Contract, epilogue: Epilogue) -> Contraction:
    node, draft = epilogue.nodes[0], Draft(may_reduce=False)
    (x, w), shape = node.inputs, node.output.shape
    batch_shape, row_shape = shape[: w.type.rank - 3], shape[w.type.rank - 3 : -1]
    batch = indexing.loop("batch", sizes.product(batch_shape))
    row = indexing.loop("row", sizes.product(row_shape))
    tap = indexing.loop("tap", math.prod(op.taps))
    inner, column = indexing.loop("inner", w.shape[-2]), indexing.loop("column", shape[-1])
    batches, rows = _spread(batch, batch_shape), _spread(row, row_shape)

    places, margins = _window_places(op, x, (*batches, *rows), tap)
    matrix = indexing.broadcast_index(batches, batch_shape, w.shape[:-3])
    site = Site(draft, (*matrix, tap, inner, column), (batch, tap, inner, column), overlaps=True)
    factor = Apply(w.dtype, elementwise.Cast(w.dtype))
    right: Weights | Formula = fusion.attach(factor, Element(w, site))
    if w.is_constant and w.known is not None:
        array = w.known.reshape(math.prod(w.known.shape[:-3]), *w.known.shape[-3:])
        right = Weights(array, ravel_index(matrix, w.shape[:-3]))
    fusion.totals[node] = Accumulator(op.dtype)
    if op.absorbing:
        term = zero_padded(_load(fusion, x, (*places, inner)), margins), factor
        fusion.totals[node] = _absorbing_total(op.dtype, term, (tap, inner), (batch, row, column))
    return Contraction(
        _finish(fusion, epilogue, draft, (*batches, *rows, column), (batch, row, column)),
        *(op.dtype, batch, row, column, tap, inner),
        left=_load(fusion, x, (*places, 0)),
        margins=margins,
        right=right,
        images=_images(fusion, op, x) if not batch_shape and len(op.windows) == 2 else None,
        origins=draft.origins,
    )


def _images(fusion: Fusion, op: Contract, x: Value) -> ImageInput:
    places = tuple(indexing.loop(f"place{axis}", size) for axis, size in enumerate(x.shape[:-1]))
    return ImageInput(op.windows, places, _load(fusion, x, (*places, 0)))


def _stencil(fusion: Fusion, op: Depthwise, epilogue: Epilogue) -> Stencil:
    node, draft = epilogue.nodes[0], Draft(may_reduce=False)
    x, w = node.inputs
    loops = tuple(indexing.loop(f"i{axis}", size) for axis, size in enumerate(node.output.shape))
    places = tuple(indexing.loop(f"place{axis}", size) for axis, size in enumerate(x.shape[1:-1]))
    tap = indexing.loop("tap", w.shape[0])
    weights = _load(fusion, w, (tap, loops[-1]))
    fusion.totals[node] = Accumulator(x.dtype)
    if op.absorbing:
        read, margins = _window_places(op, x, loops[:-1], tap)
        term = zero_padded(_load(fusion, x, (*read, loops[-1])), margins), weights
        fusion.totals[node] = _absorbing_total(x.dtype, term, (tap,), loops)
    return Stencil(
        _finish(fusion, epilogue, draft, loops, loops),
        *(loops, op.windows, places, tap),
        source=_load(fusion, x, (loops[0], *places, loops[-1])),
        weights=weights,
        origins=draft.origins,
    )


def _window_places(op: SumOfProducts, x: Value, result: Index, tap: Symbol) -> tuple[Index, Index]:
    """Where a tap reads `x`, but for the channel; and margins that are negative in the padding."""
    places, margins = list(result), []
    first = len(places) - len(op.windows)
    for axis, (window, at) in enumerate(zip(op.windows, _spread(tap, op.taps), strict=True), first):
        places[axis] = places[axis] * window.stride + at * window.dilation - window.before
        margins += [places[axis]] if window.before != 0 else []
        margins += [x.shape[axis] - 1 - places[axis]] if window.after != 0 else []
    return tuple(places), tuple(margins)


def _absorbing_total(
    dtype: DType, factors: Sequence[Formula], over: tuple[Symbol, ...], loops: tuple[Symbol, ...]
) -> RetryIfNaN:
    """Absorbing changes only sums that are NaN, so only those leave the fast kernel."""
    wide: list[Formula] = [Apply(dtype, elementwise.Cast(dtype), operands=[it]) for it in factors]
    terms = Apply(dtype, AbsorbingMul(), operands=wide)
    fallback = Reduce(dtype, elementwise.Add(), over, operands=[terms])
    return RetryIfNaN(dtype, fallback, operands=[Accumulator(dtype)], indices=loops)


def _spread(loop: Symbol, shape: tuple[Size, ...]) -> Index:
    """One loop, standing for all the axes of a shape."""
    return indexing.reshaped((loop,), (loop.limit,), shape)

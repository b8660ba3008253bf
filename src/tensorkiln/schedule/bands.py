"""Fusing a depthwise convolution with its neighbours, so that the wide maps stay in the cache.

Before it may come the *head*, a convolution that only it reads. After it may come stages that take
one pixel at a time: pointwise convolutions, and row kernels such as a norm over the channels.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set

from tensorkiln.graph import Size, Symbol, sizes
from tensorkiln.graph.estimates import estimate_in_image
from tensorkiln.schedule import indexing
from tensorkiln.schedule.buffers import Buffer, ravel_index
from tensorkiln.schedule.formulas import Access
from tensorkiln.schedule.kernels import Contraction, LoopNest, Map, Stencil, Weights, loads_in
from tensorkiln.schedule.steps import Step

Readers = Mapping[Buffer, Set[Step | None]]

# A head computes the rows between two tasks twice, which only a map beyond the cache pays for.
_CACHED_MAP_BYTES = 2**20
_FEW_PIXELS = 512  # too few to divide among threads, which had better divide the filters
_MAX_WEIGHT_BYTES = 3 * 2**17  # they are read again for every band


def stages_around_stencil(first: Step, readers: Readers) -> list[LoopNest]:
    """The longest chain that starts with a head or a stencil; empty if there is none."""
    stages: list[LoopNest] = []
    stencil: Step | None = first
    if isinstance(first, Contraction) and len(readers[first.store.buffer]) == 1:
        stages, (stencil,) = [first], readers[first.store.buffer]
    if not isinstance(stencil, Stencil) or stencil.depth > 0:
        return []
    if isinstance(first, Contraction) and not _is_head(first, stencil):
        return []
    stages.append(stencil)
    longest = list(stages)
    pixels = indexing.trip_count(stencil.loops[1:-1])
    has_pixels = estimate_in_image(pixels, len(stencil.windows)) > _FEW_PIXELS
    while has_pixels and (stage := _next_stage(stages, stencil, readers)):
        stages.append(stage)
        if all(readers[it.store.buffer] <= set(stages) for it in stages[:-1]):
            longest = list(stages)
    is_in_place = any(longest[-1].store.buffer in it.reads for it in longest[:-1])
    return longest if len(longest) > 1 and not is_in_place else []


def pixel_bytes(stage: LoopNest) -> Size:
    """Of the stage's result."""
    return _loops(stage)[-1].limit * stage.store.dtype.itemsize


def _is_head(head: Contraction, stencil: Stencil) -> bool:
    source, buffer, channel = stencil.source, head.store.buffer, stencil.loops[-1]
    if not _is_small_layer(head, []) or not _is_dense(head.store, _loops(head)):
        return False
    if head.images and all(it[:3] == (3, 1, 1) for it in head.images.windows):
        return False  # Winograd's method gains more
    if head.tap.limit == 1 and not sizes.at_most(head.inner.limit, head.column.limit):
        return False  # it reads the wider map, and had better be fused with the layer before it
    image_bytes = indexing.trip_count(stencil.places) * pixel_bytes(head)
    return (
        estimate_in_image(image_bytes, len(stencil.windows)) > _CACHED_MAP_BYTES
        and (source.buffer, stencil.reads.count(buffer)) == (buffer, 1)
        and head.column.limit == channel.limit
        and head.row.limit == indexing.trip_count((stencil.loops[0], *stencil.places))
        and _is_dense(source, (stencil.loops[0], *stencil.places, channel))
    )


def _next_stage(stages: list[LoopNest], stencil: Stencil, readers: Readers) -> LoopNest | None:
    last = stages[-1]
    if not _is_dense(last.store, _loops(last)):
        return None
    pixels = indexing.trip_count(stencil.loops[:-1])
    found = [
        reader
        for reader in readers[last.store.buffer]
        if isinstance(reader, Contraction | Map) and reader.depth == 0
        if _can_follow(reader, stages[stages.index(stencil) :], pixels)
        if isinstance(reader, Map) or _is_small_layer(reader, stages)
    ]
    return found[0] if len(found) == 1 else None


def _can_follow(stage: Contraction | Map, earlier: list[LoopNest], pixels: Size) -> bool:
    """Whether it has the same pixels, and reads the earlier stages' results only at its own."""
    loops = _loops(stage)
    if not (stage.is_row_kernel if isinstance(stage, Map) else _is_next_layer(stage, earlier)):
        return False
    widths = {it.store.buffer: _loops(it)[-1].limit for it in earlier}
    return indexing.trip_count(loops[:-1]) == pixels and all(
        widths[load.buffer] == loops[-1].limit and _is_dense(load, loops)
        for load in loads_in(stage.body)
        if load.buffer in widths
    )


def _is_next_layer(layer: Contraction, earlier: list[LoopNest]) -> bool:
    """A second layer that widens the map again had better be the head of the next chain."""
    last, depth = earlier[-1], layer.inner.limit
    is_first = not any(isinstance(it, Contraction) for it in earlier)
    return (
        (layer.tap.limit, layer.margins) == (1, ())
        and (layer.left.buffer, depth) == (last.store.buffer, _loops(last)[-1].limit)
        and _is_dense(layer.left, (layer.row,), depth)
        and (is_first or sizes.at_most(layer.column.limit, depth))
    )


def _is_small_layer(layer: Contraction, earlier: Sequence[LoopNest]) -> bool:
    if not isinstance(layer.right, Weights) or layer.blocks or layer.batch.limit != 1:
        return False
    operands = (it.right for it in (*earlier, layer) if isinstance(it, Contraction))
    return sum(it.nbytes for it in operands if isinstance(it, Weights)) <= _MAX_WEIGHT_BYTES


def _loops(stage: LoopNest) -> tuple[Symbol, ...]:
    """Those over the pixels, and then the one over the channels."""
    if isinstance(stage, Contraction):
        return stage.row, stage.column
    assert isinstance(stage, Map | Stencil)
    return stage.loops


def _is_dense(access: Access, loops: Sequence[Symbol], step: Size = 1) -> bool:
    """Whether it walks through its buffer in the order of these loops, by `step` elements."""
    dense = ravel_index(loops, [loop.limit for loop in loops]) * step
    return indexing.canonical(access.offset) == indexing.canonical(dense)

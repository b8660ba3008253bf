"""Fusing two contractions and the row kernels between them, so that the rows stay in cache.

Two pointwise layers with small weights are such a chain. So is attention of a kind that
`softmax_products` cannot give a kernel of its own.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

from tensorkiln.graph import Size, sizes
from tensorkiln.schedule.bands import Readers, stages_around_stencil
from tensorkiln.schedule.buffers import Buffer, ravel_index
from tensorkiln.schedule.indexing import canonical
from tensorkiln.schedule.kernels import (
    Bands,
    Contraction,
    LoopNest,
    Map,
    Pipeline,
    Weights,
    loads_in,
)
from tensorkiln.schedule.steps import Step

_MAX_WEIGHT_BYTES = 2**18  # they are read again for every few rows
_MAX_HEAD_SIZE = 256


def form_pipelines(steps: list[Step], outputs: Collection[Buffer]) -> list[Step]:
    steps = _fuse_chains(steps, outputs, stages_around_stencil, Bands)
    return _fuse_chains(steps, outputs, _stages_from, Pipeline)


def _fuse_chains(
    steps: list[Step],
    outputs: Collection[Buffer],
    chain_from: Callable[[Step, Readers], Sequence[LoopNest]],
    kind: type[Pipeline],
) -> list[Step]:
    """A pipeline takes the place of its last stage."""
    readers: dict[Buffer, set[Step | None]] = defaultdict(set, {it: {None} for it in outputs})
    positions = {step: number for number, step in enumerate(steps)}
    written_at: dict[Buffer, list[int]] = defaultdict(list)
    for step in steps:
        for buffer in step.reads:
            readers[buffer].add(step)
        for buffer in step.writes:
            written_at[buffer].append(positions[step])

    def can_be_delayed(stages: list[LoopNest]) -> bool:
        """Not if an operand, such as a loop's state, is overwritten before the last stage."""
        return not any(
            positions[stage] < position < positions[stages[-1]]
            for stage in stages
            for buffer in stage.reads
            for position in written_at[buffer]
        )

    fused: dict[Step, Pipeline | None] = {}
    for step in steps:
        stages = list(chain_from(step, readers)) if step.depth == 0 else []
        # Two products may feed one row kernel.
        if stages and fused.keys().isdisjoint(stages) and can_be_delayed(stages):
            origins = [origin for stage in reversed(stages) for origin in stage.origins]
            pipeline = kind(stages, origins=origins, unfused=stages[-1].unfused)
            pipeline.needed_by = stages[-1].needed_by
            fused |= dict.fromkeys(stages) | {stages[-1]: pipeline}
    return [kept for step in steps if (kept := fused.get(step, step))]


def _stages_from(first: Step, readers: Readers) -> list[Contraction | Map]:
    """The chain from `first` to the next contraction; empty if it cannot be fused."""
    if not isinstance(first, Contraction):
        return []
    stages: list[Contraction | Map] = [first]
    while _writes_rows(stages[-1], first):
        buffer = stages[-1].store.buffer
        if len(readers[buffer]) != 1:
            break
        (reader,) = readers[buffer]
        if not isinstance(reader, Contraction | Map) or reader.depth > 0:
            break
        if not _reads_rows(reader, buffer, first):
            break
        stages.append(reader)
        if isinstance(reader, Contraction):
            if _operands_fit_in_cache(first, reader):
                return stages
            stages[-2].unfused += "; the operands are too large for a pipeline"
            break
    return []


def _row_start(stage: Contraction | Map, first: Contraction) -> Size:
    loops = stage.loops[:-1] if isinstance(stage, Map) else (stage.batch, stage.row)
    return ravel_index(loops, [loop.limit for loop in loops]) * first.column.limit


def _writes_rows(stage: Contraction | Map, first: Contraction) -> bool:
    column = stage.loops[-1] if isinstance(stage, Map) else stage.column
    return canonical(stage.store.offset) == canonical(_row_start(stage, first) + column)


def _reads_rows(stage: Contraction | Map, buffer: Buffer, first: Contraction) -> bool:
    start, length = _row_start(stage, first), first.column.limit
    if isinstance(stage, Contraction):
        shape = (stage.batch.limit, stage.row.limit, stage.tap.limit, stage.inner.limit)
        is_left = stage.left.buffer is buffer and stage.reads.count(buffer) == 1
        is_row = canonical(stage.left.offset) == canonical(start) and not stage.margins
        return is_left and is_row and shape == (first.batch.limit, first.row.limit, 1, length)
    if not stage.is_row_kernel or stage.loops[-1].limit != length:
        return False
    offsets = {load.offset for load in loads_in(stage.body) if load.buffer is buffer}
    return offsets == {start + stage.loops[-1]} and stage.store.buffer.type.size == buffer.type.size


def _operands_fit_in_cache(first: Contraction, last: Contraction) -> bool:
    if first.blocks or last.blocks:
        return False
    if isinstance(first.right, Weights) and isinstance(last.right, Weights):
        is_small = first.right.nbytes + last.right.nbytes <= _MAX_WEIGHT_BYTES
        return is_small and first.tap.limit == 1
    widths = (first.tap.limit * first.inner.limit, last.column.limit)
    return all(sizes.at_most(width, _MAX_HEAD_SIZE) for width in widths)

"""Joining products, and the row kernels between them, so that their rows never leave the cache.

Attention is such a chain, however it was written: scores, softmax, and the product with the
values. So are two pointwise layers with small weights.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection

from tensorkiln.graph import Size, sizes
from tensorkiln.schedule.buffers import Buffer, ravel_index
from tensorkiln.schedule.formulas import Reduce, dependencies
from tensorkiln.schedule.kernels import Contraction, Map, Pipeline, Weights, loads_in
from tensorkiln.schedule.steps import Step

_LARGEST_WEIGHTS = 2**18  # bytes; every few rows read them all again
_WIDEST_HEAD = 256


def with_pipelines(steps: list[Step], outputs: Collection[Buffer]) -> list[Step]:
    """A pipeline takes the place of its last stage."""
    readers: dict[Buffer, set[Step | None]] = defaultdict(set, {it: {None} for it in outputs})
    positions = {step: number for number, step in enumerate(steps)}
    written_at: dict[Buffer, list[int]] = defaultdict(list)
    for step in steps:
        for buffer in step.reads:
            readers[buffer].add(step)
        for buffer in step.writes:
            written_at[buffer].append(positions[step])

    def may_wait(stages: list[Contraction | Map]) -> bool:
        """A loop's state may be overwritten before the last stage's turn comes."""
        return not any(
            positions[stage] < position < positions[stages[-1]]
            for stage in stages
            for buffer in stage.reads
            for position in written_at[buffer]
        )

    joined: dict[Step, Pipeline | None] = {}
    for step in steps:
        is_free = isinstance(step, Contraction) and step.depth == 0
        stages = _stages_from(step, readers) if is_free else []
        # Two products may feed one row kernel.
        if stages and joined.keys().isdisjoint(stages) and may_wait(stages):
            origins = [origin for stage in reversed(stages) for origin in stage.origins]
            pipeline = Pipeline(stages, origins=origins, unfused=stages[-1].unfused)
            joined |= dict.fromkeys(stages) | {stages[-1]: pipeline}
    return [kept for step in steps if (kept := joined.get(step, step))]


def _stages_from(first: Step, readers: dict[Buffer, set[Step | None]]) -> list[Contraction | Map]:
    """Up to the next contraction, or none."""
    assert isinstance(first, Contraction)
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
            if _operands_stay_near(first, reader):
                return stages
            stages[-2].unfused += "; the operands are too large for a pipeline"
            break
    return []


def _row_start(stage: Contraction | Map, first: Contraction) -> Size:
    loops = stage.loops[:-1] if isinstance(stage, Map) else (stage.batch, stage.row)
    return ravel_index(loops, [loop.limit for loop in loops]) * first.column.limit


def _writes_rows(stage: Contraction | Map, first: Contraction) -> bool:
    column = stage.loops[-1] if isinstance(stage, Map) else stage.column
    return _simplest(stage.store.offset) == _simplest(_row_start(stage, first) + column)


def _reads_rows(stage: Contraction | Map, buffer: Buffer, first: Contraction) -> bool:
    start, length = _row_start(stage, first), first.column.limit
    if isinstance(stage, Contraction):
        shape = (stage.batch.limit, stage.row.limit, stage.tap.limit, stage.inner.limit)
        is_left = stage.left.buffer is buffer and stage.reads.count(buffer) == 1
        is_row = _simplest(stage.left.offset) == _simplest(start) and not stage.margins
        return is_left and is_row and shape == (first.batch.limit, first.row.limit, 1, length)
    if not _is_row_kernel(stage) or stage.loops[-1].limit != length:
        return False
    offsets = {load.offset for load in loads_in(stage.body) if load.buffer is buffer}
    return offsets == {start + stage.loops[-1]} and stage.store.buffer.type.size == buffer.type.size


def _is_row_kernel(kernel: Map) -> bool:
    """Whether it has reductions, and each runs along the last loop."""
    reductions = [part for part in dependencies([kernel.body]) if isinstance(part, Reduce)]
    is_plain = not kernel.partial and not kernel.ordered
    return is_plain and {part.loops for part in reductions} == {kernel.loops[-1:]}


def _operands_stay_near(first: Contraction, last: Contraction) -> bool:
    if isinstance(first.right, Weights) and isinstance(last.right, Weights):
        is_small = first.right.array.nbytes + last.right.array.nbytes <= _LARGEST_WEIGHTS
        return is_small and first.tap.limit == 1
    widths = (first.tap.limit * first.inner.limit, last.column.limit)
    return all(sizes.at_most(width, _WIDEST_HEAD) for width in widths)


def _simplest(offset: Size) -> Size:
    """A loop of one round counts as 0."""
    return sizes.substitute(offset, {it: 0 for it in sizes.symbols_in([offset]) if it.limit == 1})

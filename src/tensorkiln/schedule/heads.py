"""The kinds of kernel for attention, and their operands."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from tensorkiln.graph import Size, Symbol, sizes
from tensorkiln.schedule.buffers import Buffer, Offset
from tensorkiln.schedule.formulas import Formula
from tensorkiln.schedule.kernels import Kernel, loads_in
from tensorkiln.schedule.primitives import ZeroedRows
from tensorkiln.tensor.dtypes import DType


class Strided(NamedTuple):
    """A tensor in a buffer. The start and the strides count elements."""

    buffer: Buffer
    dtype: DType
    start: Offset
    strides: tuple[Size, ...]


class Heads(NamedTuple):
    """The operands of attention. `group_size` adjacent heads share their keys and values.

    The keys that a query sees are divided into `splits`. One split gives the `result`. Several
    give `partials` instead: the weighted sums of the values, then the greatest score, and then the
    total of the weights. The last axis of a tensor of rank 4 is dense, and has no stride here.

    The formulas are in `loops`: the batch, the head, the query and the key. `score` is monotonic in
    its Accumulator, which is the product of a query and a key, times `scale`.
    """

    batches: Size
    groups: Size
    queries: Size
    length: Size
    splits: Size
    group_size: int
    key_size: int
    value_size: int
    scale: float
    zeroed: ZeroedRows
    loops: tuple[Symbol, ...]
    score: Formula | None
    seen: tuple[Formula, ...]  # a query's first key and its end; empty if it sees all
    sink: Formula | None
    query: Strided  # by batch, head and query, as is `result`
    keys: Strided  # by batch, group and key, as are `values`
    values: Strided
    result: Strided
    partials: Strided  # by batch, head, query and split

    @property
    def rows(self) -> Size:
        return self.batches * self.groups * self.group_size * self.queries

    @property
    def group_rows(self) -> Size:
        return self.group_size * self.queries

    @property
    def is_split(self) -> Size:
        """1 or 0."""
        return sizes.minimum(self.splits - 1, 1)


@dataclass(eq=False)
class Attend(Kernel):
    heads: Heads

    @property
    def reads(self) -> list[Buffer]:
        it = self.heads
        loads = [load for part in (it.score, *it.seen, it.sink) if part for load in loads_in(part)]
        return [it.query.buffer, it.keys.buffer, it.values.buffer, *(load.buffer for load in loads)]

    @property
    def writes(self) -> list[Buffer]:
        return [self.heads.result.buffer, self.heads.partials.buffer]


@dataclass(eq=False)
class MergeSplits(Kernel):
    """Makes attention's result out of its partial results, if it had several splits."""

    heads: Heads

    @property
    def reads(self) -> list[Buffer]:
        it = self.heads
        buffers = [
            it.partials.buffer,
            *(load.buffer for load in (loads_in(it.sink) if it.sink else [])),
        ]
        return [*buffers, it.values.buffer] if it.zeroed == "nan" else buffers

    @property
    def writes(self) -> list[Buffer]:
        return [self.heads.result.buffer]

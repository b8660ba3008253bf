"""The kinds of kernel that a back end must be able to generate."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorkiln.graph import Origin, Shape, Size, Symbol
from tensorkiln.operators.control import Fail
from tensorkiln.operators.windows import Window
from tensorkiln.schedule.buffers import Buffer
from tensorkiln.schedule.formulas import Formula, Load, Store, postorder
from tensorkiln.schedule.steps import NumpyStep, Schedule, Step
from tensorkiln.tensor.dtypes import Array, DType


@dataclass(eq=False)
class Kernel(Step):
    """A step that runs generated code.

    `origins` are those of the nodes fused into it, starting with the one whose result it stores.
    `unfused` says why that result is stored rather than fused into its readers. `covers` is for
    users: it adds the nodes that passes merged away, and is in the model's order.
    """

    origins: list[Origin] = field(default_factory=list, kw_only=True)
    unfused: str = field(default="", kw_only=True)
    covers: tuple[Origin, ...] = field(default=(), kw_only=True)


@dataclass(eq=False)
class LoopNest(Kernel):
    """A kernel that evaluates `body`, which holds one Store, at every point of some loops."""

    body: Formula

    @property
    def store(self) -> Store:
        return next(part for part in postorder([self.body]) if isinstance(part, Store))

    @property
    def operands(self) -> list[Load]:
        """What it reads outside its body."""
        return []

    @property
    def reads(self) -> list[Buffer]:
        return [load.buffer for load in (*self.operands, *loads_in(self.body))]

    @property
    def writes(self) -> list[Buffer]:
        return [self.store.buffer]

    @property
    def may_overwrite(self) -> list[Buffer]:
        store, offsets = self.store, defaultdict(set)
        for load in loads_in(self.body):
            offsets[load.buffer].add(load.offset)
        elsewhere = {load.buffer for load in self.operands}
        return [
            buffer
            for buffer in offsets
            if offsets[buffer] == {store.offset} and buffer not in elsewhere
            if (buffer.type.size, buffer.type.dtype) == (store.buffer.type.size, store.dtype)
        ]


@dataclass(eq=False)
class Map(LoopNest):
    """Plain loops. A round of an `ordered` one may read or replace what earlier rounds wrote."""

    loops: tuple[Symbol, ...]
    ordered: tuple[Symbol, ...] = ()
    partial: bool = False  # other kernels write the same buffer

    @property
    def may_overwrite(self) -> list[Buffer]:
        return [] if self.partial or self.ordered else super().may_overwrite


class Weights(NamedTuple):
    """A constant `[matrices, taps, depth, columns]`, and which of the matrices is meant."""

    array: Array
    matrix: Size

    @property
    def dtype(self) -> DType:
        return DType.of(self.array.dtype)


class ImageInput(NamedTuple):
    """Another way to read a convolution's left operand: at `places`, which are image, y and x."""

    windows: tuple[Window, ...]
    places: tuple[Symbol, ...]
    source: Load


@dataclass(eq=False)
class Contraction(LoopNest):
    """The Total at (batch, row, column) is the sum of `left * right` over tap and inner.

    `left` is read where `inner` is 0, and goes on from there with stride 1. It counts as 0
    where one of the `margins` is negative.
    """

    dtype: DType
    batch: Symbol
    row: Symbol
    column: Symbol
    tap: Symbol
    inner: Symbol
    left: Load
    margins: tuple[Size, ...]
    right: Weights | Formula
    images: ImageInput | None = None

    @property
    def operands(self) -> list[Load]:
        return [self.left, *([] if isinstance(self.right, Weights) else loads_in(self.right))]


@dataclass(eq=False)
class Stencil(LoopNest):
    """Filters each channel on its own. The loops are batch, positions and channel.

    `source` is read at (batch, *places, channel), of which the places run over `extents`, and
    `weights` is `[taps, channels]`. Both have stride 1 along the channel.
    """

    loops: tuple[Symbol, ...]
    windows: tuple[Window, ...]
    places: tuple[Symbol, ...]
    tap: Symbol
    source: Load
    weights: Load

    @property
    def extents(self) -> Shape:
        return tuple(place.limit for place in self.places)

    @property
    def operands(self) -> list[Load]:
        return [self.source, self.weights]


@dataclass(eq=False)
class Pipeline(Kernel):
    """Each stage makes rows that only the next one reads, so a few rows at a time can go through.

    The first and last stages are contractions. The buffers between stages get no memory.
    """

    stages: list[Contraction | Map]

    @property
    def between(self) -> list[Buffer]:
        return [stage.store.buffer for stage in self.stages[:-1]]

    @property
    def reads(self) -> list[Buffer]:
        between = self.between
        return [buffer for stage in self.stages for buffer in stage.reads if buffer not in between]

    @property
    def writes(self) -> list[Buffer]:
        return self.stages[-1].writes


def compute_steps(schedule: Schedule) -> list[Kernel | NumpyStep]:
    """Those that an explanation lists and numbers. The others only steer."""
    steps = [step for step in schedule.steps if isinstance(step, Kernel | NumpyStep)]
    return [it for it in steps if isinstance(it, Kernel) or not isinstance(it.op, Fail)]


def loads_in(formula: Formula) -> list[Load]:
    return [part for part in postorder([formula]) if isinstance(part, Load)]

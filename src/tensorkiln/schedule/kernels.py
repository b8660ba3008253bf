"""The kinds of kernel that a back end must be able to generate. See also `heads` and `rounds`."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tensorkiln.graph import Origin, Size, Symbol
from tensorkiln.operators.control import Fail
from tensorkiln.operators.trees import TreeEnsemble, Trees
from tensorkiln.operators.windows import Window
from tensorkiln.schedule.buffers import Buffer
from tensorkiln.schedule.formulas import Formula, Load, Reduce, Store, postorder
from tensorkiln.schedule.primitives import Encoding, Standalone
from tensorkiln.schedule.steps import NumpyStep, Schedule, Step, Tensor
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
        """The loads that are not part of `body`."""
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
        outside_body = {load.buffer for load in self.operands}
        return [
            buffer
            for buffer in offsets
            if offsets[buffer] == {store.offset} and buffer not in outside_body
            if (buffer.type.size, buffer.type.dtype) == (store.buffer.type.size, store.dtype)
        ]


@dataclass(eq=False)
class Map(LoopNest):
    """A plain loop nest. The `ordered` loops carry dependencies, and so must run sequentially."""

    loops: tuple[Symbol, ...]
    ordered: tuple[Symbol, ...] = ()
    partial: bool = False  # other kernels write the same buffer

    @property
    def may_overwrite(self) -> list[Buffer]:
        return [] if self.partial or self.ordered else super().may_overwrite

    @property
    def is_row_kernel(self) -> bool:
        """Whether it has reductions, and each runs along the last loop."""
        loops = {part.loops for part in postorder([self.body]) if isinstance(part, Reduce)}
        return not self.partial and not self.ordered and loops == {self.loops[-1:]}


class Blocks(NamedTuple):
    """What a `BlockContract` has besides its codes. `parameters` are as the encoding lists them."""

    encoding: Encoding
    activation_block: int
    parameters: tuple[Array, ...]


class Weights(NamedTuple):
    """A constant right operand, `[matrices, taps, K, N]`, and the matrix that this batch uses.

    With `blocks`, the array holds packed codes, and so has fewer rows than K.
    """

    array: Array
    matrix: Size
    blocks: Blocks | None = None

    @property
    def dtype(self) -> DType:
        return DType.of(self.array.dtype)

    @property
    def nbytes(self) -> int:
        parameters = self.blocks.parameters if self.blocks else ()
        return sum(it.nbytes for it in (self.array, *parameters))


class ImageInput(NamedTuple):
    """A 2-D convolution's input, indexed directly by `places`: the image, y and x."""

    windows: tuple[Window, ...]
    places: tuple[Symbol, ...]
    source: Load


@dataclass(eq=False)
class Contraction(LoopNest):
    """A GEMM or a convolution, with `body` as its epilogue.

    The Accumulator at (batch, row, column) is the sum of `left * right` over `tap` and `inner`. A
    matrix product has one tap. `left` gives the address for `inner == 0`, and is contiguous along
    `inner`. It counts as `fill`, or 0, in the padding: where one of the `margins` is negative.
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
    fill: Formula | None = None

    @property
    def blocks(self) -> Blocks | None:
        return self.right.blocks if isinstance(self.right, Weights) else None

    @property
    def operands(self) -> list[Load]:
        formulas = (it for it in (self.right, self.fill) if isinstance(it, Formula))
        return [self.left, *(load for it in formulas for load in loads_in(it))]

    def release_blocks(self) -> None:
        """Once packed, block-quantised weights give way to zeros, which take no memory."""
        if isinstance(self.right, Weights) and (blocks := self.right.blocks):
            arrays = (self.right.array, *blocks.parameters)
            codes, *tables = (np.broadcast_to(np.zeros((), it.dtype), it.shape) for it in arrays)
            self.right = Weights(codes, 0, blocks._replace(parameters=tuple(tables)))


@dataclass(eq=False)
class Stencil(LoopNest):
    """A depthwise convolution, with `body` as its epilogue. `loops` are batch, space and channel.

    `source` is indexed by (batch, *places, channel), and `weights` by (tap, channel). Both are
    contiguous along the channel. The padding holds `fill`, or 0. See `Depthwise` for `group_size`.
    """

    dtype: DType
    loops: tuple[Symbol, ...]
    windows: tuple[Window, ...]
    places: tuple[Symbol, ...]
    tap: Symbol
    source: Load
    weights: Load
    fill: Formula | None = None
    group_size: int = 1
    skips_padding: bool = False  # its products are 0, as the weights are known to be finite

    @property
    def operands(self) -> list[Load]:
        return [self.source, self.weights, *(loads_in(self.fill) if self.fill else [])]


@dataclass(eq=False)
class PlanarStencil(LoopNest):
    """A `PlanarConv`, with `body` as its epilogue. `loops` are batch, filter and space.

    `source` is indexed by the batch and `places`: the channel and space. `weights` are dense.
    """

    dtype: DType
    loops: tuple[Symbol, ...]
    windows: tuple[Window, ...]
    groups: int
    by_columns: bool
    places: tuple[Symbol, ...]
    source: Load
    weights: Load

    @property
    def operands(self) -> list[Load]:
        return [self.source, self.weights]

    @property
    def terms(self) -> Size:
        """Of each sum."""
        return self.weights.buffer.type.size // self.loops[1].limit


@dataclass(eq=False)
class Pipeline(Kernel):
    """Kernels that are fused by rows: each stage's rows are read only by the next stage.

    The first and last stages are contractions. The intermediates get no slot in the memory plan.
    """

    stages: list[LoopNest]

    @property
    def intermediates(self) -> list[Buffer]:
        return [stage.store.buffer for stage in self.stages[:-1]]

    @property
    def reads(self) -> list[Buffer]:
        return [it for stage in self.stages for it in stage.reads if it not in self.intermediates]

    @property
    def writes(self) -> list[Buffer]:
        return self.stages[-1].writes


class Bands(Pipeline):
    """A stencil, perhaps after a contraction, and before stages that take one pixel at a time.

    Those may read any earlier stage's result from the stencil's on.
    """


@dataclass(eq=False)
class OperatorKernel(Kernel):
    """The kernel of a `Standalone` operator whose tensors are all dense."""

    op: Standalone
    inputs: tuple[Tensor, ...]
    result: Tensor

    @property
    def reads(self) -> list[Buffer]:
        return [it.buffer for it in self.inputs]

    @property
    def writes(self) -> list[Buffer]:
        return [self.result.buffer]


@dataclass(eq=False)
class Ensemble(Kernel):
    """Decision trees, applied to a `source` of `rows` by `columns` features."""

    rows: Size
    columns: Size
    source: Buffer
    result: Buffer
    op: TreeEnsemble
    trees: Trees
    strides: tuple[Size, ...]  # of a row and of a target, in the result

    @property
    def dtype(self) -> DType:
        return self.result.type.dtype

    @property
    def reads(self) -> list[Buffer]:
        return [self.source]

    @property
    def writes(self) -> list[Buffer]:
        return [self.result]


def compute_steps(schedule: Schedule) -> list[Kernel | NumpyStep]:
    """The steps that `explain` lists and numbers. The others are control flow and checks."""
    steps = [step for step in schedule.steps if isinstance(step, Kernel | NumpyStep)]
    return [it for it in steps if isinstance(it, Kernel) or not isinstance(it.op, Fail)]


def loads_in(formula: Formula) -> list[Load]:
    return [part for part in postorder([formula]) if isinstance(part, Load)]

"""`NonZero` in two kernels: one counts by blocks, so that threads can list the blocks apart."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tensorkiln.graph import Size, TensorType, sizes
from tensorkiln.operators import Term
from tensorkiln.operators.size_ops import NonZero, ReadSizes
from tensorkiln.passes.rewriter import Outcome
from tensorkiln.schedule.preparation import own_kernels
from tensorkiln.schedule.primitives import Standalone
from tensorkiln.tensor.dtypes import Array, DType

BLOCK = 4096  # elements


@dataclass(frozen=True)
class CountTrue(Standalone):
    """How many elements are true before each block, and last how many there are in all."""

    arity = (1, 1)

    def infer(self, mask: TensorType) -> TensorType:
        return TensorType(DType.int64, (sizes.ceildiv(mask.size, BLOCK) + 1,))

    def reference(self, mask: Array) -> Array:
        return np.searchsorted(np.flatnonzero(mask), np.arange(0, mask.size + BLOCK, BLOCK))


@dataclass(frozen=True)
class ListTrue(Standalone):
    """`NonZero`, given the result of `CountTrue` and its total."""

    count: Size
    arity = (2, 2)

    def infer(self, mask: TensorType, starts: TensorType) -> TensorType:
        return TensorType(DType.int64, (mask.rank, self.count))

    def reference(self, mask: Array, starts: Array) -> Array:
        return np.argwhere(mask).T


@own_kernels.on(NonZero)
def count_then_list(op: NonZero, x: Term) -> Outcome:
    mask = x.astype(DType.bool)
    starts = CountTrue()(mask)
    ReadSizes((op.count,)).results(starts.at(0, starts.shape[0] - 1))
    return ListTrue(op.count)(mask, starts)

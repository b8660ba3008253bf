"""Random numbers."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tensorkiln.graph import Shape, TensorType, sizes
from tensorkiln.graph.guards import Guard
from tensorkiln.operators.base import Op, operator
from tensorkiln.operators.movement import not_negative
from tensorkiln.tensor.dtypes import Array, DType


@operator
class Random(Op):
    """Uniform in [0, 1), or standard normal. Successive runs continue the named `stream`."""

    shape: Shape
    stream: str
    normal: bool = False
    seed: int | None = None
    dtype: DType = DType.float32
    pure = False

    def infer(self) -> TensorType:
        return TensorType(self.dtype, self.shape)

    def guards(self) -> Iterator[Guard]:
        return not_negative(self.shape)

    def draw(self, generator: np.random.Generator) -> Array:
        sample = generator.standard_normal if self.normal else generator.random
        return np.asarray(sample(sizes.fixed(self.shape), self.dtype.numpy))

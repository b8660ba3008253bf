"""String tensors. A reference sees them as arrays of `str` objects.

Operators that only move or compare elements take strings too, and are native, since kernels see
each string as a number (`schedule/interning.py`).
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Self

import numpy as np

from tensorkiln.errors import ShapeError
from tensorkiln.graph import TensorType, sizes
from tensorkiln.operators.base import Op, Sample, operator, require_dtype
from tensorkiln.tensor.dtypes import Array, DType

STRINGS = frozenset({DType.string})


class TextOp(Op):
    """An operator that reads or makes text. Its attributes must hold no sizes but in `defines`."""

    computes = False
    takes_strings = True


class _WithVocabulary(TextOp):
    def map_attributes(self, replace: Callable[[object], object]) -> Self:
        """Only sizes and graphs are ever replaced, and a vocabulary is slow to search for them."""
        return self


@operator
class Strings(_WithVocabulary):
    """A constant. It is a node, since weights and files hold only arrays of numbers."""

    values: tuple[str, ...]
    shape: tuple[int, ...]
    is_foldable = False
    samples = (Sample(values=("a", "", "né", "a"), shape=(2, 2)),)

    def infer(self) -> TensorType:
        if len(self.values) != sizes.product(self.shape):
            raise ShapeError(f"{len(self.values)} strings do not fill the shape {list(self.shape)}")
        return TensorType(DType.string, self.shape)

    def reference(self) -> Array:
        return np.array(self.values, object).reshape(self.shape)


@operator
class IndexOf(_WithVocabulary):
    """Each string's first position among the keys, or `len(keys)` if it is none of them."""

    keys: tuple[str, ...]
    samples = (Sample(np.array([["b", "x"], ["", "a"]], object), keys=("a", "b", "a")),)

    def infer(self, x: TensorType) -> TensorType:
        require_dtype(x, STRINGS, "the input")
        return x.with_dtype(DType.int64)

    def reference(self, x: Array) -> Array:
        positions = {key: number for number, key in reversed(list(enumerate(self.keys)))}
        found = [positions.get(text, len(self.keys)) for text in x.flat]
        return np.array(found, np.int64).reshape(x.shape)

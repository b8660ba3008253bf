"""A reference run that rounds as another correct program might."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from tensorkiln.graph import Node, Symbol
from tensorkiln.operators import op_of
from tensorkiln.operators.activations import Relu
from tensorkiln.operators.convolution import Filtering
from tensorkiln.operators.elementwise import Abs, Extreme, Neg
from tensorkiln.operators.evaluator import Evaluator
from tensorkiln.operators.linalg import Gemm, MatMul
from tensorkiln.operators.reductions import CumSum, ExtremeReduction, ReduceMean, ReduceSum
from tensorkiln.operators.windows import MaxPool, SumPool
from tensorkiln.tensor.dtypes import Array, DType

_NEVER_ROUND = (Abs, Extreme, ExtremeReduction, MaxPool, Neg, Relu)
_SUMS = (CumSum, Filtering, Gemm, MatMul, ReduceMean, ReduceSum, SumPool)
_LAST_PLACES = np.array([-2, -1, 1, 2], np.int8)
_SCRAMBLER = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio


class Jitter(Evaluator):
    """Each inexact result is off by a last place or two, and equal numbers stay equal.

    A sum is also off by what another order of its terms would do. That follows their magnitudes,
    not its own, which is far smaller where they cancel.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._salt = np.random.default_rng(seed).integers(2**63, dtype=np.uint64)

    def run_node(
        self,
        node: Node,
        inputs: Sequence[Array],
        symbols: dict[Symbol, int],
        poll: Callable[[], None],
    ) -> list[Array]:
        op, results = op_of(node), super().run_node(node, inputs, symbols, poll)
        if not op.computes or isinstance(op, _NEVER_ROUND):
            return results
        if isinstance(op, _SUMS) and any(_is_inexact(it).any() for it in inputs):
            (magnitudes,) = super().run_node(node, list(map(np.abs, inputs)), symbols, poll)
            results = [self._reordered(results[0], magnitudes)]
        return list(map(self._nudged, results))

    def _reordered(self, total: Array, magnitudes: Array) -> Array:
        last_place = np.finfo(DType.of(total.dtype).widened.numpy).eps
        with np.errstate(all="ignore"):
            moved = total + magnitudes * (self._steps(magnitudes) * (last_place / 8))
            return np.where(np.isfinite(moved), moved, total).astype(total.dtype)

    def _nudged(self, array: Array) -> Array:
        if not (is_inexact := _is_inexact(array)).any():
            return array
        moved = np.asarray(_bits(array) + self._steps(array)).view(array.dtype)
        return np.where(is_inexact & np.isfinite(moved), moved, array)

    def _steps(self, array: Array) -> Array:
        """They look random, but follow from each element's bits."""
        with np.errstate(over="ignore"):
            scrambled = (_bits(array).astype(np.uint64) ^ self._salt) * _SCRAMBLER
        return np.asarray(_LAST_PLACES[scrambled >> np.uint64(62)])


def _is_inexact(array: Array) -> Array:
    """A number with few digits, such as a count or a power of two, is taken to be exact."""
    dtype = DType.of(array.dtype)
    if not dtype.is_float:
        return np.zeros((), bool)
    last_digits = _bits(array) & (1 << dtype.precision // 3) - 1
    return np.asarray((last_digits != 0) & np.isfinite(array))


def _bits(array: Array) -> Array:
    return array.view(f"i{array.itemsize}")

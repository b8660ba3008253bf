"""Instrumented variants of the NumPy evaluator."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tensorkiln.diagnostics.check.verdict import FirstNan
from tensorkiln.graph import Graph, Node, Origin, Symbol, Value
from tensorkiln.operators import op_of
from tensorkiln.operators.activations import Relu
from tensorkiln.operators.convolution import Convolution
from tensorkiln.operators.elementwise import Abs, MinMax, Neg
from tensorkiln.operators.evaluator import Evaluator
from tensorkiln.operators.linalg import Gemm, MatMul
from tensorkiln.operators.quantization import Quantize
from tensorkiln.operators.reductions import CumSum, MinMaxReduction, ReduceMean, ReduceSum
from tensorkiln.operators.windows import MaxPool, SumPool
from tensorkiln.runtime.cancellation import NEVER
from tensorkiln.tensor.dtypes import Array, DType

_NEVER_ROUND = (Abs, MinMax, MinMaxReduction, MaxPool, Neg, Relu)
_SUMS = (CumSum, Convolution, Gemm, MatMul, ReduceMean, ReduceSum, SumPool)
_ULP_OFFSETS = np.array([-2, -1, 1, 2], np.int8)
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio


class Observer(Evaluator):
    """Calls a hook for every graph and node that runs, nested ones included."""

    def __init__(self) -> None:
        super().__init__()
        self.iterations: Counter[Graph | Node] = Counter()  # how often each has run so far

    def on_graph(
        self, graph: Graph, inputs: Sequence[Array], symbols: Mapping[Symbol, int]
    ) -> None:
        """Called before a graph runs."""

    def on_node(self, node: Node, inputs: Sequence[Array], results: list[Array]) -> None:
        """Called after a node has run."""

    def run(
        self,
        graph: Graph,
        inputs: Sequence[Array],
        outer: Mapping[Symbol, int],
        poll: Callable[[], None] = NEVER.check,
    ) -> list[Array]:
        self.on_graph(graph, inputs, outer)
        self.iterations[graph] += 1
        return super().run(graph, inputs, outer, poll)

    def run_node(
        self,
        node: Node,
        inputs: Sequence[Array],
        symbols: dict[Symbol, int],
        poll: Callable[[], None],
    ) -> list[Array]:
        results = super().run_node(node, inputs, symbols, poll)
        self.on_node(node, inputs, results)
        self.iterations[node] += 1
        return results


class NanFinder(Observer):
    def __init__(self) -> None:
        super().__init__()
        self.first: FirstNan | None = None
        self._infinities: dict[Value, Origin] = {}  # where each value's infinity arose

    def on_node(self, node: Node, inputs: Sequence[Array], results: list[Array]) -> None:
        for value, result in zip(node.outputs, results, strict=True):
            if self.first or not value.dtype.is_float or np.isfinite(result).all():
                continue
            earlier = (self._infinities[it] for it in node.inputs if it in self._infinities)
            self._infinities[value] = next(earlier, node.origin)
            if (is_nan := np.isnan(result)).any():
                index = tuple(map(int, np.unravel_index(is_nan.argmax(), result.shape)))
                operands = tuple(map(self._describe, range(len(inputs)), node.inputs, inputs))
                self.first = FirstNan(
                    node.origin, value.name, index, self.iterations[node], operands
                )

    def _describe(self, port: int, value: Value, array: Array) -> str:
        numbers = array.astype(np.float64)
        if np.isnan(numbers).any():
            held = "holds NaN already"
        elif array.size:
            held = f"lies in [{numbers.min():.4g}, {numbers.max():.4g}]"
        else:
            held = "is empty"
        if value in self._infinities:
            held += f"; the infinity arose at {self._infinities[value]}"
        return f"operand {port}, {value.source}, {held}"


class RoundingNoise(Evaluator):
    """Rounds as another correct program might: each inexact result moves by one or two ULPs.

    Equal numbers stay equal. A sum also gets the error of a different summation order. That scales
    with the magnitudes of its terms, since the sum itself is far smaller where they cancel.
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
        if isinstance(op, Quantize) and not node.inputs[0].is_constant:  # its division rounds too
            x, scale, zero = inputs
            with np.errstate(all="ignore"):
                steps = self._perturbed(np.asarray(x / scale))
            return super().run_node(node, [steps, np.ones_like(scale), zero], symbols, poll)
        if isinstance(op, _SUMS) and any(_is_inexact(it).any() for it in inputs):
            (magnitudes,) = super().run_node(node, list(map(np.abs, inputs)), symbols, poll)
            results = [self._reordered(results[0], magnitudes)]
        return list(map(self._perturbed, results))

    def _reordered(self, total: Array, magnitudes: Array) -> Array:
        epsilon = np.finfo(DType.of(total.dtype).widened.numpy).eps
        with np.errstate(all="ignore"):
            moved = total + magnitudes * (self._offsets(magnitudes) * (epsilon / 8))
            return np.where(np.isfinite(moved), moved, total).astype(total.dtype)

    def _perturbed(self, array: Array) -> Array:
        if not (is_inexact := _is_inexact(array)).any():
            return array
        moved = np.asarray(_bits(array) + self._offsets(array)).view(array.dtype)
        return np.where(is_inexact & np.isfinite(moved), moved, array)

    def _offsets(self, array: Array) -> Array:
        """A pseudo-random number of ULPs for each element, hashed from its bits."""
        with np.errstate(over="ignore"):
            hashed = (_bits(array).astype(np.uint64) ^ self._salt) * _HASH_MULTIPLIER
        return np.asarray(_ULP_OFFSETS[hashed >> np.uint64(62)])


def _is_inexact(array: Array) -> Array:
    """A number whose low mantissa bits are 0, such as a count or a power of two, is exact."""
    dtype = DType.of_result(array)
    if not dtype.is_float:
        return np.zeros((), bool)
    low_bits = _bits(array) & (1 << dtype.precision // 3) - 1
    return np.asarray((low_bits != 0) & np.isfinite(array))


def _bits(array: Array) -> Array:
    return array.view(f"i{array.itemsize}")

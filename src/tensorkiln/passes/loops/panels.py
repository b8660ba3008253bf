"""Laying out the weights of a loop's one-row products, where those are known only to the run.

Such a product walks down a few columns at a time. In a wide matrix their rows lie far apart, which
defeats the caches and the prefetcher. In a panel of those columns they are adjacent.
"""

from __future__ import annotations

from collections.abc import Iterator

from tensorkiln.graph import Graph, Node, Value, sizes
from tensorkiln.operators import Writer, op_of
from tensorkiln.operators.linalg import MatMul
from tensorkiln.passes.loops.batching import Streams
from tensorkiln.passes.loops.variance import Variance

_WIDTH = 64  # columns
_FEW_WEIGHTS = 2**13  # stay in the L1 cache


def multiply_by_panels(body: Graph, variance: Variance, streams: Streams) -> Iterator[Value]:
    """Rewrites the products. Yields their panels, which are views until they are hoisted."""
    for node in body:
        if _gains(node, variance) and node.output not in streams.values:
            row, weights = map(Writer.replacing(node).term, node.inputs)
            columns = weights.shape[1]
            count = sizes.ceildiv(columns, _WIDTH)
            padded = weights.pad_axis(1, 0, count * _WIDTH - columns)
            panels = padded.split_axis(1, (count, _WIDTH)).moveaxis(1, 0)
            sums = op_of(node)(row.reshape((1, 1, row.shape[-1])), panels).reshape([count * _WIDTH])
            body.replace(node, [sums.slice(0, 0, columns).reshape(node.output.shape).value])
            yield panels.value


def _gains(node: Node, variance: Variance) -> bool:
    if not isinstance(node.op, MatMul) or not node.output.dtype.is_float:
        return False
    row, weights = node.inputs
    is_given_matrix = weights in variance.from_arguments and weights.type.rank == 2
    if not is_given_matrix or variance.is_invariant(row):
        return False
    is_wide = sizes.at_most(2 * _WIDTH, weights.shape[1])
    is_large = not sizes.at_most(weights.type.size, _FEW_WEIGHTS)
    return set(row.shape[:-1]) == {1} and is_wide and is_large and variance.is_uniform(node)

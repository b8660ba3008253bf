"""The passes over a vocabulary that sampling needs, as functions to be compiled.

They take the logits as rows of one *block* each, and count tokens across the rows.
"""

from __future__ import annotations

import numpy as np

from tensorkiln import ops
from tensorkiln.frontend.tracing import Parameter, Trace, graph_of
from tensorkiln.graph import Graph, Size, Symbol, TensorType, sizes
from tensorkiln.language.options import Tensor
from tensorkiln.operators.selection import ArgTop
from tensorkiln.tensor.dtypes import DType

_NEGLIGIBLE = -80  # as an exponent; smaller weights would be subnormal, and so slow


def draw(logits: Tensor, settings: Tensor) -> tuple[Tensor, Tensor]:
    """A token from those above a floor. A running sum is slow, so its block is drawn first.

    Gives the token with the weight of all and the greatest logit, and the weight of the likelier.
    """
    scale, floor = (settings[it].astype(np.float32) for it in range(2))
    peak = logits.ravel().max()

    def weights(scores: Tensor, above: Tensor) -> Tensor:
        """Each pass works them out again, which is quicker than storing them."""
        exponents = (scores - peak) * scale
        return ops.where((scores > above) & (exponents > _NEGLIGIBLE), ops.exp(exponents), 0)

    block, total = _pick(weights(logits, floor).sum(1), settings[2])
    place, _ = _pick(weights(logits[block], floor), settings[3])
    token = block * logits.shape[1] + place
    drawn = ops.stack([it.astype(np.float64) for it in (token, total, peak)])
    return drawn, weights(logits.ravel(), logits[block, place]).sum()


def _pick(weights: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """An index, and the sum of the weights. If that is 0 or NaN, the index is 0."""
    sums = ops.cumsum(weights.astype(np.float64))
    return ((sums <= uniform * sums[-1]) & (sums < sums[-1])).sum(), sums[-1]


def top(logits: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
    """The likeliest tokens, as many as there are `places`, and their logits in blocks.

    They lie in at most as many blocks, which are those with the greatest maxima.
    """
    (blocks, size), (count,) = logits.value.shape, places.value.shape
    few = sizes.minimum(count, blocks)
    best = _greatest(logits.max(1), few)
    best = best[_greatest(-best, few)]  # in order, so that ties go to the first token
    chosen = _greatest(logits[best].ravel(), count)
    tokens, rows = best[chosen // size] * size + chosen % size, (places.shape[0] + size - 1) // size
    padding = (0, rows * size - places.shape[0])
    kept = ops.pad(logits.ravel()[tokens], padding, constant_values=-np.inf)
    return tokens, kept.reshape(rows, size)


def _greatest(x: Tensor, count: Size) -> Tensor:
    return ops.apply(ArgTop(0, descending=True, count=count), x)


def sampling_graph(name: str, block: int) -> Graph:
    function, second = {
        "draw": (draw, TensorType(DType.float64, (4,))),
        "top": (top, TensorType(DType.uint8, (Symbol("k"),))),
    }[name]
    logits = TensorType(DType.float32, (Symbol("blocks"), block))
    parameters = Parameter(logits, name="logits"), Parameter(second, name="settings")
    return graph_of(Trace(function, parameters, name))[0]

"""Random graphs of free size, made of the layers that real networks have."""

import numpy as np
from hypothesis import strategies as st
from native import graph_of, random

from tensorkiln.graph import Symbol
from tensorkiln.operators.activations import Relu, Softmax
from tensorkiln.operators.convolution import Conv, ConvTranspose
from tensorkiln.operators.elementwise import Max, Tanh
from tensorkiln.operators.indexing import Put
from tensorkiln.operators.normalization import Normalize
from tensorkiln.operators.reductions import CumSum
from tensorkiln.operators.terms import concatenate
from tensorkiln.operators.windows import MaxPool, SumPool, Window
from tensorkiln.tensor.dtypes import DType

B, N, C = Symbol("b"), Symbol("n"), 18
SAME = Window(3, 1, 1, 1, 1)


def weights(x, *shape):
    return x.writer.constant(random(shape) / np.float32(np.prod(shape[1:]) ** 0.5))


def backwards(x, axis):
    return -1 - x.writer.iota(x.shape[axis])


# Each makes a [b, C, n, n] of two others, and is smooth, so that rounding stays small.
STEPS = {
    "add": lambda a, b: a + b,
    "gate": lambda a, b: a * Tanh()(b),
    "max": lambda a, b: Max()(a, b),
    "relu": lambda a, b: Relu()(a),
    "bias": lambda a, b: a + weights(a, C, 1, 1),
    "swap": lambda a, b: a.transpose(0, 1, 3, 2),
    "flip": lambda a, b: a.flip(3),
    "shuffle": lambda a, b: a.split_axis(1, (3, 6)).transpose(0, 2, 1, 3, 4).merge_axes(1, 3),
    "regroup": lambda a, b: a.transpose(0, 2, 3, 1).reshape(a.shape),
    "shift": lambda a, b: a.pad_axis(2, 1, 0, 0.5).slice(2, 0, N),
    "halves": lambda a, b: concatenate([-a.slice(1, 11, 7), b.slice(1, 0, 11)], 1),
    "straddle": lambda a, b: concatenate([a, b], 3).slice(3, 1, N),
    "stride": lambda a, b: concatenate([a, b, a, b, a], 2).slice(2, 0, N, 5),
    "repeat": lambda a, b: a.unsqueeze(4).expand((*a.shape, 2)).merge_axes(3, 5).slice(3, 0, N),
    "gather": lambda a, b: a.gather(backwards(a, 1), 1),
    "gather last": lambda a, b: a.gather(backwards(a, 3), 3),
    "put": lambda a, b: Put("add")(a, b, backwards(a, 0)),
    "running": lambda a, b: CumSum(2)(a) / N,
    "mean": lambda a, b: a - b.mean([2, 3], keepdims=True),
    "peak": lambda a, b: a + b.max([1], keepdims=True),
    "total": lambda a, b: a + b.mean(range(4)),
    "softmax": lambda a, b: Softmax(3)(a) + b,
    "softmax channels": lambda a, b: Softmax(1)(a + b),
    "norm": lambda a, b: Normalize((1,), 0.5)(a, weights(a, C, 1, 1)),
    "instance norm": lambda a, b: Normalize((2, 3), 0.5)(a, a.coerce(1)),
    "pool": lambda a, b: MaxPool((SAME, SAME))(a),
    "blur": lambda a, b: SumPool((SAME, SAME))(a) / 9,
    "product": lambda a, b: Tanh()(a) @ b / N,
    "attend": lambda a, b: Softmax()(Tanh()(a) @ Tanh()(b).transpose(0, 1, 3, 2)) @ b,
    "linear": lambda a, b: (a.moveaxis(1, 3) @ weights(a, C, C)).moveaxis(3, 1),
    "conv": lambda a, b: Conv((SAME, SAME))(a, weights(a, C, C, 3, 3)),
    "grouped": lambda a, b: Conv((SAME, SAME), 2)(a, weights(a, C, C // 2, 3, 3)),
    "depthwise": lambda a, b: Conv((SAME, SAME), C)(a, weights(a, C, 1, 3, 3)),
    "spread": lambda a, b: ConvTranspose((SAME, SAME))(a, weights(a, C, C, 3, 3)),
    "double": lambda a, b: (a.astype(DType.float64) * 0.5).astype(a.dtype),
}
picks = st.integers(1, 3)
is_output = st.sampled_from([False] * 5 + [True])
programs = st.lists(
    st.tuples(st.sampled_from(list(STEPS)), picks, picks, is_output), min_size=2, max_size=9
)


def build(steps, shape):
    def function(x):
        terms, outputs = [x] * 3, []
        for name, first, second, is_kept in steps:
            terms.append(STEPS[name](terms[-first], terms[-second]))
            outputs += [terms[-1]] * is_kept
        return [*outputs, terms[-1]]

    return graph_of(function, random(shape), shapes=[(B, C, N, N)])

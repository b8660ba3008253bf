"""Random graphs in any element type, on tensors whose every axis has a free size of its own."""

import numpy as np
from hypothesis import strategies as st
from native import graph_of, random
from random_networks import backwards

from tensorkiln.graph import Symbol
from tensorkiln.operators.elementwise import Max, Min
from tensorkiln.operators.indexing import Put
from tensorkiln.operators.reductions import ArgExtreme, CumSum
from tensorkiln.operators.terms import concatenate
from tensorkiln.operators.windows import MaxPool, Window
from tensorkiln.tensor.dtypes import NUMBERS, DType

A, B, C = SHAPE = tuple(map(Symbol, "abc"))
SHAPES = [(2, 19, 37), (1, 1, 1), (3, 16, 4), (1, 5, 64)]


def signs(x):
    """Sums of -1, 0 and 1 are exact in any order, so no type needs a tolerance."""
    return (x > 1).astype(x.dtype) - (x < 1).astype(x.dtype)


# Each makes an [a, b, c] of two others.
STEPS = {
    "add": lambda a, b: a + b,
    "scale": lambda a, b: a * signs(b),
    "divide": lambda a, b: a / 3,
    "max": lambda a, b: Max()(a, b),
    "choose": lambda a, b: (a < b).where(a, Min()(b, 2)),
    "flip": lambda a, b: a.flip(2),
    "regroup": lambda a, b: a.transpose(2, 0, 1).reshape(SHAPE),
    "shift": lambda a, b: a.pad_axis(1, 1, 0, 7).slice(1, 0, B),
    "straddle": lambda a, b: concatenate([a, b], 2).slice(2, 1, C),
    "gather": lambda a, b: a.gather(backwards(a, 2), 2),
    "put": lambda a, b: Put("add", distinct=True)(a, b, backwards(a, 0)),
    "running": lambda a, b: CumSum(2)(signs(a)),
    "rows": lambda a, b: a + signs(b).sum([2], keepdims=True),
    "columns": lambda a, b: a + signs(b).sum([0, 1], keepdims=True),
    "peak": lambda a, b: a - b.max([1], keepdims=True),
    "position": lambda a, b: a + ArgExtreme(2)(b).astype(a.dtype),
    "pool": lambda a, b: MaxPool((Window(3, 1, 1, 1, 1),))(a),
    "products": lambda a, b: signs(signs(a) @ signs(b).transposed()) @ signs(a),
    "bytes": lambda a, b: a.astype(DType.int8).astype(a.dtype),
    "halves": lambda a, b: a.astype(DType.float16).astype(a.dtype),
}
dtypes = st.sampled_from([it for it in DType if it in NUMBERS])
picks = st.integers(1, 3)
programs = st.lists(st.tuples(st.sampled_from(list(STEPS)), picks, picks), min_size=2, max_size=8)


def sample(shape, dtype):
    return np.asarray(random(shape, DType.int8) // 8).astype(dtype.numpy)


def build(steps, dtype):
    def function(x):
        terms = [x] * 3
        for name, first, second in steps:
            terms.append(STEPS[name](terms[-first], terms[-second]))
        return terms[-1]

    return graph_of(function, sample(SHAPES[0], dtype), shapes=[SHAPE])

"""Random graphs give the same results before and after all the passes."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx_models import compile_on

from tensorkiln.graph import Graph, Symbol
from tensorkiln.operators import Writer
from tensorkiln.operators.activations import LeakyRelu, Relu
from tensorkiln.operators.elementwise import Max
from tensorkiln.operators.reductions import ArgExtreme
from tensorkiln.operators.terms import concatenate
from tensorkiln.tensor.dtypes import DType

N = Symbol("n")

# Each makes an [n, n] of two others. None may round differently when it is rewritten.
STEPS = [
    lambda a, b: a + b,
    lambda a, b: a - 0,
    lambda a, b: a * 1,
    lambda a, b: a / 4,
    lambda a, b: a * (b.coerce(2) - 3),
    lambda a, b: a + a.coerce(N),
    lambda a, b: Max()(a, b),
    lambda a, b: Relu()(a),
    lambda a, b: LeakyRelu(0.5)(a),
    lambda a, b: (a < b).where(a, 1),
    lambda a, b: a.transpose(1, 0),
    lambda a, b: a.flip(1),
    lambda a, b: a.reshape((N * N,)).reshape((N, N)),
    lambda a, b: concatenate([a, b], 0).slice(0, 1, N),
    lambda a, b: a.pad((0, 1), (0, 0), 7).slice(1, 0, N),
    lambda a, b: a.max([0], keepdims=True).expand((N, N)),
    lambda a, b: ArgExtreme(1)(a).astype(a.dtype) + b,
    lambda a, b: a.astype(DType.int8).astype(a.dtype),
    lambda a, b: a.astype(DType.float64).astype(a.dtype),
    lambda a, b: a.astype(DType.float16).astype(DType.bool).astype(a.dtype),
]
picks = st.integers(1, 4)
elements = st.sampled_from([0, -0.0, 0.4, -0.7, 1.5, 300, 1e-9, np.inf, -np.inf, np.nan])


@settings(max_examples=150)
@given(
    st.lists(st.tuples(st.sampled_from(STEPS), picks, picks, st.booleans()), max_size=12),
    st.integers(1, 3),
    st.lists(elements, min_size=9, max_size=9),
)
def test_the_passes_keep_results(steps, size, data):
    graph = Graph()
    terms = [Writer(graph).input("x", DType.float32, (N, N))] * 4
    for number, (step, first, second, is_output) in enumerate(steps):
        terms.append(step(terms[-first], terms[-second]))
        if is_output:
            graph.add_output(f"y{number}", terms[-1].value)
    graph.add_output("last", terms[-1].value)
    inputs = {"x": np.float32(data).reshape(3, 3)[:size, :size]}
    expected = compile_on(graph, "reference").run(inputs)
    np.testing.assert_equal(compile_on(graph, "lowered").run(inputs), expected)

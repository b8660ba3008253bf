"""Every operator's samples: its type rule and its decomposition must agree with its reference."""

import numpy as np
import pytest
from onnx_models import compile_on

from tensorkiln.graph import Graph, Symbol
from tensorkiln.operators import OPERATORS, Writer
from tensorkiln.operators.evaluator import Evaluator
from tensorkiln.tensor.dtypes import DType

DTYPES = [DType.float32, DType.float64, DType.float16, DType.int32, DType.uint8, DType.bool]
TOLERANCES = {"float16": 2e-3, "float32": 2e-5, "float64": 1e-12}
TESTED_THROUGH_MODELS = {"Switch", "Loop", "Fail", "Random", "NextKey", "ReadSizes", "AllReduce"}

CASES = [
    pytest.param(kind(**sample.attributes), sample, dtype, id=f"{name}-{number}-{dtype}")
    for name, kind in OPERATORS.items()
    for number, sample in enumerate(kind.samples)
    for dtype in DTYPES
    if dtype in kind.accepts
]


def arrays_for(sample, dtype):
    generator = np.random.default_rng(0)

    def draw(shape):
        if dtype.is_float:
            return generator.standard_normal(shape).astype(dtype.numpy)
        return generator.integers(max(dtype.lowest, -9), min(dtype.highest, 9) + 1, shape)

    return [
        np.asarray(draw(given), dtype.numpy) if isinstance(given, tuple) else given
        for given in sample.inputs
    ]


def graph_of(op, arrays):
    graph = Graph()
    writer = Writer(graph)
    inputs = [writer.input(f"x{n}", DType.of_result(x), x.shape) for n, x in enumerate(arrays)]
    for number, term in enumerate(writer.apply(op, *inputs)):
        graph.add_output(f"y{number}", term.value)
    return graph


def test_every_operator_has_samples():
    assert {name for name, kind in OPERATORS.items() if not kind.samples} == TESTED_THROUGH_MODELS


@pytest.mark.parametrize(("op", "sample", "dtype"), CASES)
def test_type_rule_and_decomposition(op, sample, dtype):
    arrays = arrays_for(sample, dtype)
    graph = graph_of(op, arrays)
    expected = Evaluator().run(graph, arrays, {})
    for value, array in zip(graph.outputs, expected, strict=True):
        pairs = zip(value.shape, array.shape, strict=True)
        assert all(size == actual or isinstance(size, Symbol) for size, actual in pairs)

    lowered = compile_on(graph, "lowered").run({f"x{n}": x for n, x in enumerate(arrays)})
    for got, wanted in zip(lowered.values(), expected, strict=True):
        tolerance = TOLERANCES.get(wanted.dtype.name, 0)
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype == object:
            assert got.tolist() == wanted.tolist()
            continue
        np.testing.assert_allclose(got.astype(float), wanted.astype(float), tolerance, tolerance)

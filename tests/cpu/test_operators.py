"""Every operator's samples, in every element type, against the reference."""

import numpy as np
import pytest
from native import assert_close, check, graph_of, random, run

import tensorkiln as tk
from tensorkiln.backends.cpu.backend import CpuBackend, foreign_operators
from tensorkiln.backends.cpu.target import Target
from tensorkiln.graph import Graph
from tensorkiln.operators import OPERATORS, Writer, elementwise
from tensorkiln.runtime.protocol import Options
from tensorkiln.tensor.dtypes import DType

SAMPLED = [name for name, kind in OPERATORS.items() if kind.samples]
ELEMENTWISE = [name for name in SAMPLED if issubclass(OPERATORS[name], elementwise.Elementwise)]
COMMON = [DType.float32, DType.float64, DType.float16, DType.int64, DType.uint8, DType.bool]


def all_samples(name, dtypes=COMMON):
    """One graph that applies the operator to each of its samples, and the arrays for it."""
    kind, graph, arrays = OPERATORS[name], Graph(), []
    writer = Writer(graph)
    for sample in kind.samples:
        first_is_free = bool(sample.inputs) and isinstance(sample.inputs[0], tuple)
        others_are_free = any(isinstance(given, tuple) for given in sample.inputs)
        usable = [it for it in dtypes if it in kind.accepts or not first_is_free]
        for dtype in (
            usable if others_are_free and not kind(**sample.attributes).defines else usable[:1]
        ):
            terms = []
            for given in sample.inputs:
                is_free = isinstance(given, tuple)
                arrays.append(random(given, dtype, len(arrays)) if is_free else given)
                array = arrays[-1]
                terms.append(
                    writer.input(f"x{len(arrays) - 1}", DType.of(array.dtype), array.shape)
                )
            for term in writer.apply(kind(**sample.attributes), *terms):
                graph.add_output(f"y{len(graph.outputs)}", term.value)
    return graph, arrays


@pytest.mark.parametrize("name", SAMPLED)
def test_samples(name, cpu):
    graph, arrays = all_samples(name)
    program = tk.compile(graph)
    assert_close(run(program, *arrays), run(tk.compile(graph, "reference"), *arrays))
    assert bool(program.explain().fallbacks) == (OPERATORS[name] in foreign_operators())


def edge_values(dtype):
    if not dtype.is_float:
        ends = [dtype.lowest, dtype.lowest + 1, dtype.highest - 1, dtype.highest]
        small = [
            n for n in (-65, -7, -1, 0, 1, 2, 7, 8, 31, 64) if dtype.lowest <= n <= dtype.highest
        ]
        return np.array(ends + small, dtype.numpy)
    sizes = [
        0,
        1e-42,
        6e-8,
        1e-5,
        0.5,
        1,
        1.5,
        2.5,
        3,
        9.5,
        88.5,
        255.5,
        65519,
        65520,
        3e9,
        1e19,
        3e38,
    ]
    with np.errstate(over="ignore"):
        return np.array([*sizes, *(-it for it in sizes), np.inf, -np.inf, np.nan]).astype(
            dtype.numpy
        )


@pytest.mark.parametrize("name", sorted(set(ELEMENTWISE) - {"Where", "Bitcast"}))
def test_edge_values(name, cpu):
    kind = OPERATORS[name]
    ops = [kind(to) for to in DType] if name == "Cast" else [kind()]
    arity, dtypes = kind.arity[0], [it for it in DType if it in kind.accepts]
    arrays = [
        grid.ravel() for dtype in dtypes for grid in np.meshgrid(*[edge_values(dtype)] * arity)
    ]
    graph = graph_of(
        lambda *xs: [op(*xs[n : n + arity]) for n in range(0, len(xs), arity) for op in ops],
        *arrays,
    )
    pairs = zip(*(run(tk.compile(graph, it), *arrays) for it in ("cpu", "reference")), strict=True)
    for got, expected in pairs:
        dtype = DType.of(expected.dtype)
        if not dtype.is_float or name == "Cast":
            np.testing.assert_array_equal(
                *(it.astype(dtype.widened.numpy) for it in (got, expected))
            )
        else:
            wide = got.astype(np.float64), expected.astype(np.float64)
            np.testing.assert_allclose(*wide, rtol=2.0 ** (3 - dtype.precision), atol=2e-45)


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [
        ("Exp", -87, 88),
        ("Erf", -5, 5),
        ("Tanh", -10, 10),
        ("Log", 0.01, 50),
        ("Sin", -9e3, 9e3),
        ("Cos", -9, 9),
    ],
)
def test_vector_functions_are_within_six_units_in_the_last_place(name, low, high, cpu):
    x = np.linspace(low, high, 100_003, dtype=np.float32)
    (got,) = run(tk.compile(graph_of(OPERATORS[name](), x)), x)
    exact = OPERATORS[name].function(x.astype(np.float64))
    assert np.max(np.abs(got - exact) / np.spacing(np.abs(exact).astype(np.float32))) <= 6


@pytest.mark.parametrize("name", ["Exp", "Erf", "Tanh", "Log", "Sin", "Sigmoid", "Gelu", "Relu"])
def test_a_result_does_not_depend_on_its_place_in_a_vector(name, cpu):
    values = edge_values(DType.float32)
    x = np.repeat(values[:, None], 37, 1)

    def everywhere(rows, columns):
        op = OPERATORS[name]()
        return op(rows.slice(1, 0, 35)), op(columns.slice(1, 0, 2))

    wide, narrow = run(tk.compile(graph_of(everywhere, x, x)), x, x)
    np.testing.assert_array_equal(np.hstack([wide, narrow]), np.repeat(wide[:, :1], 37, 1))


@pytest.mark.parametrize("name", ["ReduceMax", "ReduceMin", "ReduceSum", "Softmax", "ArgExtreme"])
@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf])
def test_one_odd_element_counts_wherever_it_is(name, odd, cpu):
    x = np.where(np.eye(37, dtype=bool), np.float32(odd), random((37, 37)))
    ops = [OPERATORS[name]((axis,) if name.startswith("Reduce") else axis) for axis in (0, 1)]
    check(lambda x: [op(x) for op in ops], x)


def test_long_sums_do_not_drift(cpu):
    x = np.full((3_000_001, 2), 0.1, np.float32)
    check(lambda x: (x.sum([0]), x.sum([0, 1])), x)


@pytest.mark.parametrize(
    "name", ["MatMul", "ByteMatMul", "Conv", "Softmax", "Gelu", "Cast", "Gather"]
)
def test_the_same_generators_give_aarch64_code(name):
    backend, engine = CpuBackend(Target("aarch64-unknown-linux-gnu", "neoverse-n1")), tk.Engine()
    graph, _ = all_samples(name)
    backend.add_stages(engine, Options())
    engine.run(graph)
    code = backend.build(graph, Options(), lambda *_: None).code.kernels
    assert (code[:4], code[18]) == (b"\x7fELF", 183)

"""Every operator's samples, in every element type, against the reference."""

import numpy as np
import pytest
from native import assert_close, check, graph_of, random, run
from operator_samples import ELEMENTWISE, SAMPLED, all_samples, edge_values

import tensorkiln as tk
from tensorkiln.backends.cpu.backend import CpuBackend, numpy_operators
from tensorkiln.backends.cpu.system.archives import members
from tensorkiln.operators import OPERATORS
from tensorkiln.runtime.protocol import Options
from tensorkiln.runtime.target import Target
from tensorkiln.tensor.dtypes import NUMERIC, DType


@pytest.mark.parametrize("name", SAMPLED)
def test_samples(name, cpu):
    graph, arrays = all_samples(name)
    program = tk.compile(graph)
    assert_close(run(program, *arrays), run(tk.compile(graph, "reference"), *arrays))
    assert bool(program.explain().fallbacks) == (OPERATORS[name] in numpy_operators())


@pytest.mark.parametrize("name", sorted(set(ELEMENTWISE) - {"Where", "Bitcast"}))
def test_edge_values(name, cpu):
    kind = OPERATORS[name]
    ops = [kind(to) for to in NUMERIC] if name == "Cast" else [kind()]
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


def everywhere_in(dtype):
    """Floats of every size, many of a moderate one, and those nearest to multiples of π/2."""
    rng = np.random.default_rng(0)
    bits = np.frombuffer(rng.bytes(100_000 * np.dtype(dtype).itemsize), dtype)
    spans = [np.linspace(-end, end, 50_001) for end in (1.5, 10, 110, 750)]
    quarters = np.pi / 2 * rng.integers(-(10**6), 10**6, 20_000)
    return np.concatenate([bits[np.isfinite(bits)], *spans, quarters], dtype=dtype)


def assert_within_last_places(count, got, exact):
    rounded = exact.astype(got.dtype)
    is_finite = np.isfinite(rounded)
    np.testing.assert_array_equal(got[~is_finite], rounded[~is_finite])
    assert np.max((np.abs(got - exact) / np.spacing(np.abs(rounded)))[is_finite]) <= count


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "name",
    [
        *("Exp", "Expm1", "Erf", "Log", "Log1p", "Sin", "Cos", "Tan", "Asin", "Acos", "Atan"),
        *("Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"),
    ],
)
@np.errstate(all="ignore")
def test_vector_functions_are_within_six_units_in_the_last_place(name, dtype, cpu):
    x = everywhere_in(dtype)
    (got,) = run(tk.compile(graph_of(OPERATORS[name](), x)), x)
    assert_within_last_places(6, got, OPERATORS[name].function(x.astype(np.float64)))


@np.errstate(all="ignore")
def test_powers_are_rounded_once(cpu):
    bases = everywhere_in(np.float32)[::7, None]
    powers = np.float32([0, 1, -1, 2, -3, 0.5, 2.2, -0.75, 37, 1e-45, 2**24 + 2, 1e30])
    (got,) = run(tk.compile(graph_of(OPERATORS["Pow"](), bases, powers)), bases, powers)
    assert_within_last_places(0.501, got, bases.astype(np.float64) ** powers)


@pytest.mark.parametrize("dtype", [DType.float32, DType.float64])
@np.errstate(all="ignore")
def test_half_powers_are_roots_but_for_negative_zero_and_infinity(dtype):
    x = np.concatenate([edge_values(dtype), everywhere_in(dtype.numpy)[::50]])
    powers = [0.5, -0.5, 1.5, -1.5]
    graph = graph_of(lambda x: [OPERATORS["Pow"]()(x, power) for power in powers], x)
    for got, power in zip(run(tk.compile(graph), x), powers, strict=True):
        exact = np.power(x.astype(np.longdouble), np.full(x.shape, power, np.longdouble))
        assert_within_last_places(2, got, exact)
        assert not np.signbit(got[got == 0]).any()


@np.errstate(all="ignore")
def test_remainders_and_integer_quotients_are_exact(cpu):
    a = everywhere_in(np.float32)[::7]
    b = np.random.default_rng(0).permutation(a)
    m, n = a.view(np.int32), b.view(np.int32) >> np.arange(len(b), dtype=np.int32) % 32
    arrays = a, b, m, n, m.view(np.uint32), n.view(np.uint32)

    def function(a, b, m, n, u, v):
        return OPERATORS["Rem"]()(a, b), m / n, m % n, u / v

    graph = graph_of(function, *arrays)
    got, expected = (run(tk.compile(graph, it), *arrays) for it in ("cpu", "reference"))
    np.testing.assert_equal(got, expected)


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
    "name",
    [
        *("MatMul", "ByteMatMul", "Conv", "Softmax", "Gelu", "Cast", "Gather", "MaxPool"),
        *("Unique", "NonMaxSuppression", "RegionBlend", "Interpolate", "Fourier", "Det"),
        "Threefry",
    ],
)
def test_the_same_generators_give_aarch64_code(name):
    backend, engine = CpuBackend(Target("aarch64-unknown-linux-gnu", "neoverse-n1")), tk.Engine()
    graph, _ = all_samples(name)
    backend.add_stages(engine, Options())
    engine.run(graph)
    code = backend.build(graph, Options(), lambda *_: None).code.kernels
    assert {(file[:4], file[18]) for file in members(code).values()} == {(b"\x7fELF", 183)}


def test_erf_saturates_exactly_wherever_an_element_lies(cpu):
    x = np.float32([-np.inf, -1e30, -4, 4, 1e30, np.inf, 0.3] * 5)
    program = tk.compile(
        graph_of(lambda x: [OPERATORS["Erf"]()(x), OPERATORS["Erf"]()(x.at(0, 6))], x)
    )
    got, alone = run(program, x)
    np.testing.assert_array_equal(got, np.tile([-1, -1, -1, 1, 1, 1, alone], 5))

"""Building small graphs, and holding the cpu back end against the reference."""

import numpy as np

import tensorkiln as tk
from tensorkiln.backends.cpu.backend import CpuBackend
from tensorkiln.graph import Graph
from tensorkiln.graph.sizes import fresh_symbol
from tensorkiln.operators import Writer
from tensorkiln.runtime.protocol import Options
from tensorkiln.schedule import schedule
from tensorkiln.tensor.dtypes import DType

TOLERANCES = {"bfloat16": 2e-2, "float16": 2e-3, "float32": 2e-5, "float64": 1e-12}


def graph_of(function, *arrays, shapes=None):
    """`function` takes a term for each array. `shapes` may give the arrays symbolic sizes."""
    graph = Graph()
    writer = Writer(graph)
    inputs = [
        writer.input(
            f"x{number}", DType.of_result(array), shapes[number] if shapes else array.shape
        )
        for number, array in enumerate(arrays)
    ]
    results = function(*inputs) if inputs else function(writer)
    for number, term in enumerate(results if isinstance(results, list | tuple) else [results]):
        graph.add_output(f"y{number}", term.value)
    return graph


def run(program, *arrays):
    return list(program.run({f"x{n}": array for n, array in enumerate(arrays)}).values())


def assert_close(got, expected, scale=1):
    """Floats may differ by rounding, measured against the largest finite element."""
    for have, want in zip(got, expected, strict=True):
        assert (have.dtype, have.shape) == (want.dtype, want.shape)
        if want.dtype.name not in TOLERANCES:
            np.testing.assert_array_equal(have, want)
            continue
        tolerance, wide = TOLERANCES[want.dtype.name] * scale, want.astype(np.float64)
        largest = np.abs(wide[np.isfinite(wide)]).max(initial=0)
        np.testing.assert_allclose(have.astype(np.float64), wide, 0, tolerance * largest)


def check(function, *arrays, shapes=None, **options):
    """Gives the native program, once it has matched the reference on these arrays."""
    graph = graph_of(function, *arrays, shapes=shapes)
    program = tk.compile(graph, **options)
    assert_close(run(program, *arrays), run(tk.compile(graph, "reference"), *arrays))
    return program


def checker(function, *arrays, **options):
    """Like `check` with every size free, but compiled once: gives a function of the arrays."""
    shapes = options.pop("shapes", None) or [[fresh_symbol() for _ in it.shape] for it in arrays]
    graph = graph_of(function, *arrays, shapes=shapes)
    program, reference = tk.compile(graph, **options), tk.compile(graph, "reference")
    assert not program.explain().fallbacks

    def check_on(*given):
        got = run(program, *given)
        assert_close(got, run(reference, *given))
        return got

    return check_on


def scheduled(graph, **options):
    engine = tk.Engine()
    CpuBackend().add_stages(engine, Options())
    engine.run(graph)
    return schedule(graph, **options)


def kinds(program):
    return [step.kind for step in program.explain().steps]


def random(shape, dtype=DType.float32, seed=0):
    generator = np.random.default_rng([seed, *shape])
    if dtype.is_float:
        return generator.standard_normal(shape).astype(dtype.numpy)
    low, high = max(dtype.lowest, -128), min(dtype.highest, 255)
    return np.asarray(generator.integers(low, high + 1, shape), dtype.numpy)

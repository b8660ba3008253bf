"""Every operator against the reference. Each kernel takes long to compile, so they are few."""

import numpy as np
import pytest
from native import assert_close, check, graph_of, random, run
from operator_samples import COMMON, ELEMENTWISE, SAMPLED, all_samples, edge_values

import tensorkiln as tk
from tensorkiln.backends.cpu.backend import numpy_operators
from tensorkiln.operators import OPERATORS
from tensorkiln.operators.elementwise import Bitcast, Cast, Comparison
from tensorkiln.operators.fourier import Fourier
from tensorkiln.operators.sampling import Interpolate
from tensorkiln.operators.selection import SearchSorted, Unique
from tensorkiln.operators.size_ops import NonZero
from tensorkiln.operators.strings import TextOp
from tensorkiln.schedule.standalone import own_kernels
from tensorkiln.tensor.dtypes import NUMERIC, DType

PLAIN = [OPERATORS[name] for name in ELEMENTWISE if name not in ("Where", "Cast", "Bitcast")]

# OpenCL allows its functions up to 16 units in the last place.
LAST_PLACES = 16
IN_NUMPY = {*numpy_operators(), *own_kernels.kinds, Unique} - {
    Fourier,
    NonZero,
    SearchSorted,
    Interpolate,
}


def pytest_generate_tests(metafunc):
    """With `--every 1`, all samples in many element types. Else elementwise ones come below."""
    if "sampled" in metafunc.fixturenames:
        is_full = metafunc.config.option.every == 1
        names = [it for it in SAMPLED if is_full or OPERATORS[it] not in PLAIN]
        dtypes = COMMON if is_full else [DType.float32, DType.uint8]
        metafunc.parametrize(("sampled", "dtypes"), [(it, dtypes) for it in names], ids=names)


def test_samples(sampled, dtypes, gpu):
    graph, arrays = all_samples(sampled, dtypes)
    if issubclass(OPERATORS[sampled], TextOp):
        with pytest.raises(tk.UnsupportedError, match="strings needs the cpu back end"):
            tk.compile(graph, gpu)
        return
    program = tk.compile(graph, gpu)
    assert_close(run(program, *arrays), run(tk.compile(graph, "reference"), *arrays))
    assert bool(program.explain().fallbacks) == (OPERATORS[sampled] in IN_NUMPY)


def by_row(results):
    """Row n of result n. All of them fuse into one kernel."""
    chosen, rows = results[0], results[0].positions(0)
    for number, result in enumerate(results[1:], 1):
        chosen = rows.equals(number).where(result, chosen)
    return chosen


def on_both(gpu, function, *arrays):
    graph = graph_of(function, *arrays)
    (got,), (expected,) = (run(tk.compile(graph, it), *arrays) for it in (gpu, "reference"))
    assert got.dtype == expected.dtype
    return (it.astype(DType.of(it.dtype).widened.numpy) for it in (got, expected))


@pytest.mark.parametrize("dtype", NUMERIC)
def test_edge_values(dtype, gpu):
    kinds = [kind for kind in PLAIN if dtype in kind.accepts]
    grids = np.meshgrid(*[edge_values(dtype)] * 2)
    arrays = [np.tile(grid.ravel(), (len(kinds), 1)) for grid in grids]

    def all_of_them(a, b):
        return by_row([kind()(*(a, b)[: kind.arity[0]]).astype(dtype) for kind in kinds])

    for kind, got, expected in zip(kinds, *on_both(gpu, all_of_them, *arrays), strict=True):
        if not dtype.is_float or issubclass(kind, Comparison):
            np.testing.assert_array_equal(got, expected, kind.__name__)
        else:
            places = 1 if dtype.is_half else LAST_PLACES
            tolerance = places * 2.0 ** (1 - dtype.precision)
            np.testing.assert_allclose(got, expected, tolerance, 2e-45, err_msg=kind.__name__)


@pytest.mark.parametrize("target", NUMERIC)
def test_casts_from_every_type(target, gpu):
    arrays = [np.resize(edge_values(source), (len(NUMERIC), 37)) for source in NUMERIC]
    results = on_both(gpu, lambda *xs: by_row([Cast(target)(x) for x in xs]), *arrays)
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("dtype", [DType.float16, DType.float32, DType.float64, DType.int64])
def test_constants_keep_their_bits(dtype, gpu):
    values, bits = edge_values(dtype), DType[f"uint{dtype.bits}"]

    def each_in_its_row(x):
        return Bitcast(bits)(by_row([x, *(x.writer.constant(value) for value in values)]))

    got, _ = on_both(gpu, each_in_its_row, np.zeros((1 + len(values), 1), dtype.numpy))
    np.testing.assert_array_equal(got[1:, 0], values.view(bits.numpy))


def test_a_product_and_a_sum_are_rounded_apart(gpu):
    a, b = random((1000,)), random((1000,), seed=1)
    program = tk.compile(graph_of(lambda a, b, c: a * b + c, a, b, a), gpu)
    assert not run(program, a, b, -(a * b))[0].any()


@pytest.mark.parametrize("name", ["ReduceMax", "ReduceSum", "Softmax", "ArgExtreme"])
def test_one_odd_element_counts_wherever_it_is(name, gpu):
    ops = [OPERATORS[name]((axis,) if name.startswith("Reduce") else axis) for axis in (1, 2)]
    odd = np.float32([np.nan, np.inf, -np.inf]).reshape(3, 1, 1)
    x = np.where(np.eye(70, dtype=bool), odd, random((3, 70, 70)))
    check(lambda x: [op(x) for op in ops], x, backend=gpu)

"""The kernels that select, sort and compact."""

import numpy as np
import pytest
from native import check, checker, kinds, random
from onnx_runtime import assert_agrees, node_model
from operator_samples import edge_values

import tensorkiln as tk
from tensorkiln.graph.sizes import fresh_symbol
from tensorkiln.operators.reductions import ArgSort
from tensorkiln.operators.selection import ArgTop, Unique
from tensorkiln.operators.size_ops import NonZero
from tensorkiln.tensor.dtypes import DType


def top_k(x, k, **attributes):
    return node_model("TopK", {"x": x, "k": [k]}, 2, **attributes)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8", "uint32", "uint64"])
@pytest.mark.parametrize("largest", [0, 1])
def test_any_count_with_ties_and_extremes(dtype, largest):
    x = np.random.default_rng(0).choice(edge_values(DType[dtype]), (3, 101))
    x[1], x[2] = np.sort(x[1]), np.sort(x[2])[::-1]
    source, _ = top_k(x, 1, largest=largest)
    source.graph.input[1].type.tensor_type.shape.dim[0].dim_value = 1
    native, reference = (tk.compile(source, it, cache=False) for it in ("cpu", "reference"))
    for *shape, k in (3, 101, 1), (3, 101, 6), (3, 101, 101), (1, 2, 0), (0, 4, 2), (2, 0, 0):
        feeds = {"x": x[: shape[0], : shape[1]], "k": np.array([k])}
        got, expected = native.run(feeds), reference.run(feeds)
        for name in expected:
            np.testing.assert_array_equal(got[name], expected[name], strict=True)
    assert "selection" in kinds(native)


def test_a_fixed_count_of_one_is_a_reduction():
    def extremes(x):
        return [ArgTop(axis, descending, count=1)(x) for axis in (0, 1) for descending in (0, 1)]

    x = np.random.default_rng(0).choice(edge_values(DType.float32), (9, 41))
    assert "selection" not in kinds(check(extremes, x))


def test_an_inner_axis_and_a_count_that_is_too_large():
    x = np.random.default_rng(0).integers(-20, 20, (40, 300, 3)).astype(np.float32)
    program = assert_agrees(*top_k(x, 9, axis=1, stored=["k"]))
    with pytest.raises(tk.ShapeError, match="top 9 of 8"):
        program.run({"x": x[:, :8]})


def awkward_rows(length, dtype):
    """Random, sorted either way, constant, and with the smallest keys in a few of the groups."""
    rng = np.random.default_rng(length)
    noise = rng.integers(-(2**30), 2**30, length)
    periodic = np.where(np.arange(length) % 16 < 3, -np.arange(length), noise // 4 + 2**29)
    rows = [noise, np.sort(noise), np.sort(noise)[::-1], 0 * noise, noise % 3, periodic]
    return np.array([*np.array(rows, dtype.numpy), rng.choice(edge_values(dtype), length)])


@pytest.mark.parametrize("dtype", [DType.float32, DType.int64])
def test_every_way_of_selecting(dtype, cpu):
    def top(x, like):
        return ArgTop(1, count=like.shape[0])(x)

    check_on = checker(top, awkward_rows(1, dtype), np.empty(0))
    for length in 1, 7, 31, 64, 100, 193, 700, 30011:
        for count in {1, 2, 9, length // 5, length // 3, length} & {*range(1, length + 1)}:
            check_on(awkward_rows(length, dtype), np.empty(count))


@pytest.mark.parametrize("dtype", [DType.float32, DType.float64])
def test_threads_share_a_long_row(dtype):
    def sort(x):
        return ArgSort(1, descending=True)(x), ArgTop(1, count=x.shape[1] // 3)(x)

    rows = awkward_rows(41000, dtype)
    check_on = checker(sort, rows, threads=9)
    for some in (*rows[:, None], rows[:2], rows[:, :9], rows[:0], rows[:, :0]):
        check_on(some)


@pytest.mark.parametrize("is_sorted", [False, True])
def test_unique_elements_and_slices(is_sorted):
    def unique(*tensors):
        found = (Unique(fresh_symbol(), -1, is_sorted).results(it) for it in tensors)
        return [term for results in found for term in results]

    rng = np.random.default_rng(0)
    check_on = checker(unique, random((1,)), random((1, 1, 1), DType.int8))
    for length in 0, 1, 2, 37, 1000:
        slices = rng.integers(-1, 2, (2, 2, length), np.int8)
        check_on(rng.choice(edge_values(DType.float32), length), slices)


def test_nonzero_across_blocks_and_rows(cpu):
    def find(x):
        return [NonZero(fresh_symbol())(it) for it in (x, x.merge_axes(0, 3) > 0)]

    check_on = checker(find, random((1, 1, 1)), threads=3)
    for shape in (
        (0, 3, 2),
        (2, 0, 5),
        (1, 1, 1),
        (3, 5, 7),
        (2, 64, 64),
        (9, 3001, 3),
        (1, 2, 9000),
    ):
        for threshold in -9, 0, 3, 9:
            x = random(shape)
            check_on(np.where(x > threshold, x, np.float32(-0.0)))

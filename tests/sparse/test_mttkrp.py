import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from splatt_cases import (
    FOLDER,
    MATH_CASES,
    mathematics,
    plain_mttkrp,
    random_factors,
    random_tensor,
)

import tensorkiln as tk
from tensorkiln.tensor.dtypes import DType
from tensorkiln.tensor.sparse import kernel_cache


@pytest.mark.parametrize("name", MATH_CASES)
def test_it_matches_splatt(name):
    tensor, case = tk.sparse.load(FOLDER / f"{name}.bin"), mathematics(name)
    for mode, expected in enumerate(case["mttkrp"]):
        result = tk.sparse.mttkrp(tensor, case["factors"], mode)
        np.testing.assert_allclose(result, expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    ("shape", "nnz", "rank", "dtype"),
    [
        ((40,), 100, 3, np.float64),
        ((30, 20), 200, 1, np.float64),
        ((30, 20), 200, 1, np.float32),
        ((3, 5000, 40), 70_000, 16, np.float64),  # rows that span several tasks
        ((3, 5000, 40), 2**15, 17, np.float32),
        ((9, 100_000, 7), 300, 70, np.float64),
        ((9, 8, 7, 6), 500, 150, np.float32),
        ((3,) * 8, 400, 2, np.float64),
        ((4, 5), 0, 3, np.float64),
    ],
)
def test_it_matches_numpy(shape, nnz, rank, dtype):
    tensor, factors = random_tensor(shape, nnz), random_factors(shape, rank, dtype)
    for mode in range(len(shape)):
        result, expected = (
            tk.sparse.mttkrp(tensor, factors, mode),
            plain_mttkrp(tensor, factors, mode),
        )
        assert result.dtype == dtype
        tolerance = 200 * np.finfo(dtype).eps * np.abs(expected).max()
        np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance)


def test_a_long_row_does_not_drift():
    count = 1_000_000
    indices = [np.zeros(count, int), np.arange(count) // 1000, np.arange(count) % 1000]
    tensor = tk.sparse.SparseTensor(indices, np.full(count, 0.1, np.float32))
    factors = [np.ones((size, 3), np.float32) for size in tensor.shape]
    np.testing.assert_allclose(tk.sparse.mttkrp(tensor, factors, 0), [[1e5] * 3], rtol=5e-6)


def test_neither_threads_nor_other_callers_change_a_bit_of_the_result():
    shape = (50, 3000, 400)
    tensor, factors = random_tensor(shape, 100_000), random_factors(shape, 16)
    alone = tk.sparse.mttkrp(random_tensor(shape, 100_000), factors, 0, threads=1)
    with ThreadPoolExecutor(3) as callers:
        for result in callers.map(lambda n: tk.sparse.mttkrp(tensor, factors, 0, n), [3, 2] * 3):
            np.testing.assert_array_equal(result, alone)
    assert "tensorkiln-2" in [thread.name for thread in threading.enumerate()]


def test_factors_may_have_any_strides_and_the_modes_own_is_not_read():
    tensor, (_, b, c) = random_tensor((5, 6, 7), 50), random_factors((5, 6, 7), 3)
    expected = plain_mttkrp(tensor, [np.zeros((5, 3)), b, c], 0)
    for factors in ([None, np.asfortranarray(b), c.astype(">f8")], ["", b.tolist(), c[::-1][::-1]]):
        np.testing.assert_allclose(tk.sparse.mttkrp(tensor, factors, -3), expected, atol=1e-12)


def test_nan_reaches_only_the_rows_whose_entries_meet_it():
    tensor = tk.sparse.SparseTensor([[0, 1], [0, 1]], [1, 2], (3, 3))
    result = tk.sparse.mttkrp(tensor, [None, [[np.nan], [3], [np.inf]]], 0)
    np.testing.assert_array_equal(result, [[np.nan], [6], [0]])


def test_the_compressed_form_is_kept():
    tensor, factors = random_tensor((5, 6), 20), random_factors((5, 6), 3)
    tk.sparse.mttkrp(tensor, factors, 0)
    form = kernel_cache(tensor)[DType.float64]
    tk.sparse.mttkrp(tensor, random_factors((5, 6), 1), 1)
    assert kernel_cache(tensor)[DType.float64] is form


A, B = np.ones((5, 3)), np.ones((6, 3))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([A], 0), "each of 2 modes, not 1"),
        ((None, 0), "list of matrices"),
        (([A, B[:5]], 0), r"factors\[1\] must have shape \(6, 3\), not \(5, 3\)"),
        (([A, B[:, 0]], 0), r"must have shape \(6, rank\)"),
        (([A, B[:, :0]], 0), "number of columns"),
        (([A, B * 1j], 0), "real numbers"),
        (([A, [[1], [1, 2]]], 0), "different lengths"),
        (([A, B], 2), "mode must be"),
        (([A, B], None), "mode must be"),
        (([A, B], 0, 0), "threads must be"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(tk.Error, match=message):
        tk.sparse.mttkrp(random_tensor((5, 6), 20), *arguments)


def test_a_result_beyond_memory_is_refused():
    tensor = tk.sparse.SparseTensor([[2**61], [0]], [1])
    with pytest.raises(tk.LimitError, match="mode 0 has size"):
        tk.sparse.mttkrp(tensor, [None, [[1.0]]], 0)

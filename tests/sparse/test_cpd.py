import ctypes
import functools
import platform

import numpy as np
import pytest
from splatt_cases import CPD_CASES, FOLDER, mathematics, random_factors, random_tensor

import tensorkiln as tk
from tensorkiln.backends.cpu.target import host_target
from tensorkiln.tensor.sparse import kernel_cache


def dense_model(weights, factors):
    outer = functools.partial(functools.reduce, np.multiply.outer)
    return sum(weight * outer(it[:, r] for it in factors) for r, weight in enumerate(weights))


def true_fit(tensor, result):
    dense = tensor.to_scipy().toarray()
    error = dense - dense_model(result.weights.astype(float), result.factors)
    return 1 - np.linalg.norm(error) / np.linalg.norm(dense)


@pytest.mark.parametrize("name", CPD_CASES)
def test_each_iteration_and_the_stopping_rule_match_splatt(name):
    tensor, case = tk.sparse.load(FOLDER / f"{name}.bin"), mathematics(name)
    result = tk.sparse.cpd(tensor, case["rank"], case["factors"], max_iters=10, tol=0)
    np.testing.assert_allclose(result.fits, case["fit_after"], rtol=0, atol=1e-8)
    np.testing.assert_allclose(result.weights, case["lambda_after_10"], rtol=1e-7)
    for factor, expected in zip(result.factors, case["factors_after_10"], strict=True):
        np.testing.assert_allclose(factor, expected, rtol=0, atol=1e-7)
    stopped = tk.sparse.cpd(tensor, case["rank"], case["factors"])
    assert stopped.iterations == case["default_stop"]["iterations"]
    assert stopped.fit == pytest.approx(case["default_stop"]["fit"], abs=1e-8)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="SPLATT started from glibc's rand")
def test_from_splatts_initial_factors_the_files_match_splatts(tmp_path):
    libc, tensor = ctypes.CDLL(None), tk.sparse.load(FOLDER / "m3_i4_v4.bin")
    libc.srand(1)
    drawn = [3 * libc.rand() / (2**31 - 1) * (libc.rand() % 2 * 2 - 1) for _ in range(57 * 3)]
    init = np.split(np.reshape(drawn, (-1, 3)), [17, 26])
    paths = tk.sparse.save_factors(tk.sparse.cpd(tensor, 3, init, max_iters=5), f"{tmp_path}/")
    expected = sorted((FOLDER / "cpd_output").iterdir())
    assert [(it.name, it.read_text()) for it in paths] == [
        (it.name, it.read_text()) for it in expected
    ]


@pytest.mark.parametrize(
    ("shape", "nnz", "rank", "dtype", "tolerance"),
    [
        ((6, 5, 4), 300, 3, np.float64, 1e-10),  # mostly duplicates
        ((3000, 9, 8), 9000, 10, np.float64, 1e-10),
        ((3000, 9, 8), 9000, 10, np.float32, 1e-4),
        ((90, 80, 7), 4000, 70, np.float64, 1e-10),
        ((20, 30), 100, 1, np.float64, 1e-10),
        ((3, 2, 2), 30, 10, np.float64, 1e-6),  # the normal equations are singular
        ((3, 2, 2), 30, 10, np.float32, 2e-3),
        ((9,), 5, 2, np.float64, 1e-6),
    ],
)
def test_the_fit_is_that_of_the_result_and_never_falls(shape, nnz, rank, dtype, tolerance):
    tensor = random_tensor(shape, nnz)
    result = tk.sparse.cpd(tensor, rank, max_iters=6, dtype=dtype)
    assert result.fit == pytest.approx(true_fit(tensor, result), abs=tolerance)
    assert (np.diff(result.fits) > -tolerance).all()
    for factor in result.factors:
        assert factor.dtype == dtype
        np.testing.assert_allclose(np.linalg.norm(factor, axis=0), 1, rtol=1e-5)


@pytest.mark.skipif(not host_target().has_avx512, reason="the lesser processors are x86-64")
@pytest.mark.parametrize("cpu", ["haswell", "x86-64"])
def test_lesser_processors_agree(cpu, monkeypatch):
    expected = tk.sparse.cpd(random_tensor((60, 50, 40), 2000), 19, max_iters=3)
    monkeypatch.setenv("TENSORKILN_CPU", cpu)
    result = tk.sparse.cpd(random_tensor((60, 50, 40), 2000), 19, max_iters=3)
    np.testing.assert_allclose(result.fits, expected.fits, rtol=1e-10)


def test_float32_copes_with_many_long_modes():
    tensor = random_tensor((3000,) * 7, 4000)
    single, double = (tk.sparse.cpd(tensor, 2, max_iters=3, dtype=it) for it in ("f4", "f8"))
    np.testing.assert_allclose(single.weights, double.weights, rtol=1e-2)


def test_a_tensor_of_low_rank_is_recovered():
    factors = random_factors((8, 9, 10), 3)
    dense = dense_model([5, 3, 2], factors)
    tensor = tk.sparse.SparseTensor(dense.nonzero(), dense[dense.nonzero()])
    result = tk.sparse.cpd(tensor, 3, list(map(np.sign, factors)), max_iters=200, tol=1e-12)
    assert 1 - 1e-6 < result.fit <= 1
    np.testing.assert_allclose(dense_model(result.weights, result.factors), dense, atol=1e-4)


def test_the_seed_decides_and_the_threads_do_not():
    tensor = random_tensor((3000, 500, 40), 40_000)
    first, same, other, fresh, fresher = (
        tk.sparse.cpd(tensor, 10, max_iters=2, seed=seed, threads=threads)
        for seed, threads in [(1, 1), (1, 3), (2, 1), (None, 1), (None, 1)]
    )
    np.testing.assert_array_equal(first.factors[0], same.factors[0])
    assert len({first.fit, other.fit, fresh.fit, fresher.fit}) == 4


def test_progress_is_called_on_each_iteration_and_a_result_can_be_resumed():
    tensor, seen = random_tensor((20, 30, 10), 500), []
    whole = tk.sparse.cpd(tensor, 3, max_iters=6, tol=0, progress=seen.append)
    assert [(it.number, it.fit) for it in seen] == list(enumerate(whole.fits, 1))
    assert sum(it.change for it in seen) == pytest.approx(whole.fit)
    half = tk.sparse.cpd(tensor, 3, max_iters=3, tol=0)
    assert tk.sparse.cpd(tensor, 3, half, max_iters=3, tol=0).fit == pytest.approx(whole.fit)


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        ([1, 2], {"rank": 0}, "rank must be"),
        ([1, 2], {"rank": 10**9}, "rank must be"),
        ([1, 2], {"max_iters": 0}, "max_iters must be"),
        ([1, 2], {"tol": float("nan")}, "tol must be"),
        ([1, 2], {"seed": -1}, "seed must be"),
        ([1, 2], {"dtype": "nonsense"}, "dtype must be"),
        ([1, 2], {"progress": True}, "progress must be"),
        ([1, 2], {"grid": (2, 1)}, "product is 1"),
        ([1, 2], {"init": [[[1, 1]], [[1, 1]]]}, "init has 2 columns, and the rank is 1"),
        ([1, 2], {"init": "random"}, "list of matrices, not a str"),
        ([1, 2], {"init": [[[1]], [[np.nan]]]}, "NaN or infinite"),
        ([1, 2], {"init": [[[1]], [[1e200]]]}, "overflow"),
        ([1, np.nan], {}, "NaN, infinite"),
        ([1, 1e39], {"dtype": np.float32}, "too large for float32"),
        ([1e-30, 0], {"dtype": np.float32}, "vanish in float32"),
        ([1, 2], {"init": [[[1]], [[0]]]}, "vanish"),
        ([1, -1], {}, "norm is zero"),
        ([], {}, "no entries"),
    ],
)
def test_what_cannot_be_factored_is_refused(values, options, message):
    tensor = tk.sparse.SparseTensor(np.zeros((2, len(values)), int), values, (1, 1))
    with pytest.raises(tk.Error, match=message):
        tk.sparse.cpd(tensor, **{"rank": 1} | options)


def test_factors_beyond_memory_are_refused_before_any_work():
    tensor = tk.sparse.load(FOLDER / "m5_i8_v8.bin")
    with pytest.raises(tk.LimitError, match="mode 1 has size 1,288,490,188,800"):
        tk.sparse.cpd(tensor, 100)
    assert not kernel_cache(tensor)

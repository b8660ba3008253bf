import numpy as np
import pytest
from long_sums import SUMS, assert_does_not_drift

import tensorkiln as tk


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", SUMS)
def test_a_long_sum_does_not_drift(name, dtype):
    assert_does_not_drift(name, dtype)


@pytest.mark.parametrize("name", SUMS)
def test_a_long_sum_does_not_drift_on_the_reference(name):
    assert_does_not_drift(name, np.float32, backend="reference")


def test_a_deep_product_is_the_same_with_any_threads(cpu):
    x = np.random.default_rng(0).random((50_001, 40), np.float32)
    alone, shared = (tk.jit(lambda x: x.T @ x, free={"x": 0}, threads=n)(x) for n in (1, 5))
    np.testing.assert_array_equal(alone, shared)
    np.testing.assert_allclose(alone, x.T.astype(float) @ x, rtol=3e-7)


@pytest.mark.parametrize("odd", [np.inf, -np.inf, np.nan])
def test_compensation_keeps_nan_and_infinity(odd):
    x = np.ones((20_000, 8), np.float32)
    x[3] = odd
    for total in tk.jit(lambda x: (x.T @ tk.ops.ones_like(x), x.sum(0), x.sum()))(x):
        np.testing.assert_array_equal(total, odd)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.sqrt((x * x).sum()),
        lambda x: x.max(0) + 1,
        lambda x: x[::-1, 1].min(),
        lambda x: x[:, 0][(x[:, 1] > 0.5).astype(np.int64) - 1].sum(),
    ],
    ids=["all", "columns", "strided", "gathered"],
)
def test_threads_share_a_reduction_to_a_few_elements(function):
    alone, shared = (tk.jit(function, free={"x": 0}, threads=n) for n in (1, 5))
    for length in 1, 70_001, 300_007:
        x = np.random.default_rng(0).random((length, 3), np.float32)
        x[-1] = 1000, -1, 2  # the last terms belong to no part
        np.testing.assert_array_equal(alone(x), shared(x))
        np.testing.assert_allclose(alone(x), function(x.astype(float)), rtol=1e-6)
    assert len(alone.program(x).explain().steps) > 1

"""Checking traced functions against NumPy, and their gradients against finite differences."""

import numpy as np

import tensorkiln as tk

TOLERANCES = {"float16": 4e-3, "float32": 2e-5, "float64": 1e-11}


def normal(*shape, dtype=np.float64, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def assert_same(got, wanted, note=""):
    wanted = np.asarray(wanted)
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), note
    if tolerance := TOLERANCES.get(wanted.dtype.name):
        np.testing.assert_allclose(got, wanted, tolerance, tolerance, err_msg=note)
    else:
        np.testing.assert_array_equal(got, wanted, err_msg=note)


def assert_like_numpy(function, *arguments, **options):
    """The function gives a dict of results, so that one compile serves many cases."""
    with np.errstate(all="ignore"):
        wanted = function(*arguments)
    got = tk.jit(function, **options)(*arguments)
    assert list(got) == list(wanted)
    for name in wanted:
        assert_same(got[name], wanted[name], str(name))


def assert_gradients_right(function, *arguments, backend="reference", tolerance=2e-6, **options):
    """Compares slopes along two random directions for each argument."""
    positions = tuple(range(len(arguments)))
    value_of = tk.jit(function, backend="reference")
    both = tk.jit(tk.value_and_grad(function, positions), backend=backend, **options)
    value, gradients = both(*arguments)
    np.testing.assert_allclose(value, value_of(*arguments), 1e-10, 1e-10)
    for position, (x, gradient) in enumerate(zip(arguments, gradients, strict=True)):
        assert (gradient.dtype, gradient.shape) == (x.dtype, x.shape)
        assert np.isfinite(gradient).all()
        for seed in 1, 2:
            step = 1e-6 * normal(*x.shape, seed=seed + 10 * position)
            ahead, behind = (
                value_of(*arguments[:position], x + it, *arguments[position + 1 :])
                for it in (step, -step)
            )
            slope = (ahead - behind) / 2e-6
            np.testing.assert_allclose((gradient * step).sum() / 1e-6, slope, tolerance, tolerance)

"""Gradients of products and convolutions whose operands are not finite in masked positions."""

import numpy as np
import pytest
from nnc_files import as_ccv_sees
from traced import normal

import tensorkiln as tk

ops = tk.ops

# A function, and its operands' shapes.
PRODUCTS = {
    "matrices": (np.matmul, (9, 37), (37, 70)),
    "batches": (np.matmul, (2, 5, 19), (2, 19, 21)),
    "a vector": (lambda x, w: (x @ w[:, 1])[:, None] * (x[1] @ w), (5, 7), (7, 3)),
    "one row": (lambda x, w: np.concatenate([x[:1] @ w, x[1:] @ w]), (3, 7), (7, 5)),
    "einsum": (lambda x, w: np.einsum("bij,kj->bik", x, w), (2, 5, 6), (7, 6)),
    "conv": (lambda x, w: ops.conv(x, w, padding=1), (2, 17, 6, 7), (18, 17, 3, 3)),
    "few channels": (lambda x, w: ops.conv(x, w, padding=1), (1, 3, 6, 7), (4, 3, 3, 3)),
    "strided": (lambda x, w: ops.conv(x, w, stride=2, groups=2), (2, 4, 7, 9), (6, 2, 3, 3)),
    "depthwise": (lambda x, w: ops.conv(x, w, padding=1, groups=5), (2, 5, 6, 7), (5, 1, 3, 3)),
    "transposed": (lambda x, w: ops.conv_transpose(x, w, stride=2), (2, 3, 4), (3, 4, 3)),
}


def case(name):
    """The gradient function, operands that are not all finite, and the expected gradients."""
    product, *shapes = PRODUCTS[name]
    clean = [normal(*shape, dtype=np.float32) / 4 for shape in shapes]
    spoilt = [x.copy() for x in clean]
    spoilt[0].flat[0], spoilt[1].flat[0] = np.nan, -np.inf
    with np.errstate(invalid="ignore"):
        counts = np.isfinite(product(*spoilt))
    assert counts.any()
    gradients = tk.grad(lambda x, w: np.where(counts, product(x, w) ** 2, 0).sum(), (0, 1))
    return gradients, spoilt, tk.jit(gradients, backend="reference")(*clean)


def assert_all_close(found, wanted):
    for one, other in zip(found, wanted, strict=True):
        np.testing.assert_allclose(one, other, 1e-4, 1e-4)


@pytest.mark.parametrize("name", PRODUCTS)
def test_masked_elements_do_not_affect_the_gradient(name, backend):
    gradients, spoilt, wanted = case(name)
    assert_all_close(tk.jit(gradients, backend=backend)(*spoilt), wanted)


@pytest.mark.parametrize("name", ["matrices", "conv", "depthwise"])
def test_on_a_gpu(name, gpu):
    gradients, spoilt, wanted = case(name)
    assert_all_close(tk.jit(gradients, backend=gpu)(*spoilt), wanted)


@pytest.mark.parametrize("name", ["matrices", "conv", "depthwise"])
def test_with_constant_weights_and_a_free_batch(name):
    gradients, (x, w), wanted = case(name)
    assert_all_close(tk.jit(lambda x: gradients(x, w), free={"x": 0})(x), wanted)


def test_in_the_second_order(backend):
    def curvature(x, w):
        slope = tk.grad(lambda w: (np.tanh(x @ w) @ w)[1:].sum())
        return tk.grad(lambda w: (slope(w) ** 2).sum())(w)

    x, w = normal(4, 5), normal(5, 5)
    wanted = tk.jit(curvature, backend="reference")(x, w)
    x[0, 2] = np.nan
    assert_all_close(tk.jit(curvature, backend=backend)(x, w), wanted)


def test_unmasked_infinities_and_nans_propagate(backend, tmp_path):
    pick = np.random.default_rng(0).choice
    elements = np.float32([0, 0, 0, 0, 1, -2, 3, np.inf, -np.inf, np.nan])
    x, upstream = pick(elements, (3, 20)), pick(elements, (3, 19))
    with np.errstate(invalid="ignore"):
        a, b = x[:, :, None], upstream[:, None]
        wanted = np.where((a == 0) | (b == 0), 0, a * b).sum(0)
    gradient = tk.grad(lambda w, x, upstream: (x @ w * upstream).sum())
    arguments = {"w": np.ones((20, 19), np.float32), "x": x, "upstream": upstream}
    found = tk.jit(gradient, backend=backend)(*arguments.values())
    np.testing.assert_array_equal(found, wanted)

    tk.save(tk.jit(gradient).graph(*arguments.values()), tmp_path / "a.sqlite3", strict_nnc=True)
    stored = tk.load(as_ccv_sees(tmp_path / "a.sqlite3"), ["output"])
    read = {it.name: arguments[it.name] for it in stored.inputs}
    (found,) = tk.compile(stored, backend).run(read).values()
    np.testing.assert_array_equal(
        np.nan_to_num(found, posinf=0, neginf=0), np.nan_to_num(wanted, posinf=0, neginf=0)
    )
    np.testing.assert_array_equal(np.isfinite(found), np.isfinite(wanted))


def test_absorbing_costs_no_kernel():
    def gradients(product):
        return lambda g, x, w: (np.maximum(product(g, w.T), 0), w - product(x.T, g))

    arguments = normal(8, 6), normal(8, 7), normal(7, 6)
    plain, absorbing = (
        len(tk.jit(gradients(it)).program(*arguments).explain().steps)
        for it in (np.matmul, lambda a, b: ops.apply("AbsorbingMatMul", a, b))
    )
    assert absorbing == plain

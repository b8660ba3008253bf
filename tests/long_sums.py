"""Sums of equal terms, which drift the most, since every addition rounds the same way."""

import numpy as np

import tensorkiln as tk

TERM = 0.1


def _filtered(groups):
    """A convolution whose one window covers the whole input."""

    def function(x):
        weights = tk.ops.ones((2 * groups, 16 // groups, len(x)), x.dtype)
        return tk.ops.conv(x.T[None], weights, groups=groups)

    return function


def _weight_gradient(x):
    return tk.grad(lambda w: (x @ w).sum())(np.ones((x.shape[1], 8), x.dtype))


def _attention(x):
    return tk.ops.softmax(x[:6] @ x.T) @ x * len(x)


# Each adds up `len(x)` times the term, times the factor.
SUMS = {
    "product": (lambda x: x.T @ tk.ops.ones_like(x), 1),
    "constant weights": (lambda x: x.T @ np.ones((len(x), 8), x.dtype), 1),
    "vector": (lambda x: x[:, 0] @ tk.ops.ones_like(x), 1),
    "columns": (lambda x: x.sum(0), 1),
    "all": (lambda x: x.sum(), 16),
    "weight gradient": (_weight_gradient, 1),
    "attention": (_attention, 1),
    "convolution": (_filtered(1), 16),
    "depthwise": (_filtered(16), 1),
}


def assert_does_not_drift(name, dtype, **options):
    (function, factor), x = SUMS[name], np.full((200_003, 16), TERM, dtype)
    got = tk.jit(function, **options)(x)
    exact = float(x[0, 0]) * len(x) * factor
    np.testing.assert_allclose(got, exact, rtol=50 * np.finfo(dtype).eps)

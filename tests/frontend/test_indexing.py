import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices
from traced import assert_like_numpy, assert_same, normal

import tensorkiln as tk

X = normal(4, 5, 6)
ROWS, COLUMNS = np.array([[3], [-1]]), np.array([0, 4, 2], np.uint8)
FREE = {"x": (0, 1, 2)}


def keys(rows, columns, mask):
    s = np.s_
    return [
        *(s[1], s[-1, ::-2], s[..., None, 2:100], s[5:1], s[:, -9:3, 4:0:-3], s[()]),
        *(s[rows], s[:, columns], s[rows, columns], s[rows, :, columns], s[:, rows, columns]),
        *(s[1, :, columns], s[:, 1, columns], s[rows, None, columns], s[rows, ..., columns]),
        *(s[:, rows, ..., columns], s[[0, 0, 2]], s[[]], s[mask], s[mask, 1], s[:, mask[0], 2:]),
        *(s[1:3, rows, ::-2], s[..., columns], s[:, 1, 1:], s[rows, 1:, 2], s[..., 1:, :]),
    ]


@pytest.mark.parametrize("free", [None, FREE])
@pytest.mark.parametrize("traced", [True, False])
def test_reading(free, traced, backend):
    def pick(x, *given):
        return dict(enumerate(x[key] for key in keys(*given or (ROWS, COLUMNS, X[..., 0] > 0))))

    given = (ROWS, COLUMNS, X[..., 0] > 0) if traced else ()
    assert_like_numpy(pick, X, *given, backend=backend, free=free)


@settings(max_examples=60)
@given(basic_indices(X.shape, allow_newaxis=True), st.sampled_from([None, FREE]))
def test_any_basic_index(key, free):
    assert_same(tk.jit(lambda x: x[key], backend="reference", free=free)(X), X[key])


def test_writing(backend):
    def changed(x, *given):
        return [(x.at[key].set(2), x.at[key].add(x[key])) for key in keys(*given)]

    given = (ROWS, COLUMNS, X[..., 0] > 0)
    for key, results in zip(keys(*given), tk.jit(changed, backend=backend)(X, *given), strict=True):
        replaced, added = X.copy(), X.copy()
        replaced[key] = 2
        np.add.at(added, key, X[key])
        assert_same(results[0], replaced)
        assert_same(results[1], added)


def test_filling_under_a_mask_is_one_kernel():
    fill = tk.jit(lambda x, mask: x.at[mask].set(0), free={"x": 0, "mask": 0})
    assert_same(fill(X, X < 0), np.maximum(X, 0))
    assert len(fill.program(X, X < 0).explain().steps) == 1
    with pytest.raises(tk.ShapeError, match="a mask of size 1 does not fit"):
        fill(X, X[:1] < 0)


def test_bounds_from_data(backend):
    window = tk.jit(lambda x, start, count: x[start : start + count].sum(0), backend=backend)
    for start, count in (1, 2), (-3, 1), (3, 9), (7, 1):
        assert_same(window(X, start, count), X[start : start + count].sum(0))


@pytest.mark.parametrize(
    ("key", "complaint"),
    [
        (4, "index 4 is out of range for an axis of size 4"),
        ((0, 0, 0, 0), "too few axes"),
        (np.array([0.5]), "must be an integer"),
        (np.ones(3, bool), "a mask of size 3 does not fit"),
        (np.array([9]), "index 9 is out of range"),
        (np.array([2**64 - 1], np.uint64), "out of range"),
        (slice(None, None, 0), "step cannot be 0"),
    ],
)
@pytest.mark.parametrize("free", [None, FREE])
def test_a_bad_index_names_its_line(key, complaint, free):
    with pytest.raises(tk.Error, match=rf"test_indexing.py:\d+ `tk.jit\(lambda x: x.*{complaint}"):
        tk.jit(lambda x: x[key], free=free)(X)

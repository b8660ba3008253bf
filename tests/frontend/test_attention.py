"""`tk.ops.attention` and `rms_norm`, against their formulas."""

import numpy as np
import pytest
from traced import assert_gradients_right, normal

import tensorkiln as tk

QUERY = normal(2, 4, 3, 8).astype(np.float32)
KEYS, VALUES = normal(2, 2, 9, 8, seed=1), normal(2, 2, 9, 5, seed=2)
BIAS = normal(4, 1, 9, seed=3)


def query_by_query(query, keys, values, lengths, causal=False, window=99, scale=8**-0.5, bias=0):
    result = np.zeros((*query.shape[:3], values.shape[3]))
    bias = np.broadcast_to(bias, (*query.shape[:3], keys.shape[2]))
    for batch, head, at in np.ndindex(query.shape[:3]):
        length = np.broadcast_to(lengths, len(query))[batch]
        place = length - query.shape[2] + at
        seen = [n for n in range(length) if abs(n - place) < window and (n <= place or not causal)]
        scores = keys[batch, head // 2, seen] @ query[batch, head, at] * scale
        weights = np.exp(scores + bias[batch, head, at, seen])
        result[batch, head, at] = weights / weights.sum() @ values[batch, head // 2, seen]
    return result


def cache_of(x, lengths, dtype=np.float16):
    is_filled = np.arange(x.shape[2])[:, None] < np.reshape(lengths, (-1, 1, 1, 1))
    return np.where(is_filled, x, np.nan).astype(dtype)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True},
        {"window": 2, "scale": 0.1},
        {"causal": True, "window": 3, "bias": BIAS},
    ],
)
@pytest.mark.parametrize("lengths", [None, 6, 0, np.array([1, 8], np.int32)])
def test_options(options, lengths):
    filled = 9 if lengths is None else lengths
    operands = QUERY, cache_of(KEYS, filled), cache_of(VALUES, filled)
    got = tk.ops.attention(*operands, length=lengths, **options)
    assert got.dtype == np.float32
    np.testing.assert_allclose(got, query_by_query(*operands, filled, **options), atol=1e-5)


@pytest.mark.parametrize("lengths", [[5, 9, 0], [[2, 9], [0, 4]]], ids=["one", "each"])
def test_a_traced_length(lengths):
    @tk.jit(free={"query": {2: "tokens"}})
    def attend(query, keys, values, length):
        return tk.ops.attention(query, keys, values, causal=True, length=length, bias=BIAS)

    for length in map(np.array, lengths):
        for query in QUERY, QUERY[:, :, :1]:
            operands = query, cache_of(KEYS, length), cache_of(VALUES, length), length
            expected = query_by_query(*operands, causal=True, bias=BIAS)
            np.testing.assert_allclose(attend(*operands), expected, atol=1e-5)
    for wrong, message in (10, "length is 10, but there are 9 keys"), (-1, "length cannot be -1"):
        with pytest.raises(tk.ShapeError, match=message):
            attend(*operands[:3], np.full_like(length, wrong))


def test_gradients_ignore_the_rows_that_are_not_filled():
    lengths = np.array([2, 6])

    def loss(query, keys, values):
        return tk.ops.sin(tk.ops.attention(query, keys, values, causal=True, length=lengths)).sum()

    clean = QUERY.astype(np.float64), KEYS, VALUES
    assert_gradients_right(loss, *clean)
    junk = clean[0], *(cache_of(x, lengths, np.float64) for x in clean[1:])
    gradients = tk.grad(loss, (0, 1, 2))
    for got, expected in zip(gradients(*junk), gradients(*clean), strict=True):
        np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"query": QUERY[0]}, "the query must have rank 4"),
        ({"keys": KEYS[0, 0]}, "the keys must have rank 4"),
        ({"query": QUERY[:, :3]}, "3 heads do not divide into 2 groups"),
        ({"query": QUERY[:1]}, "the query has a batch of 1, the keys of 2"),
        ({"keys": KEYS[..., :7]}, "head size of 8, the keys of 7"),
        ({"values": VALUES[:, :, :8], "length": 3}, "length of 9, but the values a length of 8"),
        ({"length": 2.0}, "length must be an integer"),
        ({"length": [1, 2, 3]}, "sizes 3 and 2 do not broadcast"),
        ({"length": [[1], [2]]}, "one for each sequence"),
        ({"length": 10}, "length is 10, but there are 9 keys"),
        ({"scale": "a"}, "scale must be a number"),
        ({"window": 0}, "window must be at least 1"),
        ({"bias": BIAS > 0}, "cannot be bool"),
        ({"bias": BIAS[..., :5], "length": 5}, "sizes 5 and 9 do not broadcast"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises(tk.Error, match=message):
        tk.ops.attention(**{"query": QUERY, "keys": KEYS, "values": VALUES} | changes)


def test_rms_norm():
    scale = normal(8).astype(np.float32)
    expected = QUERY / np.sqrt((QUERY**2).mean(-1, keepdims=True) + 0.5) * scale
    np.testing.assert_allclose(tk.ops.rms_norm(QUERY, scale, epsilon=0.5), expected, 1e-5)

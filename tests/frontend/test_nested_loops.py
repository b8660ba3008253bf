"""Nested loops whose state starts as a Python number: their types, and their count of traces."""

import numpy as np
import pytest

import tensorkiln as tk


def summed(term, start=0):
    """`term(total)`, added to the total twice."""
    return tk.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] + term(s[1])), (0, start))[1]


@pytest.mark.parametrize(
    "innermost", [lambda x, outer: x, lambda x, outer: x + outer], ids=["own", "the outer state"]
)
def test_traces_do_not_double_with_each_level(innermost):
    traces = []

    def nest(x, depth, outer=0):
        def term(total):
            traces.append(depth)
            return innermost(x, outer) * (nest(x, depth - 1, total) if depth else 1)

        return summed(term)

    tk.jit(lambda x: nest(x, 11)).graph(np.float32(1))
    assert traces.count(0) <= 2 * 12


@pytest.mark.parametrize(
    "term",
    [
        lambda outermost, x: outermost * np.int8(1),
        lambda outermost, x: np.sqrt(outermost),
        lambda outermost, x: outermost * np.float16(1),
        lambda outermost, x: x.astype(np.float16),
    ],
    ids=["wider", "narrower", "no longer weak", "the same"],
)
@pytest.mark.parametrize(("start", "dtype"), [(0, np.float32), (0.0, np.float64)])
def test_an_inner_loop_follows_the_final_types_of_the_outer_ones(term, start, dtype):
    def inner_type(start):
        found = []

        def nest(x):
            def middle(outermost):
                found.append((inner := summed(lambda _: term(outermost, x))).dtype)
                return inner.astype(dtype)

            return summed(lambda outermost: summed(lambda _: middle(outermost)), start)

        tk.jit(nest).graph(dtype(1))
        return found[-1]

    assert inner_type(start) == inner_type(dtype(0))

"""Nested loops whose state starts as a Python number: their types, and their count of traces."""

import numpy as np
import pytest

import tensorkiln as tk


def summed(term, start=0):
    """`term(total)`, added to the total twice."""
    return tk.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] + term(s[1])), (0, start))[1]


@pytest.mark.parametrize("levels_up", [0, 1, 2])
def test_traces_do_not_double_with_each_level(levels_up):
    """Each body reads the state of the loop that is so many levels up."""
    depths = []

    def nest(x, totals):
        def term(total):
            every = [total, *totals]
            depths.append(len(every))
            return (x + every[levels_up]) * (nest(x, every) if len(every) < 14 else 1)

        return summed(term)

    tk.jit(lambda x: nest(x, [0, 0])).graph(np.float32(1))
    assert 0 < depths.count(14) < 100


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

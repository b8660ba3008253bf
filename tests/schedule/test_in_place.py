"""Loops that change their state in place: the reference's results, at the cost of the change."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from native import scheduled
from traced import assert_gradients_right, assert_same, normal

import tensorkiln as tk
from tensorkiln.schedule.kernels import Map
from tensorkiln.schedule.steps import Transfer


def repeated(count, step, state):
    return tk.while_loop(lambda s: s[0] < count, lambda s: (s[0] + 1, step(*s)), (0, state))[1]


def attended(x, y):
    return tk.ops.softmax(x @ y.T) @ y


# Each makes a new table of two older ones.
EDITS = [
    lambda i, x, y: x.at[i].set(y[i - 1] / 2),
    lambda i, x, y: x.at[1:].set(y[:-1]),
    lambda i, x, y: x.at[:, i].add(y[i]),
    lambda i, x, y: x.at[i, i].multiply(np.tanh(y.sum())),
    lambda i, x, y: x.at[np.array([1, 0, 1])].add(y.T[1:]),
    lambda i, x, y: x.at[...].set(y.T),
    lambda i, x, y: np.sin(x) + y[::-1] / 2,
    lambda i, x, y: attended(x, y),
    lambda i, x, y: tk.switch(i % 2, [lambda: x, lambda: x.at[i].set(y[0])]),
    lambda i, x, y: tk.switch(i % 2, [lambda: x.at[0].set(y[1]), lambda: y]),
    lambda i, x, y: repeated(i, lambda j, t: t.at[j].set(t[j - 1] - y[j]), x),
]
picks = st.integers(0, 3)
edits = st.lists(st.tuples(st.sampled_from(EDITS), picks, picks), min_size=1, max_size=5)


@settings(max_examples=25)
@given(edits, picks, picks)
def test_random_edits(edits, first, second):
    def step(i, state):
        tables = list(state)
        for edit, x, y in edits:
            tables.append(edit(i, tables[-1 - x % len(tables)], tables[-1 - y % len(tables)]))
        return tables[-1 - first % len(tables)], tables[-1 - second % len(tables)]

    def function(x, y):
        return repeated(3, step, (x, y))

    x, y = normal(4, 4), normal(4, 4, seed=1)
    wanted = tk.jit(function, backend="reference")(x, y)
    assert_same(np.stack(tk.jit(function)(x, y)), np.stack(wanted))
    assert_same(x, normal(4, 4))


def test_a_pipeline_is_not_delayed_past_a_write_to_its_operand():
    def step(i, state):
        table, total = state
        scores = table @ total.T
        table = table.at[i].set(0)
        return table, tk.ops.softmax(scores + table[0, 0]) @ total

    def function(x):
        return repeated(4, step, (x, x * 2))[1]

    x = normal(16, 16, dtype=np.float32)
    assert_same(tk.jit(function)(x), tk.jit(function, backend="reference")(x))


def filled(x):
    return repeated(len(x), lambda i, t: t.at[i].set(np.sin(t[i - 1]) + x[i]), x * 2).sum()


def filled_by_columns(x):
    return repeated(len(x), lambda i, t: t.at[:, i].set(t[:, i - 1] * x[:, i]), x * 2).sum()


def read(x):
    return repeated(len(x), lambda i, s: np.sin(s) + x[i, 0] * x[i - 1, i] + x[i : i + 2].sum(), 0)


def filled_in_two_loops(x):
    def row(i, table):
        return repeated(len(x), lambda j, t: t.at[i, j].set(np.sin(t[i - 1, j]) + x[i, j]), table)

    return repeated(len(x), row, x * 2).sum()


def filled_in_a_branch(x):
    def step(i, t):
        return tk.switch(x[i, i] > 0, [lambda: t, lambda: t.at[i].set(t[i - 1] * x[i])])

    return repeated(len(x), step, x * 2).sum()


FUNCTIONS = [filled, filled_by_columns, read, filled_in_two_loops, filled_in_a_branch]


@pytest.mark.parametrize("function", FUNCTIONS + [tk.grad(it) for it in FUNCTIONS[:3]])
def test_no_iteration_copies_the_whole_table(function):
    x = normal(50, 50)
    in_loops = [
        it for it in scheduled(tk.jit(function).graph(x), pipelines=False).steps if it.depth
    ]
    assert any(isinstance(step, Map) for step in in_loops)
    for step in in_loops:
        if isinstance(step, Transfer):
            assert step.nbytes != x.nbytes
        elif isinstance(step, Map):
            assert np.prod([loop.limit for loop in step.loops]) != x.size


@pytest.mark.parametrize("function", FUNCTIONS)
def test_gradients(function):
    assert_gradients_right(function, normal(5, 5), backend="cpu")


def test_a_second_derivative_flows_through_recomputed_state():
    assert_gradients_right(lambda x: (tk.grad(filled)(x) ** 2).sum(), normal(4, 3), backend="cpu")


def test_a_map_overwrites_the_state_if_it_is_the_last_reader():
    def step(i, state):
        x, y = state
        return x * y, y[::-1] + 1

    function, x = tk.jit(lambda x: repeated(3, step, (x, x))), normal(100)
    steps = scheduled(function.graph(x), pipelines=False).steps
    moves = [it for it in steps if isinstance(it, Transfer)]
    assert [it.nbytes for it in moves if it.depth].count(x.nbytes) == 1
    assert_same(function(x)[0], x * x * (x[::-1] + 1) * (x + 2))

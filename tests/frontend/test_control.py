import numpy as np
import pytest
from traced import assert_same, normal

import tensorkiln as tk


def collatz_steps(n):
    def step(state):
        n, count = state
        return tk.switch(n % 2, [lambda n: n // 2, lambda n: 3 * n + 1], n), count + 1

    return tk.while_loop(lambda state: state[0] != 1, step, (n, 0))[1]


def test_a_branch_in_a_loop_in_a_loop_runs_natively(backend):
    @tk.jit(backend=backend)
    def table(starts):
        def fill(state):
            row, counts = state
            return row + 1, counts.at[row].set(collatz_steps(starts[row]))

        return tk.while_loop(lambda s: s[0] < starts.shape[0], fill, (0, starts * 0))[1]

    starts = np.array([1, 6, 27, 97])
    assert_same(table(starts), np.array([0, 8, 111, 118]))
    assert backend == "reference" or not table.program(starts).explain().fallbacks


def test_outside_a_traced_function_they_run_eagerly_and_see_changes():
    assert collatz_steps(27) == 111
    table = np.ones(3, np.float32)
    for number in 1, 2:
        table[:] = number
        total = tk.while_loop(lambda x: x < 10, lambda x: x + tk.ops.sum(table), 0)
        assert_same(total, np.float32(12))
        assert_same(
            tk.switch(number, [lambda: table * 0, lambda: tk.ops.exp(table)]), np.exp(table)
        )


def test_numbers_in_the_state_take_the_type_that_the_body_gives(backend):
    @tk.jit(backend=backend, free={"x": 0})
    def scan(x):
        def step(s):
            return {
                "total": s["total"] + x[s["i"]],
                "i": s["i"] + 1,
                "x": s["x"],
                "old": s["total"],
            }

        state = {"i": 0, "x": x, "total": 0, "old": 0.0}
        final = tk.while_loop(lambda s: s["i"] < x.shape[0], step, state)
        return final | {"mean": final["total"] / final["i"]}

    x = normal(5, dtype=np.float32)
    made = scan(x)
    assert list(made) == ["i", "x", "total", "old", "mean"]
    assert_same(made["mean"], x.mean())
    assert_same(made["old"], x[:-1].sum())
    assert_same(made["x"], x)
    assert_same(scan(x[:0])["total"], np.float32(0))


def test_state_may_swap(backend):
    def step(state):
        return state[0] + 1, state[2], state[1]

    swapped = tk.jit(
        lambda n, a, b: tk.while_loop(lambda s: s[0] < n, step, (0, a, b)), backend=backend
    )
    a, b = normal(3), normal(3, seed=1)
    assert_same(np.stack(swapped(3, a, b)[1:]), np.stack([b, a]))


def test_the_index_is_clamped_and_only_the_chosen_branch_runs(backend):
    @tk.jit(backend=backend)
    def choose(index, x, position):
        return tk.switch(index, [lambda x: 0, lambda x: x[position], lambda x: x.sum()], x)

    x = normal(3, dtype=np.float32)
    for index, wanted in (-5, np.float32(0)), (2, x.sum()), (9, x.sum()), (False, np.float32(0)):
        assert_same(choose(index, x, 99), wanted)
    with pytest.raises(tk.RunError, match="index 99"):
        choose(1, x, 99)


def test_a_branch_may_have_a_data_dependent_size(backend):
    keep = tk.jit(lambda x, n: tk.switch(n, [lambda: x, lambda: x[x > 0]]) * 2, backend=backend)
    x = normal(9)
    assert_same(keep(x, 0), x * 2)
    assert_same(keep(x, 1), x[x > 0] * 2)


@pytest.mark.parametrize(
    ("function", "complaint"),
    [
        (lambda x: tk.while_loop(lambda s: s[0] > 0, lambda s: s[:1], x), r"\[3\], but leaves it"),
        (lambda x: tk.while_loop(lambda s: s[0] > 0, lambda s: s > 0, x), "leaves it as bool"),
        (lambda x: tk.while_loop(lambda s: s > 0, lambda s: s, x), "must be one bool"),
        (lambda x: tk.while_loop(lambda s: True, lambda s: s[0], (x, x)), r"\(array, array\), not"),
        (lambda x: tk.switch(x[0], [lambda: x]), "one integer or bool"),
        (lambda x: tk.while_loop(True, lambda s: s, x), "must be functions"),
        (lambda x: tk.switch(0, lambda: x), "one or more functions"),
        (lambda x: tk.switch(0, []), "one or more functions"),
        (lambda x: tk.switch(0, [lambda: x, lambda: x[1:]]), r"another as float64\[2\]"),
        (lambda x: tk.switch(0, [lambda: x, lambda: {"x": x}]), "branch 1 must be array"),
    ],
)
def test_misuse(function, complaint):
    with pytest.raises(tk.GraphError, match=rf"test_control.py:\d+.*{complaint}"):
        tk.jit(function)(normal(3))


def test_branches_nest_as_deep_as_is_stated():
    def nested(x, depth):
        return tk.switch(x > 0, [lambda x: nested(x, depth - 1)], x) if depth else x + 1

    function = tk.jit(nested, static_argnums=1, backend="reference")
    assert function(1, 32) == 2
    with pytest.raises(tk.LimitError, match="32"):
        function(1, 33)

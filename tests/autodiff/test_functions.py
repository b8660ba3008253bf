import numpy as np
import pytest
from traced import assert_gradients_right, assert_same, normal

import tensorkiln as tk


def test_jax_conventions():
    def loss(weights, x, scale=1):
        y = x @ weights["w"] + weights["b"]
        return (y**2).sum() * scale, {"y": y}

    weights, x = {"w": normal(3, dtype=np.float32), "b": 0.5}, normal(2, 3, dtype=np.float32)
    y = x @ weights["w"] + 0.5
    (value, aux), (of_weights, of_x) = tk.value_and_grad(loss, (0, 1), True)(weights, x, scale=3)
    assert_same(value, (y**2).sum() * 3)
    assert_same(aux["y"], y)
    assert_same(of_weights["w"], 6 * y @ x)
    assert_same(of_x, 6 * np.outer(y, weights["w"]))
    np.testing.assert_allclose(of_weights["b"], 6 * y.sum(), 1e-6)
    assert_same(tk.grad(loss, -1, has_aux=True)(weights, x)[0], of_x / 3)


def test_any_order():
    function = tk.ops.sin
    for wanted in np.cos(0.7), -np.sin(0.7), -np.cos(0.7), np.sin(0.7):
        function = tk.grad(function)
        assert_same(function(0.7), wanted)


def test_variables_are_distinct_from_equal_captured_values():
    assert tk.grad(lambda x: x * tk.grad(lambda y: x + y)(x))(3.0) == 1
    assert tk.jit(lambda x: tk.grad(lambda a, b: a * b * b, (0, 1))(x, x))(3.0) == (9, 18)
    assert tk.grad(lambda x, unused: x, 1)(1.0, 2.0) == 0


def test_outside_jit_a_gradient_sees_changed_data():
    data = np.ones(4)
    gradient = tk.grad(lambda w: (w * data).sum())
    for level in 2.0, 3.0:
        data[:] = level
        assert_same(gradient(np.ones(4)), data)


def test_a_broadcast_that_is_decided_at_run_time(backend):
    def loss(a, b):
        return tk.ops.sin(a * b)[::2].cumprod(0).sum()

    for rows in (5, 1), (1, 5), (5, 5), (0, 1):
        arguments = normal(rows[0], 2), normal(rows[1], 2, seed=1)
        assert_gradients_right(loss, *arguments, backend=backend, free={"a": 0, "b": 0})


def test_a_convolution_over_free_sizes(backend):
    def loss(x, w):
        return tk.ops.max_pool(tk.ops.tanh(tk.ops.conv(x, w, stride=2, padding="same")), 2).sum()

    arguments = normal(2, 2, 9, 8), normal(3, 2, 3, 3) / 4
    assert_gradients_right(loss, *arguments, backend=backend, free={"x": (0, 2, 3)})


def winding(x, w, rounds=7):
    def step(state):
        count, y, total = state
        branches = [
            lambda y: tk.ops.tanh(y @ w),
            lambda y: y * x + 0.3,
            lambda y: y[y > 0].sum() - y,
        ]
        return count + 1, tk.switch(count % 3, branches, y), total + y.sum() * count

    _, y, total = tk.while_loop(lambda state: state[0] < rounds, step, (0, x, 0.0))
    return (y**2).sum() + total


@pytest.mark.parametrize("rounds", [0, 1, 7])
def test_through_a_loop_with_a_branch(rounds, backend):
    arguments = normal(4), normal(4, 4)
    assert_gradients_right(lambda x, w: winding(x, w, rounds), *arguments, backend=backend)


def test_through_nested_loops_and_twice(backend):
    def power(x, n):
        return tk.while_loop(lambda s: s[0] < n, lambda s: (s[0] + 1, s[1] * x), (0, 1.0))[1]

    def series(x):
        step = lambda s: (s[0] + 1, s[1] + power(x, s[0]))  # noqa: E731
        return tk.while_loop(lambda s: s[0] < 5, step, (0, 0.0))[1]

    assert_same(tk.jit(tk.grad(series), backend=backend)(2.0), 1.0 + 4 + 12 + 32)
    assert_same(tk.jit(tk.grad(tk.grad(series)), backend=backend)(2.0), 2.0 + 12 + 48)


def test_a_nondifferentiable_stopping_test_does_not_affect_the_gradient(backend):
    def root(a):
        def step(state):
            better = (state[0] + a / state[0]) / 2
            return better, tk.ops.norm(better - state[0])

        return tk.while_loop(lambda state: state[1] > 0, step, (a, 1.0))[0].sum()

    a = np.array([4.0, 9.0])
    assert_same(tk.jit(tk.grad(root), backend=backend)(a), 0.5 / np.sqrt(a))


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda: tk.grad(lambda x: x * 1.0)(3), "int64.*only floats have gradients"),
        (lambda: tk.grad(lambda x: x)(normal(3)), "must be one number, not float64.3."),
        (lambda: tk.grad(lambda x: x > 0)(1.0), "value is bool"),
        (lambda: tk.grad(lambda x: (x, x))(1.0), "has_aux"),
        (lambda: tk.grad(lambda x: x, has_aux=True)(1.0), "must give a pair"),
        (lambda: tk.grad(lambda x: x, 1)(1.0), "1 arguments are given"),
    ],
)
def test_misuse(call, complaint):
    with pytest.raises(tk.Error, match=complaint):
        call()


@pytest.mark.parametrize("traced", [False, True])
def test_optimizers_follow_their_formulas(traced):
    def two_steps(optimizer):
        step = tk.jit(optimizer.step) if traced else optimizer.step
        weights = {"w": w}
        state = optimizer.init(weights)
        for gradient in first, second:
            weights, state = step(weights, {"w": gradient}, state)
        return weights["w"]

    w, first, second = (normal(5, dtype=np.float32, seed=n) for n in range(3))
    assert_same(two_steps(tk.SGD(0.1)), w - 0.1 * (first + second))
    assert_same(two_steps(tk.SGD(0.1, momentum=0.5)), w - 0.1 * (1.5 * first + second))
    mean = (0.09 * first + 0.1 * second) / (1 - 0.9**2)
    square = (0.999e-3 * first**2 + 1e-3 * second**2) / (1 - 0.999**2)
    wanted = (w * 0.98 - 0.1 * np.sign(first)) * 0.98 - 0.1 * mean / np.sqrt(square)
    assert_same(two_steps(tk.Adam(0.1, weight_decay=0.2)), wanted)


def test_logaddexp_has_a_second_derivative_where_its_operands_tie():
    assert tk.grad(tk.grad(lambda x: np.logaddexp(x, 0.0)))(0.0) == 0.25


def test_half_precision_counts_beyond_its_range():
    x = np.ones(70_000, np.float16)
    for loss in np.mean, np.max:
        assert (tk.grad(loss)(x) == np.float16(1 / x.size)).all()


def test_a_nan_that_wins_gets_the_gradient():
    x = np.array([1, np.nan, 2])
    assert tk.grad(np.max)(x).tolist() == [0, 1, 0]
    assert tk.grad(lambda x: np.maximum(x, 1.5).sum())(x).tolist() == [0, 1, 1]


def test_masks(backend):
    def loss(x):
        return (x.at[x > 0].set(2) * x).sum()

    gradient = tk.jit(tk.grad(loss), backend=backend)
    assert gradient(np.array([3.0, -1])).tolist() == [2, -2]
    assert gradient(np.zeros(0)).size == 0
    mask = np.array([True, False, True])
    assert tk.grad(lambda x: (x[mask] * np.arange(1, 3)).sum())(np.ones(3)).tolist() == [1, 0, 2]


def test_options_for_graphs_and_for_functions_are_not_interchangeable():
    with pytest.raises(tk.OptionError, match="output= is for graphs"):
        tk.grad(np.sum, output="loss")
    with pytest.raises(tk.OptionError, match="has_aux is for functions"):
        tk.grad(tk.jit(tk.ops.sum).graph(np.ones(2)), has_aux=True)


@pytest.mark.parametrize("optimizer", [tk.SGD(0.1, momentum=0.9), tk.Adam()])
def test_an_optimizer_starts_from_no_state(optimizer):
    x = np.arange(3.0)
    assert (optimizer.step(x, x)[0] == optimizer.step(x, x, optimizer.init(x))[0]).all()


@pytest.mark.parametrize("optimizer", [tk.SGD(0.1), tk.Adam()])
def test_a_gradient_must_have_its_weights_shape(optimizer):
    for step in optimizer.step, tk.jit(optimizer.step):
        with pytest.raises(tk.ShapeError, match=r"\(3, 1\) cannot have a gradient of shape \(3,\)"):
            step(np.ones((3, 1)), np.ones(3))


def test_adam_refuses_the_state_of_another_optimizer():
    weights = {"w": np.ones(3)}
    with pytest.raises(tk.GraphError, match="must come from Adam"):
        tk.Adam().step(weights, weights, tk.SGD(0.1, momentum=0.9).init(weights))


def test_hypot_is_flat_at_the_origin():
    a, b = np.array([0.0, 3.0]), np.array([0.0, -4.0])
    slopes = tk.grad(lambda a, b: np.hypot(a, b).sum(), (0, 1))(a, b)
    assert_same(np.stack(slopes), np.array([[0, 0.6], [0, -0.8]]))

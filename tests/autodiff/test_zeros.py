"""A gradient of 0 stays 0 at any slope, and higher derivatives are right at such points."""

import itertools
import math

import numpy as np
import pytest
from onnx_models import model
from traced import assert_same, normal

import tensorkiln as tk

ops = tk.ops
INF, NAN = math.inf, math.nan


def hessian(function):
    return lambda x: np.stack([tk.grad(along(function, it))(x) for it in np.eye(len(x))])


def along(function, direction):
    return lambda x: (tk.grad(function)(x) * direction).sum()


def first_orders(function, direction, count=3):
    """The gradient, and then the gradients of its derivatives along a direction."""

    def gradients(x):
        orders = itertools.accumulate([direction] * (count - 1), along, initial=function)
        return np.stack([tk.grad(it)(x) for it in orders])

    return gradients


FUNCTIONS = """
    sqrt exp exp2 expm1 log log2 log10 log1p erf sin cos tan arcsin arccos arctan sinh cosh tanh
    arcsinh arctanh reciprocal square sigmoid silu softplus gelu
"""
ELEMENTWISE = {
    **{name: getattr(ops, name) for name in FUNCTIONS.split()},
    "arccosh": lambda x: np.arccosh(x + 1),
    "gelu by tanh": lambda x: ops.gelu(x, approximate=True),
    "x ** x": lambda x: x**x,
    "x ** -1.5": lambda x: x**-1.5,
    "sin(x) / x": lambda x: np.sin(x) / x,
    "x log x": lambda x: x * np.log(x),
    "sqrt(sqrt(x))": lambda x: np.sqrt(np.sqrt(x)),
    "1.3 % x": lambda x: 1.3 % x,
    "hypot": lambda x: np.hypot(x, x * x),
    "arctan2": lambda x: np.arctan2(x, x * x),
    "logaddexp": lambda x: np.logaddexp(x, 2 * x),
}


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_the_side_that_is_not_chosen_has_no_gradient(name):
    function, x = ELEMENTWISE[name], np.array([0.5, 0, -1, 1, 1e300, INF, -INF, NAN])
    masked = first_orders(lambda x: np.where(x == 0.5, function(x), 0).sum() ** 2, 1.0, 2)
    alone = first_orders(lambda x: function(x).sum() ** 2, 1.0, 2)
    found, wanted = tk.jit(lambda x: (masked(x), alone(x[:1])), backend="reference")(x)
    assert_same(found, np.pad(wanted, [(0, 0), (0, 7)]))


BY_ROW = {
    "softmax": ops.softmax,
    "log_softmax": ops.log_softmax,
    "logsumexp": lambda x: ops.logsumexp(x, 1),
    "layer_norm": lambda x: ops.layer_norm(x, epsilon=0),
    "norm": lambda x: ops.norm(x, axis=1),
    "norm 3": lambda x: ops.norm(x, 3, axis=1),
    "std": lambda x: x.std(1),
    "prod": lambda x: x.prod(1),
    "cumprod": lambda x: x.cumprod(1),
    "max": lambda x: x.max(1) ** 2,
    "det": lambda x: ops.det(x.reshape(-1, 2, 2)),
    "multiply at": lambda x: x.at[:, 1:].multiply(x[:, :-1]),
    "multiply at repeats": lambda x: x.at[:, np.array([0, 0, 2, 2])].multiply(x),
}


@pytest.mark.parametrize("name", BY_ROW)
def test_rows_that_are_dropped_have_no_gradient(name, backend):
    x = np.array([[0.5, 2, -1, 3], [0] * 4, [-INF] * 4, [1, NAN, INF, 0]])
    orders = first_orders(lambda x: np.sin(BY_ROW[name](x)[0]).sum(), normal(4), 2)
    wanted = np.pad(tk.jit(orders, backend="reference")(x[:1]), [(0, 0), (0, 3), (0, 0)])
    assert_same(tk.jit(orders, backend=backend)(x), wanted)


def test_a_gradient_that_is_not_0_still_propagates_nan_and_infinity(backend):
    gradient = tk.jit(tk.grad(lambda x, w: (np.sqrt(x) * w).sum()), backend=backend)
    x, w = np.array([-1, 0, 4, 4, 0, -1.0]), np.array([1, -1, NAN, INF, 0, 0])
    assert_same(gradient(x, w), np.array([NAN, -INF, NAN, INF, 0, 0]))


def test_factors_that_are_known_while_tracing_absorb_too(backend):
    factors = np.array([2, NAN, INF], np.float16)
    gradient = tk.grad(lambda x: np.where(np.isfinite(factors), x * factors, 0).sum())
    assert_same(tk.jit(gradient, backend=backend)(np.ones(3, np.float16)), np.float16([2, 0, 0]))


def test_cumulative_products_stop_before_a_nan():
    assert tk.grad(lambda x: x.cumprod()[1])(np.array([2, 3, NAN, INF])).tolist() == [3, 2, 0, 0]


def test_a_slope_of_0_absorbs_an_infinite_gradient(backend):
    def distances(x):
        return np.sqrt(((x[:, None] - x) ** 2).sum(-1)).sum()

    points = np.array([[0.0, 0], [3, 4]])
    assert_same(tk.jit(tk.grad(distances), backend=backend)(points), [[-1.2, -1.6], [1.2, 1.6]])
    for flat in np.std, np.linalg.norm, lambda x: np.linalg.norm(x, 3):
        assert_same(tk.jit(tk.grad(flat), backend=backend)(np.zeros(3)), np.zeros(3))


SAME_FUNCTIONS = {
    "norm": (lambda x: np.linalg.norm(x + np.eye(3)[2]), lambda x: (x @ x + 2 * x[2] + 1) ** 0.5),
    "norm ** 2": (lambda x: np.linalg.norm(x) ** 2, lambda x: x @ x),
    "norm ** 4": (lambda x: np.linalg.norm(x) ** 4, lambda x: (x @ x) * (x @ x)),
    "4-norm": (
        lambda x: ops.norm(x - [0, 0, 1], 4),
        lambda x: ((x - [0, 0, 1]) ** 4).sum() ** 0.25,
    ),
    "Gaussian": (
        lambda x: np.exp(-np.square(ops.norm(x) / (2 + x[0]))),
        lambda x: np.exp(-(x @ x) / (2 + x[0]) / (2 + x[0])),
    ),
    "norm * norm": (lambda x: np.linalg.norm(x - 0) * np.linalg.norm(x - 0), lambda x: x @ x),
    "two norms": (
        lambda x: np.linalg.norm(x - 1) * np.linalg.norm(x - 2),
        lambda x: np.sqrt(((x - 1) @ (x - 1)) * ((x - 2) @ (x - 2))),
    ),
    "3 * abs * abs": (lambda x: (3 * abs(x) * abs(x)).sum(), lambda x: 3 * x @ x),
    "abs * (abs / 2)": (lambda x: (abs(x) * (abs(x) / 2)).sum(), lambda x: x @ x / 2),
    "a power of a half": (lambda x: (-((x @ x) ** 0.5)) ** 2, lambda x: x @ x),
    "one row's norm": (lambda x: ops.norm(x[:, None], axis=1)[1] ** 2, lambda x: x[1] * x[1]),
    "Huber": (
        lambda x: (np.minimum(abs(x), 2) ** 2).sum(),
        lambda x: (np.clip(x, -2, 2) ** 2).sum(),
    ),
    "std ** 2": (lambda x: (3 * x.std()) ** 2, lambda x: 9 * x.var()),
    "hypot ** 2": (lambda x: np.hypot(x[0], x[1]) ** 2, lambda x: x[:2] @ x[:2]),
    "hypot": (lambda x: np.hypot(x, 2).sum(), lambda x: np.sqrt(x * x + 4).sum()),
    "abs ** 2": (lambda x: (abs(x) ** 2 + abs(x) * abs(x)).sum(), lambda x: 2 * x @ x),
    "powers": (
        lambda x: (x**0 + x**1 + x**2 + x**3).sum(),
        lambda x: (1 + x + x * x * (1 + x)).sum(),
    ),
    "exponents": (lambda x: ((x + 2) ** x).sum(), lambda x: np.exp(np.log(x + 2) * x).sum()),
    "logaddexp": (lambda x: np.logaddexp(x[0], x[1]), lambda x: np.log(np.exp(x[:2]).sum())),
    "logsumexp": (ops.logsumexp, lambda x: np.log(np.exp(x).sum())),
    "softplus": (lambda x: ops.softplus(x).sum(), lambda x: np.log(1 + np.exp(x)).sum()),
    "arctan2": (lambda x: np.arctan2(x, 1 + x[2]).sum(), lambda x: np.arctan(x / (1 + x[2])).sum()),
    "prod": (lambda x: x.prod() + x.cumprod()[1], lambda x: x[0] * x[1] * (x[2] + 1)),
    "a gradient of 0": (
        lambda x: np.sin(x[0] * x[1]) * x[1],
        lambda x: x[1] * np.cos(x[0] * x[1] - np.pi / 2),
    ),
}


@pytest.mark.parametrize("name", SAME_FUNCTIONS)
def test_higher_derivatives_where_coordinates_are_0(name):
    found, wanted = (
        tk.jit(first_orders(it, normal(3)), backend="reference") for it in SAME_FUNCTIONS[name]
    )
    for x in [0.0, 0, 0], [3.0, 0, 4], [0.0, 0.5, 0]:
        assert_same(found(np.array(x)), wanted(np.array(x)))


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_the_hessian_of_a_squared_norm(dtype, backend):
    curvature = tk.jit(hessian(lambda x: np.linalg.norm(x) ** 2), backend=backend)
    for x in [0, 0, 0], [3, 0, 4]:
        assert_same(curvature(np.array(x, dtype)), 2 * np.eye(3, dtype=dtype))


def test_squares_of_large_lengths_are_scaled_first():
    gradient = tk.grad(lambda x: (np.hypot(x[0], x[1]) / 1e30) ** 4)(np.float32([3e30, 4e30]))
    np.testing.assert_allclose(gradient, [3e-28, 4e-28], 1e-5)


@pytest.mark.parametrize("rank", range(4))
def test_determinants_of_singular_matrices_in_every_order(rank):
    def spelled_out(x):
        return sum(
            x[0, n] * (x[1, n - 2] * x[2, n - 1] - x[1, n - 1] * x[2, n - 2]) for n in range(3)
        )

    x = normal(3, 3)[:, :rank] @ normal(3, 3, seed=1)[:rank]
    found, wanted = (
        tk.jit(first_orders(it, normal(3, 3, seed=2), 4), backend="reference")
        for it in (np.linalg.det, spelled_out)
    )
    assert_same(found(x), wanted(x))


def test_loops_and_branches(backend):
    def loss(x):
        def step(state):
            count, y = state
            return count + 1, tk.switch(count, [np.sqrt, np.log], y)

        return np.where(x > 0, tk.while_loop(lambda it: it[0] < 2, step, (0, x))[1], 0).sum()

    found = tk.jit(first_orders(loss, 1.0, 2), backend=backend)(np.array([-1, 0, 2.0]))
    assert_same(found, np.array([[0, 0, 0.25], [0, 0, -0.125]]))


@pytest.mark.parametrize(
    "rule",
    [
        lambda upstream, y: 0.5 / y * upstream,
        lambda upstream, y: np.einsum("i,i->i", upstream, 0.5 / y),
        lambda upstream, y: tk.switch(y[-1] > 0, [lambda g: g, lambda g: g / (2 * y)], upstream),
    ],
)
def test_users_rules_absorb(rule, backend):
    @tk.operator
    class Root(tk.Op):
        def infer(self, x):
            return x

        def reference(self, x):
            return np.sqrt(x)

        def gradient(self, upstream, y, x):
            return rule(upstream, y)

    orders = first_orders(lambda x: np.where(x > 0, Root()(x), 0).sum(), 1.0, 2)
    found = tk.jit(orders, backend=backend)(np.array([-1, 0, 4.0]))
    assert_same(found, np.array([[0, 0, 0.25], [0, 0, -1 / 32]]))


@pytest.mark.parametrize(
    ("name", "slopes"),
    [
        ("Elu", [0, 1, 1]),
        ("Selu", [0, 1.050701, 1.050701]),
        ("Celu", [0, 1, 1]),
        ("Softplus", [0, 1, 1]),
        ("Mish", [0, 1, 1]),
        ("Sigmoid", [0, 0, 0]),
        ('Gelu <approximate = "tanh">', [0, 1, 1]),
    ],
)
def test_activations_of_models_far_from_0(name, slopes, backend):
    graph = tk.load(model(f"(float[3] x) => (float[3] y) {{ y = {name} (x) }}", 20))
    gradient = tk.jit(tk.grad(lambda x: graph(x)["y"].sum()), backend=backend)
    assert_same(gradient(np.float32([-1e15, 89, 1e15])), np.float32(slopes))


def test_attention_with_a_fully_masked_row(backend):
    text = "(float[1, 1, 2, 2] q, bool[2, 2] m) => (float[] y) { y = Attention (q, q, q, m) }"
    graph, q = tk.load(model(text, 23)), np.ones((1, 1, 2, 2), np.float32)
    mask = np.array([[True, True], [False, False]])
    assert_same(tk.jit(tk.grad(lambda q: graph(q, mask)["y"].sum()), backend=backend)(q), q / 2)


def test_the_hessian_of_a_models_squared_norm():
    text = "(double[1, 3] x) => (y) { n = ReduceL2 <keepdims = 0> (x, axes) y = Pow (n, two) }"
    graph = tk.load(model(text, axes=[1], two=[2.0]))
    assert_same(hessian(lambda x: graph(x[None])["y"].sum())(np.zeros(3)), 2 * np.eye(3))


def test_hubers_loss_is_smooth_at_its_joint():
    def huber(x):
        inner = np.minimum(abs(x), 2)
        return (inner * inner / 2 + 2 * (abs(x) - inner)).sum()

    x = np.array([-3.0, -2, 0, 1, 2, 5])
    assert_same(tk.jit(tk.grad(huber), backend="reference")(x), np.clip(x, -2, 2))


def test_two_variables_with_one_value_are_not_a_square():
    slopes = tk.grad(lambda a, b: (abs(a) * abs(b)).sum(), (0, 1))
    x = np.array([-2.0, 3])
    assert_same(np.stack(tk.jit(lambda x: slopes(x, x), backend="reference")(x)), [x, x])


def test_a_root_that_is_taken_outside_the_function_is_not_cancelled():
    gradient = tk.jit(lambda x: tk.grad(lambda y: (y**2).sum())(np.sqrt(x)), backend="reference")
    assert_same(gradient(np.array([4.0, 9])), np.array([4.0, 6]))

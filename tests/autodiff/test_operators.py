"""Every operator's gradient, and that gradient's own, against finite differences."""

import numpy as np
import pytest
from traced import assert_gradients_right, assert_same, normal

import tensorkiln as tk
from tensorkiln.operators import OPERATORS
from tensorkiln.operators.base import is_built_in
from tensorkiln.tensor.dtypes import DType

DOMAINS = {
    **dict.fromkeys(["Sqrt", "Log", "Log1p", "Acosh", "Pow"], lambda x: abs(x) + 1.1),
    **dict.fromkeys(["Asin", "Acos", "Atanh", "Tan"], lambda x: np.tanh(x) * 0.9),
    **dict.fromkeys(["Div", "Rem"], lambda x: x + np.sign(x) * 0.3),
}


def arrays_of(op, sample):
    domain = DOMAINS.get(op.name, np.asarray)
    return [
        np.asarray(domain(normal(*given, seed=port))) if isinstance(given, tuple) else given
        for port, given in enumerate(sample.inputs)
    ]


def is_differentiable(op, sample):
    """Whether float64 goes in and out. StopGradient is meant to be wrong; an empty mean is NaN."""
    ports = [isinstance(given, tuple) for given in sample.inputs]
    if not any(ports) or (ports[0] and DType.float64 not in op.accepts) or not op.pure:
        return False
    results = op.infer(*map(tk.TensorType.of, arrays_of(op, sample)))
    if op.name == "StopGradient" or (op.name == "ReduceMean" and 0 in sample.inputs[0]):
        return False
    return getattr(results, "dtype", None) is DType.float64


CASES = [
    pytest.param(kind(**sample.attributes), sample, id=f"{name}-{number}")
    for name, kind in OPERATORS.items()
    for number, sample in enumerate(kind.samples)
    if is_built_in(kind) and is_differentiable(kind(**sample.attributes), sample)
]


def loss_of(op, sample):
    """A function of the sample's random inputs, and those inputs."""
    arrays = arrays_of(op, sample)
    ports = [port for port, given in enumerate(sample.inputs) if isinstance(given, tuple)]

    def loss(*varied):
        y = tk.ops.apply(
            op, *(dict(enumerate(arrays)) | dict(zip(ports, varied, strict=True))).values()
        )
        weights = tk.ops.sin(tk.ops.arange(y.size) + 1.0).reshape(y.shape)
        return (tk.ops.tanh(y / 8) * weights).sum()

    return loss, [arrays[port] for port in ports]


@pytest.mark.parametrize(("op", "sample"), CASES)
def test_first_and_second_order(op, sample):
    loss, arguments = loss_of(op, sample)
    assert_gradients_right(loss, *arguments)

    def slope(*varied):
        gradients = tk.grad(loss, tuple(range(len(varied))))(*varied)
        return sum((it * normal(*it.shape, seed=7)).sum() for it in gradients)

    assert_gradients_right(slope, *arguments, tolerance=1e-5)


@pytest.mark.parametrize("part", range(8))
def test_natively(part):
    losses = [loss_of(*case.values) for case in CASES[part::8]]

    def total(groups):
        return sum(loss(*group) for (loss, _), group in zip(losses, groups, strict=True))

    groups = [arguments for _, arguments in losses]
    native, reference = (tk.jit(tk.grad(total), backend=it)(groups) for it in ("cpu", "reference"))
    tk.ops.tree_map(lambda a, b: np.testing.assert_allclose(a, b, 1e-8, 1e-8), native, reference)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.prod(),
        lambda x: (x.cumprod() * np.arange(1, 6)).sum(),
        lambda x: (tk.ops.ones(2).at[np.array([0, 0, 0, 1, 1])].multiply(x) * [2, 3]).sum(),
        lambda x: tk.ops.det(x[np.array([[0, 1], [3, 1]])]),
        lambda x: (x**2 + x**0 + 0 ** (x + 9)).sum(),
        lambda x: tk.ops.logaddexp(x, x[::-1]).sum() + tk.ops.arctan2(x, 1 - x).sum(),
    ],
)
@pytest.mark.parametrize("x", [[2.0, 0, 3, 4, 5], [2.0, 0, 3, 0, 0]])
def test_at_zeros(function, x):
    assert_gradients_right(function, np.array(x))


@pytest.mark.parametrize("x", [[2.0, 0, 3, 4, 5, 6], [0.0, 2, 0, 0, 3, 4], [0.0, 5, 0, 7, 0, 0]])
def test_products_at_repeated_positions_are_right_at_zeros_in_every_order(x):
    positions = np.array([0, 1, -3, 1, 0, 2])

    def scattered(x):
        return (x[3:].at[positions].multiply(x) * [2, 3, 5]).sum()

    def spelled_out(x):
        return 2 * x[3] * x[0] * x[2] * x[4] + 3 * x[4] * x[1] * x[3] + 5 * x[5] * x[5]

    def slope(function):
        return lambda x: tk.grad(function)(x) @ np.arange(1.0, 7)

    for _ in range(4):
        scattered, spelled_out = slope(scattered), slope(spelled_out)
        found, expected = (tk.jit(it, backend="reference") for it in (scattered, spelled_out))
        assert found(np.array(x)) == expected(np.array(x))


def test_products_at_positions_with_several_free_axes():
    axes = {0: "a", 1: "b", 2: "c"}

    @tk.jit(free={"factors": axes, "positions": axes}, backend="reference")
    def slopes(factors, positions):
        return tk.grad(lambda it: tk.ops.ones(2).at[positions].multiply(it).sum())(factors)

    found = slopes(np.array([[[2.0, 0], [3, 5]]]), np.array([[[0, 0], [1, 0]]]))
    assert_same(found, np.array([[[0.0, 10], [1, 0]]]))


def test_ties_share_and_saturation_gives_no_nan():
    x = np.array([3.0, 3, -1000, 0])
    assert_same(tk.grad(lambda x: x.max())(x), np.array([0.5, 0.5, 0, 0]))
    assert_same(tk.grad(lambda x: tk.ops.maximum(x, x).sum())(x), np.ones(4))
    assert_same(tk.grad(lambda x: tk.ops.relu(x).sum())(x), np.array([1.0, 1, 0, 0]))
    assert_same(tk.grad(lambda x: tk.ops.sigmoid(x)[2:].sum())(x), np.array([0, 0, 0, 0.25]))
    assert_same(tk.grad(lambda x: (x * tk.ops.stop_gradient(x)).sum())(x), x)

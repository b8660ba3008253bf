import re

import numpy as np
import pytest
from onnx_models import model
from ranks import failure_of, on_ranks

import tensorkiln as tk
from tensorkiln import ops

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(11, 6)), RNG.integers(0, 3, 11)
W = {"a": RNG.normal(size=(6, 4)), "b": RNG.normal(size=(4, 3))}
DENSE = model("(double[n, 6] x, double[6, 4] a) => (y) { h = MatMul(x, a) y = Softmax(h) }")


def cross_entropies(logits, y):
    return -ops.log_softmax(logits)[ops.arange(y.shape[0]), y]


def mean_loss(w, x, y):
    return cross_entropies(ops.tanh(x @ w["a"]) @ w["b"], y).mean()


def sum_with_a_penalty(w, x, y):
    chosen = ops.take_along_axis(x @ w["a"] @ w["b"], y[:, None], 1)
    return (chosen**2).sum() + (w["a"] ** 2).sum() / x.shape[0]


def masked_mean(w, x, y):
    errors = ((x @ w["a"] @ w["b"] - ops.one_hot(y, 3)) ** 2).sum(1)
    return ops.where(y > 0, errors, 0).sum() / (y > 0).sum() + errors.max()


def batch_norm(w, x, y):
    hidden = x @ w["a"]
    return cross_entropies((hidden - hidden.mean(0)) / hidden.std(0) @ w["b"], y).mean()


def embedding_and_attention(w, x, y):
    tokens = w["a"][ops.stack([y, y + 2], 1)] + x[:, :2, None]
    mixed = ops.softmax(tokens @ tokens.transpose(0, 2, 1)) @ tokens
    by_time = ops.layer_norm(mixed).transpose(1, 0, 2).reshape(-1, 4)
    return ops.sin(by_time @ w["b"]).reshape(-1).mean()


def convolution(w, x, y):
    images = ops.einsum("bi,bj->bij", x, x)[:, None]
    features = ops.max_pool(ops.conv(images, w["a"].reshape(6, 1, 2, 2)), (2, 2))
    return cross_entropies(features.reshape(-1, 6, 4).mean(1) @ w["b"], y).mean()


def loop_and_branch(w, x, y):
    def advance(state):
        turn, hidden = state
        return turn + 1, ops.tanh(hidden @ w["b"] @ w["b"].T + x @ w["a"] - hidden.mean())

    _, hidden = tk.while_loop(lambda it: it[0] < 3, advance, (0, ops.zeros((x.shape[0], 4))))
    return tk.switch(y.sum() % 2, [lambda it: it.mean(), lambda it: (it**2).sum()], hidden)


def onnx_model(w, x, y):
    return (tk.load(DENSE)(x, w["a"])["y"] @ w["b"]).mean()


LOSSES = [
    *(mean_loss, sum_with_a_penalty, masked_mean, batch_norm),
    *(embedding_and_attention, convolution, loop_and_branch, onnx_model),
]


def trained(loss, compile, parts):
    """The parts of the batch change from step to step."""
    adam = tk.Adam(0.05)

    def step(w, state, x, y):
        value, gradients = tk.value_and_grad(loss)(w, x, y)
        return value, gradients, *adam.step(w, gradients, state)

    compiled, w, state, history = compile(step), W, adam.init(W), []
    for part in parts:
        value, gradients, w, state = compiled(w, state, X[part], Y[part])
        history += [value, *gradients.values(), *w.values()]
    return np.concatenate(history, axis=None)


def train_together(comm):
    histories = []
    for _ in range(comm.Get_rank()):  # what only this rank has traced must make no difference
        tk.jit(loop_and_branch, free={"x": 0}).graph(W, X, Y)
    for loss in LOSSES:
        cuts = (5, 10, 1 if loss is masked_mean else 0, 3)  # nothing has no maximum
        parts = [slice(cut, None) if comm.Get_rank() else slice(cut) for cut in cuts]
        histories.append(trained(loss, lambda step: tk.data_parallel(step, ("x", "y")), parts))
    return histories


@pytest.fixture(scope="module")
def on_two_ranks():
    return on_ranks(2, train_together)


@pytest.mark.parametrize("loss", LOSSES)
def test_two_ranks_with_unequal_parts_match_one_with_the_whole_batch(loss, on_two_ranks):
    alone = trained(loss, lambda step: tk.jit(step, backend="reference"), [slice(None)] * 4)
    first, second = (histories[LOSSES.index(loss)] for histories in on_two_ranks)
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(first, alone, rtol=1e-8, atol=1e-10)


REFUSED = {
    "pairs the examples": lambda x, y: (x @ x.T).sum(),
    "CumSum|cumsum": lambda x, y: ops.cumsum(x, 0),
    "sort.*across examples": lambda x, y: ops.sort(y),
    "index.*across examples": lambda x, y: x[0],
    "index.*across": lambda x, y: x[y],
    "how many examples|across": lambda x, y: x[::-1],
    "place in the batch": lambda x, y: y * ops.arange(y.shape[0]),
    "result.*place in the batch": lambda x, y: ops.arange(y.shape[0]),
    "argmax.*place in the batch": lambda x, y: x.argmax(0),
    "index.*place in the batch": lambda x, y: ops.asarray(X)[ops.arange(y.shape[0])],
    "not named as a part": lambda x, y: x * X[:2],
    "meets float64": lambda x, y: ops.broadcast_to(X[:2], x.shape),
    "different orders": lambda x, y: x.reshape(-1) + x.T.reshape(-1),
    "keep the examples apart": lambda x, y: x.reshape(6, -1),
    "not a multiple": lambda x, y: ops.zeros(y.shape[0] + 1),
    "all_reduce is for": lambda x, y: tk.all_reduce(x.sum()),
}


def try_everything(comm):
    rank = comm.Get_rank()
    x, y = X[2 * rank : 2 * rank + 2], Y[2 * rank : 2 * rank + 2]
    step = tk.data_parallel(mean_loss, ("x", "y"))
    mean = tk.data_parallel(lambda x: x.mean(), "x")
    mean(x)
    either = tk.data_parallel(lambda x, f: f(x).sum(), "x", static_argnames="f")
    in_any_order = dict(sorted({"a": 1, "b": 10}.items(), reverse=rank == 1))
    failures = {
        "shape of 'x' must be the same": failure_of(mean, x[:, rank:]),
        "what the step computes": failure_of(either, x, ops.sin if rank else ops.cos),
        "order of the arguments": failure_of(
            tk.data_parallel(lambda x, d: x, "x"), x, in_any_order
        ),
        "'0' of 1.*rank 1 at .*'1' of 1": failure_of(tk.all_reduce, {rank: 1.0}),
        "argument 'w.a' must be the same": failure_of(step, W | {"a": W["a"] + rank}, x, y),
        "reads from around it": failure_of(tk.data_parallel(lambda x: x.sum() * rank, "x"), x),
        "rank 2: .*index 9 is out of range": failure_of(step, W, x, y * 0 + 9 * (rank == 2)),
        "rank 1: ": failure_of(step, W, x, y[: 2 - (rank == 1)]),
        "cannot be traced": failure_of(tk.jit(step), W, x, y),
        "batch is given as": failure_of(tk.data_parallel, mean_loss, [0]),
        r"float64\[1\], but rank 1 at .*float64\[2\]": failure_of(tk.all_reduce, X[0, : rank + 1]),
        "cannot combine by 'mean'": failure_of(tk.all_reduce, x, "mean"),
    }
    for message, function in REFUSED.items():
        failures[message] = failure_of(tk.data_parallel(function, ("x", "y")), x, y)

    state = {"scale": 1.0}
    scaled = tk.data_parallel(lambda x: x.sum() * state["scale"], "x")
    totals = []
    for state["scale"] in 1.0, 2.0, 3.0:
        totals.append(scaled(x))
    state["scale"] = rank
    failures["step reads from around it"] = failure_of(scaled, x)

    by_columns = tk.data_parallel(lambda x: (x - x.mean(1, keepdims=True), x.min() < 0), {"x": 1})
    own = {"f": np.float32([rank, np.nan if rank == 1 else 0]), "b": np.array([rank == 2, False])}
    pair = comm.Split(rank // 2)
    return failures, {
        "loss": step(W, x, y),
        "after changes of state": totals,
        "by columns": by_columns(x.T),
        "traced": tk.jit(lambda it: tk.all_reduce(it * 2) + 1)(np.int32([rank])),
        "in any order": tk.all_reduce(in_any_order),
        "max": tk.all_reduce(own, "max"),
        "pair": tk.all_reduce(np.float16(rank + 1), "prod", pair),
        "explained": str(step.program(W, x, y).explain()),
    }


@pytest.fixture(scope="module")
def on_three_ranks():
    return on_ranks(3, try_everything)


def test_what_cannot_be_divided_or_fails_on_one_rank_raises_on_all(on_three_ranks):
    failures = on_three_ranks[0][0]
    assert all(theirs == failures for theirs, _ in on_three_ranks)
    for wanted, (kind, message) in failures.items():
        assert issubclass(kind, tk.Error), message
        assert re.search(wanted, message), message


def test_ranks_go_on_after_failures_and_results_keep_their_parts(on_three_ranks):
    for rank, (_, results) in enumerate(on_three_ranks):
        assert results["loss"] == pytest.approx(mean_loss(W, X[:6], Y[:6]))
        np.testing.assert_allclose(results["after changes of state"], X[:6].sum() * np.arange(1, 4))
        centred, has_negative = results["by columns"]
        np.testing.assert_allclose(centred.T, (X[:6] - X[:6].mean(0))[2 * rank : 2 * rank + 2])
        assert has_negative
        assert "AllReduce" in results["explained"]


def test_all_reduce_takes_any_type_traced_or_not(on_three_ranks):
    for rank, (_, results) in enumerate(on_three_ranks):
        np.testing.assert_array_equal(results["traced"], np.int32([7]), strict=True)
        assert results["in any order"] == {"a": 3, "b": 30}
        np.testing.assert_array_equal(results["max"]["f"], np.float32([2, np.nan]), strict=True)
        np.testing.assert_array_equal(results["max"]["b"], [True, False], strict=True)
        np.testing.assert_array_equal(results["pair"], np.float16([2, 2, 3][rank]), strict=True)

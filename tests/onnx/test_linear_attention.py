"""ONNX Runtime's linear attention and causal convolutions."""

import numpy as np
import pytest
from onnx_runtime import assert_agrees, assert_same, oracle
from transformer_cases import Node, cases, ints, normal

LINEAR = Node(
    "LinearAttention",
    {
        "q": normal("q", 2, 5, 4 * 3),
        "k": normal("k", 2, 5, 4 * 3) / 2,
        "v": normal("v", 2, 5, 4 * 6),
        "past": normal("past", 2, 4, 3, 6),
        "decay": -abs(normal("decay", 2, 5, 4)),
        "beta": abs(normal("beta", 2, 5, 4)) / 2,
    },
    2,
    {"q_num_heads": 4, "kv_num_heads": 4},
)
GATE = Node(
    "LinearAttentionGate",
    {"a": normal("a", 2, 5, 4) * 9, "bias": normal("bias", 4), "scale": normal("scale", 4)}
    | {"b": normal("b", 2, 5, 4)},
    2,
)


def delta_net(*tokens):
    inputs = {name: normal(name, *tokens, 2, 3) / 2 for name in "qk"}
    inputs |= {"v": normal("v", *tokens, 4, 6), "offsets": None}
    inputs |= {"decay": -abs(normal("decay", *tokens, 4)), "beta": normal("beta", *tokens, 4) / 2}
    inputs |= {"state": normal("state", 2, 4, 6, 3)}
    inputs |= dict.fromkeys(["a_log", "dt_bias", "counts", "active"])
    return Node("GatedDeltaNet", inputs, 2)


BATCHED, FLAT = delta_net(2, 5), delta_net(10)
RAGGED = FLAT.but(offsets=ints([0, 7, 10]))
ACTIVATED = {"a_log": normal("a_log", 4), "dt_bias": normal("dt_bias", 4), "qk_l2_norm": 1}
CONV = Node(
    "CausalConvWithState",
    {"x": normal("x", 2, 6, 5), "w": normal("w", 6, 1, 3), "b": normal("b", 6)}
    | {"past": normal("past", 2, 6, 2)},
    2,
    stored=("w", "b"),
)
RAGGED_CONV = Node(
    "VarlenCausalConvWithState",
    {"x": normal("x", 8, 6), "w": normal("w", 6, 1, 3), "offsets": ints([0, 1, 8])}
    | {"b": normal("b", 6), "past": normal("past", 2, 6, 2), "counts": None},
    2,
    stored=("w", "b"),
)

COMPILED = {
    "ragged convolution": RAGGED_CONV.but(activation="silu"),
}
CASES = COMPILED | {
    "gated delta": LINEAR,
    "several chunks": delta_net(2, 37).but(qk_l2_norm=1),
    "one token by column": delta_net(2, 1).but(decay=-abs(normal("decay", 2, 1, 4, 3))),
    "one token": LINEAR.but(**{n: x[:, :1] for n, x in LINEAR.inputs.items() if n != "past"}),
    "equal keys": delta_net(2, 32).but(
        k=np.ones((2, 32, 2, 3), np.float32),
        beta=np.full((2, 32, 4), 1.9, np.float32),
        decay=None,
        update_rule="delta",
        qk_l2_norm=1,
    ),
    "total decay": LINEAR.but(decay=np.where(normal("d", 2, 5, 4) > 0, -np.inf, np.float32(-0.01))),
    "linear": LINEAR.but(update_rule="linear", past=None, decay=None, beta=None, scale=0.3),
    "gated by feature": LINEAR.but(update_rule="gated", decay=normal("d", 2, 5, 12), beta=None),
    "one rate": LINEAR.but(update_rule="delta", decay=None, beta=normal("beta", 2, 5, 1)),
    "more queries": LINEAR.but(q=normal("q", 2, 5, 24), q_num_heads=8),
    "fewer queries and keys": LINEAR.but(
        q=normal("q", 2, 5, 6), k=normal("k", 2, 5, 6), q_num_heads=2
    ),
    "gate": GATE,
    "gate with rows of parameters": GATE.but(bias=normal("b", 1, 4), scale=normal("s", 1, 1, 4)),
    "decay alone": GATE.but(1, b=None),
    "batched": BATCHED,
    "ragged": RAGGED.but(gate_activation="softplus", beta_activation="sigmoid", **ACTIVATED),
    "no state": BATCHED.but(state=None, update_rule="delta", decay=None, scale=0.5),
    "equal lengths": FLAT.but(update_rule="gated", beta=None),
    "an empty sequence": FLAT.but(offsets=ints([0, 0, 10])),
    "packed": BATCHED.but(q=normal("q", 2, 5, 36) / 2, k=None, v=None),
    "bounded decay": BATCHED.but(
        decay=normal("decay", 2, 5, 4, 3), gate_activation="kda", gate_lower_bound=-2.0, **ACTIVATED
    ).but(dt_bias=normal("dt_bias", 12)),
    "captured": RAGGED.but(3, counts=ints([2, 9]), state_update_capacity=4),
    "not captured": BATCHED.but(3, counts=ints([2, 9]), active=ints([0]), state_update_capacity=2),
    "convolution": CONV.but(activation="swish"),
    "dilated": CONV.but(dilation=2, past=None, b=None),
    "channels last": CONV.but(
        x=normal("x", 2, 5, 2, 3), past=normal("past", 2, 2, 2, 3), channels_last=1
    ),
    "captured inputs": RAGGED_CONV.but(3, counts=ints([3, 2]), state_update_capacity=3),
}


@cases(CASES)
def test_results(node):
    node.agrees()


@cases(COMPILED)
def test_compiled_results(node):
    node.agrees("cpu")


@cases({name: CASES[name] for name in ["ragged", "gate", "ragged convolution"]})
def test_half_precision(node):
    node.halved("state", "a_log", "dt_bias", "bias", "scale").agrees(tolerance=4e-3)


def test_one_program_serves_prompts_and_single_tokens():
    source, feeds = delta_net(2, 1).but(qk_l2_norm=1).model()
    for info in source.graph.input:
        for axis, size in enumerate(info.type.tensor_type.shape.dim):
            if axis != 1 or info.name == "state":
                size.dim_value = feeds[info.name].shape[axis]
    program = assert_agrees(source, feeds)
    _, feeds = delta_net(2, 37).model()
    assert_same(list(program.run(feeds).values()), oracle(source).run(None, feeds))


def test_no_tokens_leave_the_state_as_it_is():
    empty = {name: x[:, :0] for name, x in LINEAR.inputs.items() if name != "past"}
    y, state = LINEAR.but(**empty).run()
    assert y.shape == (2, 0, 24)
    np.testing.assert_array_equal(state, LINEAR.inputs["past"])


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (LINEAR.but(decay=None), "'gated_delta' needs decay"),
        (LINEAR.but(update_rule="other"), "cannot be 'other'"),
        (LINEAR.but(kv_num_heads=5), "do not divide into"),
        (LINEAR.but(q=normal("q", 2, 5, 18), q_num_heads=6), "6 heads do not divide into 4 groups"),
        (LINEAR.but(past=normal("past", 2, 4, 6, 3)), "the past state must have shape"),
        (LINEAR.but(state_window=2), "state_window"),
        (FLAT.but(offsets=ints([0, 7, 9])), "last offset must be at least 10"),
        (FLAT.but(offsets=ints([0, 12, 10])), "length must be at least 0"),
        (FLAT.but(state=None), "needs an initial state"),
        (BATCHED.but(gate_activation="softplus"), "needs a_log and dt_bias"),
        (BATCHED.but(state_update_capacity=2), "state_update_capacity is 2"),
        (CONV.but(ndim=2), "ndim"),
    ],
)
def test_refusals(node, message):
    node.is_refused(message)

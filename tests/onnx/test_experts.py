"""Mixtures of experts, with float and with quantised weights."""

import numpy as np
import pytest
from transformer_cases import Node, cases, codes, normal

EXPERTS, WIDTH, INNER = 4, 32, 64
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1}
TOKENS = {"x": normal("x", 2, 3, WIDTH), "router": normal("router", 6, EXPERTS)}


def mixture(gated=False):
    inputs = TOKENS | {
        "w1": normal("w1", EXPERTS, INNER * (1 + gated), WIDTH) / 4,
        "b1": normal("b1", EXPERTS, INNER * (1 + gated)),
        "w2": normal("w2", EXPERTS, WIDTH, INNER),
        "b2": normal("b2", EXPERTS, WIDTH),
        "w3": None,
    }
    return Node("MoE", inputs, 1, {"k": 2} | (SWIGLU if gated else {}), tuple(inputs)[2:])


def quantized(bits, block=0, has_zeros=False):
    inputs, zeros = dict(TOKENS), {}
    for layer, (outputs, depth) in enumerate([(2 * INNER, WIDTH), (WIDTH, INNER)], 1):
        table = (outputs, depth // block) if block else (outputs,)
        inputs[f"w{layer}"] = codes(f"w{layer}", np.uint8, EXPERTS, outputs, depth * bits // 8)
        inputs[f"s{layer}"] = (1 + abs(normal(f"s{layer}", EXPERTS, *table))) / 2**bits
        inputs[f"b{layer}"] = normal(f"b{layer}", EXPERTS, outputs)
        packed = codes(f"z{layer}", np.uint8, EXPERTS, *table[:-1], -(-table[-1] * bits // 8))
        zeros[f"z{layer}"] = packed if has_zeros else None
    inputs |= dict.fromkeys(["w3", "s3", "b3"]) | zeros | {"z3": None, "shares": None}
    attributes = {"k": 2, "expert_weight_bits": bits, **SWIGLU}
    attributes |= {"block_size": block} if block else {}
    return Node("QMoE", inputs, 1, attributes, tuple(inputs)[2:-1])


PLAIN, SHARES = mixture(), abs(normal("shares", 6, EXPERTS))
COMPILED = {
    "swiglu": mixture(True).but(swiglu_limit=1.5, activation_alpha=1.702, activation_beta=1.0),
    "blocks": quantized(4, 32, has_zeros=True),
}
CASES = COMPILED | {
    "relu": PLAIN,
    "gelu": PLAIN.but(activation_type="gelu", k=1, b1=None, b2=None),
    "silu": PLAIN.but(activation_type="silu", k=4, x=normal("x", 6, WIDTH)),
    "identity": PLAIN.but(activation_type="identity", normalize_routing_weights=1),
    "fed weights": PLAIN.but(stored=()),
    "ties": PLAIN.but(router=np.zeros((6, EXPERTS), np.float32)),
    "older shapes": PLAIN.but(
        w1=normal("w1", EXPERTS, WIDTH, INNER), w2=normal("w2", EXPERTS, INNER, WIDTH)
    ),
    "nibbles": quantized(4),
    "nibbles with zeros": quantized(4, has_zeros=True),
    "bytes": quantized(8),
    "bytes with zeros": quantized(8, has_zeros=True),
    "two bits": quantized(2, 16),
    "fed codes": quantized(4, 16).but(stored=()),
    "shares": quantized(4).but(shares=SHARES),
    "normalised shares": quantized(4).but(shares=SHARES, normalize_routing_weights=1),
}


@cases(CASES)
def test_results(node):
    node.agrees()


@cases(COMPILED)
def test_compiled_results(node):
    assert "NumPy" not in str(node.agrees("cpu").explain())


@cases({"nibbles": quantized(4, 32).but(accuracy_level=4), "bytes": quantized(8, 32)})
def test_activations_that_onnx_runtime_rounds_to_bytes(node):
    node.agrees(tolerance=2e-2)


@cases({name: CASES[name] for name in ["relu", "nibbles"]})
def test_half_precision(node):
    node.halved().agrees(tolerance=4e-3)


def test_an_expert_sees_only_its_own_tokens():
    """The last expert gets no token, so its weights cannot make a NaN."""
    router, weights = TOKENS["router"].copy(), PLAIN.inputs["w1"].copy()
    router[:, -1], weights[-1] = -9, np.nan
    assert np.isfinite(PLAIN.but(router=router, w1=weights).run()).all()


def test_no_tokens():
    (y,) = PLAIN.but(x=TOKENS["x"][:0], router=TOKENS["router"][:0]).run()
    assert y.shape == (0, 3, WIDTH)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (PLAIN.but(k=5), "cannot choose 5 of 4 experts"),
        (PLAIN.but(router=normal("r", 5, EXPERTS)), "scores must have shape"),
        (PLAIN.but(w1=normal("w1", 3, INNER, WIDTH)), "weights must have shape"),
        (PLAIN.but(activation_type="geglu"), "cannot be 'geglu'"),
        (PLAIN.but(w3=PLAIN.inputs["w1"]), "fc3_experts_weights"),
        (PLAIN.but(use_sparse_mixer=1), "use_sparse_mixer"),
        (mixture(True).but(swiglu_fusion=2), "swiglu_fusion"),
        (quantized(4).but(expert_weight_bits=3), "cannot have 3 bits"),
        (quantized(4).but(quant_type="fp4"), "must be integers"),
        (quantized(4, 32).but(block_size=16), "scales must have shape"),
    ],
)
def test_refusals(node, message):
    node.is_refused(message)

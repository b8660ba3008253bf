"""ONNX Runtime's multi-head attention, rotary embeddings and fused embedding layer."""

import numpy as np
import pytest
from native import kinds
from onnx_runtime import assert_same, oracle
from transformer_cases import Node, cases, codes, ints, normal

LOWEST = float(np.finfo(np.float32).min)
FLAGS = ints([[1, 1, 0, 1, 0], [0, 0, 1, 2, -1]])

ATTENTION = Node(
    "Attention",
    {"x": normal("x", 2, 5, 7), "w": normal("w", 7, 36) / 2, "b": normal("b", 36)}
    | dict.fromkeys(["mask", "past", "bias"]),
    attributes={"num_heads": 3},
    stored=("w", "b"),
)
PAST = normal("past", 2, 2, 3, 4, 4)
QUANTIZED = Node(
    "QAttention",
    {
        "x": codes("x", np.uint8, 2, 5, 8),
        "w": codes("w", np.int8, 8, 36, high=128) - np.int8(64),
        "b": normal("b", 36),
        "x_scale": np.float32(0.01),
        "w_scale": np.float32(0.01),
        "mask": ints([5, 2]),
        "x_zero": np.uint8(120),
        "w_zero": None,
        "past": None,
    },
    attributes={"num_heads": 3},
    stored=("w", "b", "w_scale", "w_zero"),
)
MULTI_HEAD = Node(
    "MultiHeadAttention",
    {"q": normal("q", 2, 3, 12), "k": normal("k", 2, 5, 12), "v": normal("v", 2, 5, 12)}
    | dict.fromkeys(["b", "mask", "bias", "past_k", "past_v", "filled", "beams"]),
    attributes={"num_heads": 3},
)
PASTS = {name: normal(name, 2, 3, 6, 4) for name in ("past_k", "past_v")}
TOKEN = {name: normal(name, 2, 1, 12) for name in "qkv"}
READY = {name: normal(name, 2, 3, 5, 4) for name in "kv"}
BEAMS = ints([[[0, 1, 1, 0, 0, 0], [1, 0, 1, 0, 0, 0]]])
ONE_TOKEN = Node(
    "DecoderMaskedMultiHeadAttention",
    TOKEN
    | {"mask": None, "bias": None, **PASTS, "filled": ints([4])}
    | dict.fromkeys(["width", "beams", "b"]),
    3,
    {"num_heads": 3, "past_present_share_buffer": 1},
)
TABLES = {"cos": normal("cos", 9, 4), "sin": normal("sin", 9, 4)}
ROTARY = Node(
    "RotaryEmbedding",
    {"x": normal("x", 2, 3, 24), "at": np.array([[0, 8, 2], [5, 5, 1]]), **TABLES},
    stored=("cos", "sin"),
)
MULTIMODAL = Node(
    "MRotaryEmbedding",
    ROTARY.inputs | {"at": codes("at", np.int64, 3, 2, 3, high=9)},
    attributes={"num_heads": 3, "mrope_section": [1, 2, 1]},
)
WEIGHTS = {"words": (11, 6), "places": (7, 6), "segments": (2, 6), "gamma": (6,), "beta": (6,)}
IDS = {"ids": codes("ids", np.int32, 2, 5, high=11), "kinds": ints(FLAGS > 0)}
EMBED = Node(
    "EmbedLayerNormalization",
    IDS
    | {name: normal(name, *shape) for name, shape in WEIGHTS.items()}
    | {"mask": FLAGS, "at": None},
    3,
    stored=tuple(WEIGHTS),
)


def quantized_embedding(dtype):
    inputs = IDS | {name: codes(name, dtype, *shape) for name, shape in WEIGHTS.items()}
    inputs |= {"mask": FLAGS}
    inputs |= {f"{name}_scale": abs(normal(name)) / 50 for name in WEIGHTS}
    inputs |= {f"{name}_zero": codes(name, dtype) for name in WEIGHTS}
    return Node("QEmbedLayerNormalization", inputs, 2, stored=tuple(inputs)[2:7])


COMPILED = {
    "past": ATTENTION.but(2, past=PAST, unidirectional=1, mask=codes("m", np.int32, 2, 9, high=2)),
    "quantized": QUANTIZED,
    "everything": MULTI_HEAD.but(
        4, b=normal("b", 36), bias=normal("s", 1, 3, 3, 11), mask=ints([9, 11]), **PASTS
    ),
    "beams": ONE_TOKEN.but(width=ints([2]), beams=BEAMS, b=normal("b", 36)),
    "interleaved": ROTARY.but(interleaved=1, num_heads=2, rotary_embedding_dim=8),
    "embedding": EMBED,
}
CASES = COMPILED | {
    "plain": ATTENTION,
    "fed weights": ATTENTION.but(stored=(), scale=0.3),
    "ends and starts": ATTENTION.but(mask=ints([5, 4, 2, 0])),
    "ends beyond the keys": ATTENTION.but(mask=ints([7, 0]), mask_filter_value=-2.0),
    "ends and offsets": ATTENTION.but(mask=ints([3, 4, 0, 5, 10, 0, 5, 10])),
    "flags": ATTENTION.but(mask=FLAGS, mask_filter_value=-1.5),
    "one flag": ATTENTION.but(mask=ints([[0]]), mask_filter_value=LOWEST),
    "a flag for each sequence": ATTENTION.but(mask=ints([[0], [1]]), mask_filter_value=LOWEST),
    "flags for each query": ATTENTION.but(mask=codes("m", np.int32, 2, 5, 5, high=2)),
    "causal with all keys hidden": ATTENTION.but(
        mask=FLAGS, unidirectional=1, mask_filter_value=LOWEST
    ),
    "wider values": ATTENTION.but(qkv_hidden_sizes=[9, 9, 18]),
    "present alone": ATTENTION.but(2),
    "empty past": ATTENTION.but(2, past=PAST[:, :, :, :0], unidirectional=1),
    "bias by sequence": ATTENTION.but(bias=normal("s", 2, 1, 5, 5), mask=FLAGS),
    "bytes by column": QUANTIZED.but(
        2,
        w=codes("w", np.uint8, 8, 36),
        w_scale=abs(normal("s", 36)) / 200,
        w_zero=codes("z", np.uint8, 36),
        past=PAST,
        mask=None,
        unidirectional=1,
    ),
    "cross": MULTI_HEAD.but(v=normal("v", 2, 5, 18), b=normal("b", 42), scale=0.2),
    "cross with flags": MULTI_HEAD.but(4, mask=FLAGS),
    "causal with more keys": MULTI_HEAD.but(4, unidirectional=1, mask=FLAGS),
    "causal with fewer keys": MULTI_HEAD.but(4, unidirectional=1, q=normal("q", 2, 7, 12)),
    "ready keys": MULTI_HEAD.but(3, b=normal("b", 36), **READY),
    "next token": MULTI_HEAD.but(4, unidirectional=1, **TOKEN, **PASTS),
    "buffer": MULTI_HEAD.but(4, filled=ints([3]), **TOKEN, **PASTS),
    "buffer with beams": MULTI_HEAD.but(4, filled=ints([3]), beams=BEAMS, **TOKEN, **PASTS),
    "prompt into a buffer": MULTI_HEAD.but(
        3, q=normal("q", 2, 5, 12), filled=ints([0]), unidirectional=1, **PASTS
    ),
    "one token": ONE_TOKEN.but(4, output_qk=1, mask=FLAGS, bias=normal("s", 1, 3, 1, 5)),
    "first token": ONE_TOKEN.but(filled=ints([0])),
    "one token across": ONE_TOKEN.but(
        1, past_k=None, past_v=None, filled=None, past_present_share_buffer=0, mask=FLAGS, **READY
    ),
    "rotary": ROTARY,
    "rotary from an offset": ROTARY.but(at=np.array([6]), stored=(), scale=2.0),
    "rotary from a scalar": ROTARY.but(at=np.array(1), x=normal("x", 2, 5, 3, 8)),
    "part of split heads": ROTARY.but(
        x=normal("x", 2, 2, 3, 11), num_heads=2, rotary_embedding_dim=8
    ),
    "sections": MULTIMODAL.but(scale=1.5),
    "sections in turn": MULTIMODAL.but(mrope_layout=1, interleaved=1, mrope_section=[2, 1, 1]),
    "uneven turns": MULTIMODAL.but(mrope_layout=1, mrope_section=[0, 0, 4]),
    "no segments": EMBED.but(2, kinds=None, segments=None, mask=None, epsilon=0.1),
    "shared positions": EMBED.but(at=ints([[6, 0, 1, 1, 3]])),
    "own positions": EMBED.but(at=codes("at", np.int32, 2, 5, high=7)),
    "signed embeddings": quantized_embedding(np.int8),
    "unsigned embeddings": quantized_embedding(np.uint8),
}


@cases(CASES)
def test_results(node):
    node.agrees()


@cases(COMPILED)
def test_compiled_results(node):
    node.agrees("cpu")


@cases({name: CASES[name] for name in ["past", "cross", "rotary", "sections", "embedding"]})
def test_half_precision(node):
    node.halved().agrees(tolerance=4e-3)


@pytest.mark.parametrize("options", [{"mask_filter_value": LOWEST}, {"unidirectional": 1}])
def test_attention_is_one_kernel_for_every_batch_and_length(options):
    node = ATTENTION.but(mask=ints([5, 2]), **options)
    program = node.agrees("cpu")
    assert "attention" in kinds(program)
    source, feeds = node.but(x=normal("x", 3, 37, 7), mask=ints([37, 0, 20])).model()
    assert_same(list(program.run(feeds).values()), oracle(source).run(None, feeds))


def test_a_bias_that_hides_every_key_gives_nan():
    bias = normal("s", 1, 3, 3, 5)
    bias[0, 1, 2] = -np.inf
    node = MULTI_HEAD.but(bias=bias)
    node.agrees()
    assert np.isnan(node.run()[0]).sum() == 2 * 4


def test_packed_inputs_give_what_separate_ones_do():
    """ONNX Runtime has these forms only on GPUs."""
    q, k, v = (normal(name, 2, 5, 3, 4) for name in "qkv")
    flat = {"q": q.reshape(2, 5, 12), "k": k.reshape(2, 5, 12), "v": v.reshape(2, 5, 12)}
    source, feeds = MULTI_HEAD.but(**flat).model()
    expected = oracle(source).run(None, feeds)
    assert_same(MULTI_HEAD.but(q=np.stack([q, k, v], 3), k=None, v=None).run(), expected)
    assert_same(MULTI_HEAD.but(q=flat["q"], k=np.stack([k, v], 3), v=None).run(), expected)
    packed = ONE_TOKEN.but(q=np.concatenate(list(TOKEN.values()), 2), k=None, v=None)
    assert_same(packed.run(), ONE_TOKEN.run())


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (ATTENTION.but(num_heads=5), "do not divide into 15 heads"),
        (ATTENTION.but(num_heads=0), "cannot be 0 heads"),
        (ATTENTION.but(qkv_hidden_sizes=[9, 12, 15]), "the keys must have shape"),
        (ATTENTION.but(qkv_hidden_sizes=[12, 12]), "three positive sizes"),
        (ATTENTION.but(do_rotary=1), "do_rotary"),
        (ATTENTION.but(mask=ints([1, 2, 3])), "for 2 sequences cannot list 3 positions"),
        (ATTENTION.but(mask=ints([1, -1])), "negative position"),
        (ATTENTION.but(mask=FLAGS[:, :4]), "do not broadcast"),
        (ATTENTION.but(mask=np.ones((2, 1, 5, 5), np.int32)), "cannot have 4 axes"),
        (ATTENTION.but(2, past=PAST[:, :1]), "the past must have shape"),
        (ATTENTION.but(bias=normal("s", 2, 3, 5, 4)), "the attention bias must have shape"),
        (MULTI_HEAD.but(v=None), "keys and values must be given together"),
        (MULTI_HEAD.but(b=normal("b", 30)), "the bias must have shape"),
        (MULTI_HEAD.but(past_k=PASTS["past_k"]), "must be given together"),
        (ONE_TOKEN.but(filled=ints([6])), "7 tokens do not fit a cache for 6"),
        (ONE_TOKEN.but(filled=ints([-1])), "-1 is negative"),
        (ONE_TOKEN.but(q=normal("q", 2, 2, 12)), "the query must have shape"),
        (ONE_TOKEN.but(width=ints([2])), "beam_width is 2"),
        (ONE_TOKEN.but(beams=BEAMS * 2), "must be at most 1, not 2"),
        (ROTARY.but(at=np.array([7])), "index 9 is out of range"),
        (ROTARY.but(at=np.array([-1])), "a position must be at least 0, not -1"),
        (ROTARY.but(num_heads=3, rotary_embedding_dim=10), "cannot take 5|cannot rotate"),
        (MULTIMODAL.but(mrope_section=[1, 1, 1]), "sections have 3 pairs"),
        (EMBED.but(ids=IDS["ids"] - 11), "a word id must be at least 0"),
        (EMBED.but(places=normal("p", 4, 6)), "5 tokens, but embeddings for only 4"),
        (EMBED.but(segments=None), "must be given together"),
    ],
)
def test_refusals(node, message):
    node.is_refused(message)

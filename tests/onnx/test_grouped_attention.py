"""GroupQueryAttention and SparseAttention: prompts, later tokens, and the kinds of cache."""

import numpy as np
import onnxruntime
import pytest
from onnx_runtime import assert_same, oracle
from transformer_cases import Node, cases, codes, ints, normal

import tensorkiln as tk
import tensorkiln.compat.onnxruntime as stand_in

HEADS, KV_HEADS, SIZE = 6, 2, 16
OPTIONAL = ["cos", "sin", "at", "bias", "sinks", "k_scale", "v_scale", "q_norm", "k_norm", "counts"]
ROTARY = {"cos": normal("cos", 12, 8), "sin": normal("sin", 12, 8), "do_rotary": 1}


def step(tokens, ends, capacity=None, total=None, size=SIZE):
    """A call after which the sequences have `ends` tokens. Without a capacity there is no past."""
    batch = len(ends)
    inputs = {"q": normal("q", batch, tokens, HEADS * size)}
    inputs |= {name: normal(name, batch, tokens, KV_HEADS * size) for name in "kv"}
    for name in "past_k", "past_v":
        inputs[name] = None if capacity is None else normal(name, batch, KV_HEADS, capacity, size)
    inputs |= {"last": ints(ends) - 1, "total": ints(total or max(ends))} | dict.fromkeys(OPTIONAL)
    attributes = {"num_heads": HEADS, "kv_num_heads": KV_HEADS}
    return Node("GroupQueryAttention", inputs, 3, attributes, ("cos", "sin"))


def packed(node):
    return node.but(q=np.concatenate([node.inputs[it] for it in "qkv"], 2), k=None, v=None)


def quantized(node, bits, kind):
    batch, _, capacity, _ = node.inputs["past_k"].shape
    shape, dtype = (batch, KV_HEADS, capacity, SIZE * bits // 8), np.int8 if bits == 8 else np.uint8
    scales = (1,) if kind == "PER_TENSOR" else (1, KV_HEADS, 1, SIZE)
    changes = {name: codes(name, dtype, *shape) for name in ("past_k", "past_v")}
    for name in "k_scale", "v_scale":
        changes[name] = (1 + abs(normal(name, *scales))) * np.float32(2 / 2**bits)
    return node.but(k_quant_type=kind, v_quant_type=kind, kv_cache_bit_width=bits, **changes)


PROMPT, PADDED = step(5, [5, 5]), step(5, [2, 5], 0)
TOKEN, LATER = step(1, [3, 7], 6), step(3, [7], 4)
NO_KEYS = np.zeros((1, 0, KV_HEADS * SIZE), np.float32)
COMPILED = {
    "padded window": packed(PADDED).but(local_window_size=2, **ROTARY),
    "everything": TOKEN.but(
        4,
        qk_output=2,
        softcap=2.0,
        sinks=normal("sinks", HEADS),
        bias=normal("bias", 2, 1, 1, 7),
        rotary_interleaved=1,
        **ROTARY,
    ),
    "nibbles": quantized(LATER, 4, "PER_CHANNEL"),
}
CASES = COMPILED | {
    "prompt": PROMPT,
    "padded prompt": PADDED.but(scale=0.1, **ROTARY),
    "prompt into a buffer": step(4, [4, 3], 9).but(**ROTARY),
    "first token": step(1, [1], 0),
    "token": packed(TOKEN).but(**ROTARY),
    "token into a buffer": step(1, [3, 7], 10).but(**ROTARY),
    "total is the capacity": step(1, [4], 10, total=10).but(**ROTARY),
    "later prompt": LATER.but(**ROTARY),
    "later prompt into a buffer": step(3, [7], 11).but(local_window_size=3),
    "lengths as a column": TOKEN.but(last=ints([[2], [6]]), total=ints([7])),
    "part of a head rotates": step(3, [7], 4, size=32).but(**ROTARY),
    "positions of a prompt": PROMPT.but(at=codes("at", np.int64, 2, 5, high=7), **ROTARY),
    "positions of a later prompt": LATER.but(at=np.array([[9, 0, 4]]), **ROTARY),
    "positions of tokens": TOKEN.but(at=np.array([[11], [2]]), **ROTARY),
    "window": TOKEN.but(local_window_size=4),
    "window of one": PROMPT.but(local_window_size=1),
    "softcap": PROMPT.but(softcap=0.5, bias=normal("bias", 1, HEADS, 5, 5)),
    "smooth": PADDED.but(smooth_softmax=1),
    "sinks": PROMPT.but(sinks=normal("sinks", HEADS) * 3, smooth_softmax=1, local_window_size=3),
    "scores": LATER.but(4, qk_output=1, softcap=1.0, local_window_size=2),
    "weights in a buffer": step(1, [3, 7], 10).but(4, qk_output=2),
    "bidirectional": PADDED.but(causal=0),
    "another layer's cache": step(3, [7], 7).but(k=NO_KEYS, v=NO_KEYS, **ROTARY),
    "bytes": quantized(TOKEN, 8, "PER_TENSOR").but(**ROTARY),
    "bytes from a prompt": quantized(step(4, [4], 6), 8, "PER_CHANNEL"),
}


@cases(CASES)
def test_results(node):
    node.agrees()


@cases(COMPILED)
def test_compiled_results(node):
    node.agrees("cpu")


@cases({name: CASES[name] for name in ["padded prompt", "token", "sinks"]})
def test_half_precision(node):
    node.halved().agrees(tolerance=4e-3)


def test_one_program_serves_a_whole_conversation():
    source, feeds = packed(step(1, [1], 0)).but(local_window_size=9).model()
    source.graph.input[0].type.tensor_type.shape.dim[2].dim_value = width = feeds["q"].shape[2]
    program, session = tk.compile(source, cache=False), oracle(source)
    assert "attention" in [step.kind for step in program.explain().steps]
    for capacity in 0, 40:
        end, caches = 0, [normal("past", 1, KV_HEADS, capacity, SIZE)] * 2
        for tokens in 17, 1, 1, 5, 1:
            end += tokens
            feeds = {"q": normal(f"q{end}", 1, tokens, width), "total": ints(end)}
            feeds |= {"last": ints([end - 1]), "past_k": caches[0], "past_v": caches[1]}
            y, *caches = program.run(feeds).values()
            assert_same([y, *caches], session.run(None, feeds))
    with pytest.raises(tk.Error, match="length must be at most 25"):
        program.run(feeds | {"last": ints([2**31 - 1])})


def test_a_buffers_unused_rows_may_hold_anything():
    node = step(1, [3, 7], 10)
    dirty = {name: node.inputs[name].copy() for name in ("past_k", "past_v")}
    for past in dirty.values():
        past[0, :, 2:] = past[1, :, 6:] = np.nan
    assert_same(node.but(**dirty).run(), node.run())


def assert_same_rows(node, rows, cached, session=oracle):
    """Only so many rows of each sequence's result and caches are specified."""
    source, feeds = node.model()
    got, expected = node.run(), session(source).run(None, feeds)
    for number, (valid, kept) in enumerate(zip(rows, cached, strict=True)):
        ours, theirs = (
            [y[number, :valid], k[number, :, :kept], v[number, :, :kept]]
            for y, k, v in (got, expected)
        )
        assert_same(ours, theirs)


def test_padded_chunks():
    node = step(3, [6, 2, 12], 14, total=14).but(counts=ints([2, 0, 1]), **ROTARY)
    node = node.but(cos=normal("cos", 14, 8), sin=normal("sin", 14, 8))
    assert_same_rows(node, [2, 0, 1], [6, 2, 12])


@pytest.mark.parametrize(
    ("tokens", "ends", "cached"),
    [(1, [3, 5], [3, 5]), (1, [6, 11], [3, 5]), (7, [7], [4]), (4, [9], [3]), (6, [12], [3])],
)
def test_a_sliding_cache(tokens, ends, cached):
    node = step(tokens, ends, 5).but(sliding_window_cache=1, local_window_size=3, **ROTARY)
    node = node.but(bias=normal("bias", 1, HEADS, tokens, max(ends)))
    assert_same_rows(node, [tokens] * len(ends), cached)


def sparse(tokens, ends):
    given = step(tokens, ends, 64).inputs
    inputs = {name: given[name] for name in ("q", "k", "v", "past_k", "past_v")}
    inputs["rows"] = ints([[0, 1, 3, 5, 8], [0, 1, 2, 5, 7]])
    inputs["columns"] = ints([[0, 0, 1, 1, 2, 1, 2, 3], [0, 1, 0, 1, 2, 0, 3, -1]])
    inputs |= {"total": given["total"], "ends": ints(ends)}
    inputs |= {"cos": normal("cos", 64, 8), "sin": normal("sin", 64, 8)}
    attributes = {"num_heads": HEADS, "kv_num_heads": KV_HEADS, "sparse_block_size": 16}
    return Node("SparseAttention", inputs, 3, attributes | {"do_rotary": 1}, ("rows", "columns"))


class SharedCaches:
    """A session whose present keys and values are written over the past ones."""

    def __init__(self, source, runtime=onnxruntime):
        is_real, self.runtime = runtime is onnxruntime, runtime
        self.session = oracle(source) if is_real else runtime.InferenceSession(source)

    def run(self, names, feeds):
        binding = self.session.io_binding()
        values = {n: self.runtime.OrtValue.ortvalue_from_numpy(x.copy()) for n, x in feeds.items()}
        for name, value in values.items():
            binding.bind_ortvalue_input(name, value)
        binding.bind_output("out0")
        binding.bind_ortvalue_output("out1", values["past_k"])
        binding.bind_ortvalue_output("out2", values["past_v"])
        self.session.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()


@pytest.mark.parametrize(("tokens", "ends"), [(55, [55]), (1, [50, 50]), (3, [35])])
def test_sparse_attention(tokens, ends):
    assert_same_rows(sparse(tokens, ends), [tokens] * len(ends), ends, SharedCaches)


SHARED = {
    "uneven lengths": step(1, [3, 7], 10).but(4, qk_output=2, local_window_size=4, **ROTARY),
    "nibbles": quantized(step(3, [7], 9), 4, "PER_CHANNEL"),
    "sparse": sparse(3, [35]),
    "sliding": step(1, [5, 11], 5).but(sliding_window_cache=1, local_window_size=3),
}


@cases(SHARED)
def test_shared_buffers(node):
    source, feeds = node.model()
    ours, theirs = (SharedCaches(source, it).run(None, feeds) for it in (stand_in, onnxruntime))
    assert_same(ours, theirs)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (PROMPT.but(kv_num_heads=0), "cannot be 6 query heads and 0 key heads"),
        (PROMPT.but(kv_num_heads=3), "the keys must have shape"),
        (packed(PROMPT).but(num_heads=4, kv_num_heads=3), "4 heads do not divide into 3 groups"),
        (PROMPT.but(k=normal("k", 2, 4, 32)), "5 queries cannot have 4 new keys"),
        (PROMPT.but(total=ints(4), last=ints([3, 3])), "5 tokens exceed the total, 4"),
        (TOKEN.but(last=ints([2, 7])), "length must be at most 7, not 8"),
        (TOKEN.but(last=ints([-1, 6])), "length must be at least 1, not 0"),
        (TOKEN.but(last=ints([6])), "lengths must have shape"),
        (step(1, [9], 6), "past tokens must be at most 6, not 8"),
        (step(1, [13], 12).but(**ROTARY), "index 12 is out of range"),
        (TOKEN.but(at=np.array([[-1], [2]]), **ROTARY), "a position must be at least 0"),
        (TOKEN.but(do_rotary=1), "needs cos_cache and sin_cache"),
        (TOKEN.but(past_v=None), "must be given together"),
        (TOKEN.but(counts=ints([2, 1])), "count of queries must be at most 1"),
        (TOKEN.but(causal=0, local_window_size=2), "local_window_size cannot be 2"),
        (TOKEN.but(sliding_window_cache=1, local_window_size=8), "window of 8 does not fit"),
        (
            CASES["another layer's cache"].but(sliding_window_cache=1, local_window_size=3),
            "3 queries cannot have 0 new keys",
        ),
        (TOKEN.but(qk_output=1), "qk_output is 1"),
        (TOKEN.but(q_norm=normal("n", SIZE)), "q_norm_weight"),
        (CASES["bytes"].but(k_scale=None), "needs its scales"),
        (CASES["bytes"].but(kv_cache_bit_width=2), "kv_cache_bit_width cannot be 2"),
        (sparse(1, [9]).but(rows=ints([[0, 3, 1, 5, 8]] * 2)), "row must be at least 0"),
    ],
)
def test_refusals(node, message):
    node.is_refused(message)

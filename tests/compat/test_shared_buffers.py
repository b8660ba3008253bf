"""One buffer bound as both an input and an output, as KV caches are."""

import threading

import numpy as np
import pytest
from genai_models import KV_HEADS, SIZE, Decoder
from onnx_models import floats, model
from onnx_runtime import MICROSOFT, assert_same, node_model
from stand_in import RUNTIMES, listed, session_of, stand_in
from transformer_cases import ints, normal

import tensorkiln as tk
from tensorkiln.driver import pipeline

COUNTER = "(float[n] s, float[m] x) => (t, y) { t = Add (s, x)  y = Neg (s) }"


def bound(ort, session, feeds, pairs, others=()):
    """A binding of copies of the feeds, and those. `pairs` has an output by its input."""
    binding, arrays = session.io_binding(), {name: x.copy() for name, x in feeds.items()}
    for name in others:
        binding.bind_output(name)
    for name, array in arrays.items():
        binding.bind_ortvalue_input(name, value := ort.OrtValue.ortvalue_from_numpy(array))
        if name in pairs:
            binding.bind_ortvalue_output(pairs[name], value)
    return binding, arrays


def cache_writers(session):
    """The steps that give a tensor as long as a cache, in the session's variant with aliases."""
    ((_, executor),) = session._executor._aliasing.items()
    variant, aliases = executor._model.default, executor._model.options.aliases
    lengths = {f", {variant.signature.inputs[name].shape[2]}, " for _, name in aliases}
    return [it for it in variant.runner.explain().steps if any(n in it.results for n in lengths)]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_decoder_writes_only_the_new_rows(dtype):
    decoder, results = Decoder(1, dtype=dtype), []
    stale = {name: np.full((1, KV_HEADS, 12, SIZE), np.nan, dtype) for name, _ in decoder.caches()}
    for ort in RUNTIMES:
        session = session_of(ort, decoder.model())
        binding, caches = bound(ort, session, stale, dict(decoder.caches()), ["logits"])
        results.append([*caches.values()])
        for start, ids in (0, [1, 2, 3]), (3, [4]), (4, [5]), (5, [6, 7]), (2, [8]):
            for name, array in decoder.feeds(ids, start).items():
                binding.bind_cpu_input(name, array)
            binding.bind_output("logits")
            session.run_with_iobinding(binding)
            results[-1].append(binding.copy_outputs_to_cpu()[0])
    assert_same(results[1], results[0], 2e-5 if dtype is np.float32 else 1e-2)
    assert len(cache_writers(session)) == len(caches)

    before = [it.copy() for it in caches.values()]
    for name, array in decoder.feeds([1] * 6, 7).items():
        binding.bind_cpu_input(name, array)
    for _ in range(2):  # the first failure leaves nothing half written
        with pytest.raises(RuntimeError, match=r"13 tokens do not fit a cache for 12$"):
            session.run_with_iobinding(binding)
    np.testing.assert_array_equal([*caches.values()], before)


def test_a_growing_cache_is_copied_once_and_read_by_the_attention_kernel():
    steps = tk.compile(Decoder(1, "growing").model()).explain().steps
    assert "attention" in [it.kind for it in steps]
    assert sum("past + tokens" in it.results for it in steps) == 4  # old and new rows of each


def caches(*names):
    return {name: normal(name, 2, 2, 9, 16) for name in names}


def padded_chunks():
    inputs = {"q": normal("q", 2, 3, 96), "k": None, "v": None, **caches("keys", "values")}
    inputs |= {"last": ints([7, 2]), "total": ints(9), **dict.fromkeys("abcdefghi")}
    options = {"domain": MICROSOFT, "num_heads": 2, "kv_num_heads": 2}
    return node_model("GroupQueryAttention", inputs | {"n": ints([2, 0])}, 3, **options)


def single_token():
    inputs = {name: normal(name, 2, 1, 32) for name in "qkv"} | dict.fromkeys("mb")
    inputs |= caches("keys", "values") | {"filled": ints([4])}
    options = {"domain": MICROSOFT, "num_heads": 2, "past_present_share_buffer": 1}
    return node_model("DecoderMaskedMultiHeadAttention", inputs, 3, **options)


def scattered(update, **feeds):
    """The standard's attention, after such an update of each cache."""
    declared = "float[b, 2, c, 16] keys, float[b, 2, c, 16] values, float[b, 2, t, 16] q"
    declared += f", int64[b] ends, int64[{','.join('?' * feeds['at'].ndim)}] at"
    nodes = f"out1 = {update.format('keys', 'q')}  v = Neg (q)"
    nodes += f" out2 = {update.format('values', 'v')}"
    nodes += ' out0 = Attention (q, out1, out2, "", "", "", ends)'
    feeds |= caches("keys", "values") | {"q": normal("q", 2, 2, 1, 16), "ends": np.int64([4, 8])}
    return model(f"({declared}) => (out0, out1, out2) {{ {nodes} }}", 24), feeds


ROWS = np.int64([[[[sequence, head, 3 + 4 * sequence]] for head in (0, 1)] for sequence in (0, 1)])
UPDATES = {
    "padded chunks": padded_chunks,
    "past_present_share_buffer": single_token,
    "TensorScatter": lambda: scattered("TensorScatter ({}, {}, at)", at=np.int64([3, 7])),
    "ScatterND": lambda: scattered("ScatterND ({}, at, {})", at=ROWS),
}


@pytest.mark.parametrize("name", UPDATES)
def test_other_caches_are_updated_in_place(name):
    (source, feeds), results = UPDATES[name](), []
    for info in source.graph.input:
        if info.name in ("at", "filled"):
            info.type.tensor_type.shape.dim[-1].dim_value = feeds[info.name].shape[-1]
    for ort in RUNTIMES:
        session = session_of(ort, source)
        binding, arrays = bound(ort, session, feeds, {"keys": "out1", "values": "out2"}, ["out0"])
        session.run_with_iobinding(binding)
        y = binding.copy_outputs_to_cpu()[0]
        y = y[0, :2] if name == "padded chunks" else y
        results.append([y, arrays["keys"], arrays["values"]])
    assert_same(results[1], results[0])
    assert len(cache_writers(session)) == 2


def test_a_variant_is_compiled_once_and_then_comes_from_the_cache(monkeypatch):
    compiles, compile_graph = [], pipeline.compile_graph
    monkeypatch.setattr(
        pipeline, "compile_graph", lambda *it: compiles.append(it[1].aliases) or compile_graph(*it)
    )
    for _ in range(2):
        session, state = session_of(stand_in, COUNTER.replace("Neg", "Sin")), np.float32([1, 2])
        for _ in range(2):
            binding, place = session.io_binding(), ("cpu", 0, np.float32, [2], state.ctypes.data)
            binding.bind_input("s", *place)
            binding.bind_output("t", *place)
            binding.bind_cpu_input("x", np.float32([10]))
            session.run_with_iobinding(binding)
        assert state.tolist() == [21, 22]
    assert compiles == [(), (("t", "s"),)]


@pytest.mark.parametrize(
    ("places", "expected"),
    [
        ({"s": 0, "x": 0, "t": 0, "y": 4}, [0, 2, 2, 3, 0, -1]),  # two inputs
        ({"s": 0, "x": 1, "t": 0, "y": 4}, [1, 3, 2, 3, 0, -1]),  # another input overlaps
        ({"s": 0, "x": 4, "t": 0, "y": 0}, [0, -1, 2, 3, 4, 5]),  # two outputs: the later stays
        ({"s": 0, "x": 4, "t": 1, "y": 4}, [0, 4, 6, 3, 0, -1]),  # an output is shifted
        ({"s": 0, "x": 2, "t": 2, "y": 0}, [0, -1, 2, 4, 4, 5]),  # crosswise
    ],
)
def test_overlapping_buffers(places, expected):
    session, memory = session_of(stand_in, COUNTER), np.arange(6, dtype=np.float32)
    binding = session.io_binding()
    for name, start in places.items():
        bind = binding.bind_ortvalue_input if name in "sx" else binding.bind_ortvalue_output
        bind(name, stand_in.OrtValue.ortvalue_from_numpy(memory[start : start + 2]))
    session.run_with_iobinding(binding)
    assert memory.tolist() == expected


def test_pairs_follow_what_is_bound():
    session, feeds = session_of(stand_in, COUNTER), {"s": np.float32([1, 2]), "x": np.float32([1])}
    binding, arrays = bound(stand_in, session, feeds, {"s": "t"})
    state, other = arrays["s"], np.float32([5, 5])
    for name, array, expected in [
        ("x", np.float32([2]), [3, 4]),
        ("x", state[:1], [6, 7]),
        ("s", other, [11, 11]),
        ("x", np.float32([1]), [6, 6]),
        ("s", state, [7, 7]),
    ]:
        binding.bind_cpu_input(name, array)
        session.run_with_iobinding(binding)
        assert listed([state, other]) == [expected, [5, 5]]


def test_a_result_that_does_not_fit_its_buffer_writes_nothing():
    session = session_of(stand_in, COUNTER)
    binding, arrays = bound(stand_in, session, {"s": floats(1), "x": floats(3)}, {"s": "t"})
    with pytest.raises(RuntimeError, match="Output 't': expected a size of 1, not 3"):
        session.run_with_iobinding(binding)
    assert arrays["s"] == floats(1)
    integers = session_of(stand_in, "(float[n] s) => (t) { t = Cast <to = 6> (s) }")
    with pytest.raises(RuntimeError, match=r"is int32.*cannot overwrite 's'"):
        integers.run_with_iobinding(bound(stand_in, integers, {"s": floats(2)}, {"s": "t"})[0])


LOOP = """(float[n] s, int64 count, int64[1] at, float[1] one) => (t, y) {
    t = Loop (count, "", s) <body = step (int64 i, bool going, float[n] old) => (on, new) {
        on = Identity (going)
        new = ScatterElements <reduction = "add"> (old, at, one)
    }>
    y = Neg (one)
}"""


def test_state_that_a_failed_run_wrote_is_refused_until_it_is_refilled():
    session, options = session_of(stand_in, LOOP), stand_in.RunOptions()
    feeds = {"s": np.zeros(100, np.float32), "at": np.int64([0]), "one": np.float32([1])}
    binding, arrays = bound(stand_in, session, feeds | {"count": np.array(2)}, {"s": "t"})
    state, (value,) = arrays["s"], binding.get_outputs()
    options.terminate = True
    with pytest.raises(tk.Cancelled):
        session.run_with_iobinding(binding, options)
    options.terminate = False
    session.run_with_iobinding(binding, options)
    assert state[0] == 2

    def terminate_once_written():
        while state[0] == 2:
            pass
        options.terminate = True

    arrays["count"][...] = 2**62
    threading.Thread(target=terminate_once_written, daemon=True).start()
    with pytest.raises(tk.Cancelled, match="'s' may be half written"):
        session.run_with_iobinding(binding, options)
    arrays["count"][...] = 2
    for refill in value.update_inplace, lambda _: binding.bind_ortvalue_input("s", value):
        binding.bind_output("y")
        with pytest.raises(RuntimeError, match="a failed run may have left 's' half written"):
            session.run_with_iobinding(binding)
        state[...] = 0
        refill(feeds["s"])
        session.run_with_iobinding(binding)
        assert state[0] == 2
        binding.bind_ortvalue_output("y", stand_in.OrtValue.ortvalue_from_numpy(floats(2)))
        with pytest.raises(RuntimeError, match=r"is bound to float32.*\n.*may be half written"):
            session.run_with_iobinding(binding)

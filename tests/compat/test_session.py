"""Making sessions and running them. Most tests hold for ONNX Runtime too, and run on it."""

import pickle
import threading
from collections import UserDict
from importlib import import_module
from queue import SimpleQueue

import numpy as np
import onnx
import pytest
from onnx_models import model
from onnx_runtime import ML, assert_same, node_model
from stand_in import RUNTIMES, assert_fails, listed, on_both, options_of, session_of, stand_in

import tensorkiln as tk

X = np.float32([[1, -2]])


@pytest.fixture(scope="module")
def session():
    text = """(float[batch, 2] x, float w) => (float[?, 2] y, int64[2] shape) {
        y = Mul (x, w)
        shape = Shape (x)
    }"""
    source, options = model(text, w=np.float32(2)), tk.SessionOptions()
    source.producer_name, source.model_version = "maker", 3
    onnx.helper.set_model_props(source, {"labels": "cat,dog"})
    options.intra_op_num_threads = 1
    providers = [("CUDAExecutionProvider", {"device_id": 0}), "CPUExecutionProvider"]
    with pytest.warns(tk.Notice, match="in place of 'CUDAExecutionProvider'"):
        return tk.InferenceSession(source.SerializeToString(), options, providers=providers)


def test_a_shape_is_the_callers_to_fill_in(session):
    session.get_inputs()[0].shape[0] = 1
    assert session.get_inputs()[0].shape == ["batch", 2]


def test_outputs_come_in_the_order_asked_for(session):
    assert [y.tolist() for y in session.run(None, {"x": X})] == [[[2, -4]], [1, 2]]
    assert [y.tolist() for y in session.run(["shape", "y"], {"x": X})] == [[1, 2], [[2, -4]]]
    with pytest.raises(tk.InputError, match="no output 'z'; the model gives 'y', 'shape'"):
        session.run(["z"], {"x": X})


def test_the_model_is_described_in_the_words_of_onnx_runtime(session):
    arguments = (
        session.get_inputs() + session.get_overridable_initializers() + session.get_outputs()
    )
    assert [(it.name, it.type, it.shape) for it in arguments] == [
        ("x", "tensor(float)", ["batch", 2]),
        ("w", "tensor(float)", []),
        ("y", "tensor(float)", ["batch", 2]),
        ("shape", "tensor(int64)", [2]),
    ]
    meta = session.get_modelmeta()
    assert (meta.producer_name, meta.graph_name, meta.version) == ("maker", "test", 3)
    assert meta.custom_metadata_map == {"labels": "cat,dog"}
    assert session.get_providers() == ["CPUExecutionProvider"]


def test_a_typical_set_up_runs_unchanged():
    tk.set_default_logger_severity(3)
    options = tk.SessionOptions()
    options.graph_optimization_level = tk.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.execution_mode = tk.ExecutionMode.ORT_SEQUENTIAL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    source = model("(float[n, 2] x) => (y) { y = Neg (x) }").SerializeToString()
    session = tk.InferenceSession(source, options, providers=tk.get_available_providers())
    assert session.run(["y"], {"x": X}, tk.RunOptions())[0].tolist() == [[-1, 2]]
    with pytest.raises(tk.InputError, match=r"must be a list, such as \['y'\]"):
        session.run("y", {"x": X})


@pytest.mark.parametrize(
    "text",
    [
        "(float[n, 3] x) => (y) { y = Neg (x) }",
        "(float[n, 3] x) => (float[a, b] y, float[?, ?] z) { y = Neg (x)  z = Abs (x) }",
        "(float[?, 3] x) => (int64[] y) { y = ArgMax <axis = 1> (x) }",
        "(string[n] x) => (y) { y = Identity (x) }",
        "(float[n] x) => (y) { y = SequenceConstruct (x, x) }",
    ],
)
def test_outputs_are_described_as_they_are_inferred(text):
    theirs, ours = ([str(it) for it in session_of(ort, text).get_outputs()] for ort in RUNTIMES)
    assert ours == theirs


@pytest.mark.filterwarnings("ignore")
@on_both
def test_absent_providers_fall_back_to_the_cpu(ort):
    for arguments in (
        {"providers": ["CUDAExecutionProvider"], "provider_options": [{"device_id": 0}]},
        {"providers": (("CPUExecutionProvider", {"arena_extend_strategy": 1}),)},
        {"providers": "CPUExecutionProvider"},
        {"providers": ["Misspelt"], "disabled_optimizers": ["NchwcTransformer"]},
        {"providers": []},
    ):
        session = session_of(ort, **arguments)
        assert session.get_providers() == ["CPUExecutionProvider"]
    session.set_providers(["CUDAExecutionProvider"])
    session.disable_fallback()
    assert session.get_provider_options() == {"CPUExecutionProvider": {}}


@on_both
def test_a_session_remembers_where_its_model_is(ort, tmp_path):
    onnx.save(source := model("(float x) => (y) { y = Neg (x) }"), tmp_path / "m.onnx")
    assert ort.InferenceSession(tmp_path / "m.onnx")._model_path == str(tmp_path / "m.onnx")
    session = session_of(ort, source)
    assert (session._model_path, session._model_bytes) == (None, source.SerializeToString())


@pytest.mark.parametrize(
    ("type", "feeds"),
    [
        ("float[n]", [[1, 2], [True, 0.1], [], np.arange(6, dtype=np.float32)[::-2]]),
        ("float[n, m]", [[X[0], X[0].astype(np.float64)], np.float32([[1, 2], [3, 4]]).T]),
        ("int64[n]", [[1.7, True]]),
        ("bool[n]", [[0, 2]]),
        ("int64", [np.array(3), np.int64([3]), [[3, 4]], np.int64([5]), np.array(6)]),
        ("string[n]", [["a", "é"], np.array(["a", "bc"])]),
    ],
)
def test_inputs_are_taken_as_leniently(type, feeds):
    theirs, ours = (
        session_of(ort, f"({type} x) => (y) {{ y = Identity (x) }}") for ort in RUNTIMES
    )
    for x in feeds:
        feed = UserDict(x=x, absent=None)
        assert_same(ours.run(None, feed), theirs.run(None, feed))


@on_both
def test_outputs_may_be_named_by_any_collection(ort):
    session, feed = session_of(ort), {"x": X[0]}
    for names in ("z",), {"z"}, {"z": 0}.keys(), (name for name in "z"):
        assert listed(session.run(names, feed)) == [[1, 2]]
    assert listed(session.run(["y", "y"], feed)) == [[-1, 2], [-1, 2]]
    assert listed(session.run([], feed)) == [[-1, 2], [1, 2]]


def test_only_the_outputs_that_are_asked_for_are_computed():
    text = "(float[n] x, int64 i) => (y, z) { y = Neg (x)  z = Gather (x, i) }"
    session, feed = session_of(stand_in, text), {"x": X[0], "i": np.array(5)}
    assert listed(session.run(["y"], feed)) == [[-1, 2]]
    with pytest.raises(tk.RunError, match="out of range"):
        session.run(["y", "z"], feed)


@on_both
def test_sequences_and_optionals_go_in_and_come_out(ort):
    text = """(seq(float[n]) items, optional(float[n]) x) => (seq(float[n]) y, bool z) {
        first = Constant <value_int = 0> ()
        y = SequenceErase (items, first)
        z = OptionalHasElement (x)
    }"""
    session, items = session_of(ort, text), [X[0], X[0, :1], -X[0]]
    assert [it.type for it in session.get_inputs()] == [
        "seq(tensor(float))",
        "optional(tensor(float))",
    ]
    for given in {}, {"x": None}, {"x": [1, 2]}:
        rest, has = session.run(None, {"items": items} | given)
        assert (listed(rest), has) == ([[1], [-1, 2]], given.get("x") is not None)


@on_both
def test_a_sequence_passes_from_run_to_run_as_a_value(ort):
    packs = session_of(ort, "(float[n] x) => (y) { y = SequenceConstruct (x, x) }")
    joins = session_of(ort, "(seq(float[n]) x) => (y) { y = ConcatFromSequence <axis = 0> (x) }")
    (value,) = packs.run_with_ort_values(None, {"x": ort.OrtValue.ortvalue_from_numpy(X[0])})
    assert (value.is_tensor(), value.is_tensor_sequence()) == (False, True)
    assert value.data_type() == "seq(tensor(float))"
    assert_fails(ort, "RuntimeError", tk.InputError, value.numpy)
    assert listed(joins.run(None, {"x": value})) == [[1, -2, 1, -2]]


def test_the_maps_of_a_classifier_are_described_and_given_alike():
    source, feed = node_model("ZipMap", {"x": X}, domain=ML, classlabels_strings=["cat", "dog"])
    theirs, ours = (session_of(ort, source) for ort in RUNTIMES)
    assert str(ours.get_outputs()[0]) == str(theirs.get_outputs()[0])
    assert_same(ours.run(None, feed), theirs.run(None, feed))


@on_both
def test_a_shape_that_does_not_fit_a_node_is_a_failure(ort):
    session = session_of(ort, "(float[n] x, int64[1] s) => (y) { y = Reshape (x, s) }")
    assert_fails(ort, "Fail", tk.ShapeError, lambda: session.run(None, {"x": X[0], "s": [5]}))


@on_both
def test_runs_fail_with_the_classes_of_both(ort):
    text = "(float[n] x, float[n] w, int64 i) => (y) { s = Add (x, w)  y = Gather (s, i) }"
    session, good = session_of(ort, text), {"x": X[0], "w": X[0], "i": np.array(0)}
    for name, ours, names, feed in (
        ("ValueError", tk.InputError, None, {"x": X[0]}),
        ("InvalidArgument", tk.InputError, None, good | {"extra": X}),
        ("InvalidArgument", tk.InputError, None, good | {"x": X}),
        ("InvalidArgument", tk.InputError, None, good | {"x": np.ones(2)}),
        ("InvalidArgument", tk.InputError, ["q"], good),
        ("InvalidArgument", tk.RunError, None, good | {"i": np.array(2)}),
        ("Fail", tk.InputError, None, good | {"x": np.ones(3, np.float32)}),
        ("RuntimeError", tk.InputError, None, good | {"x": [[1], [1, 2]]}),
        ("TypeError", tk.InputError, "y", good),
        ("TypeError", tk.InputError, [["y"]], good),
    ):
        assert_fails(ort, name, ours, lambda names=names, feed=feed: session.run(names, feed))


@on_both
def test_loads_fail_with_the_classes_of_both(ort, tmp_path):
    clash = model("(float[2] x, float[3] w) => (y) { y = Add (x, w) }").SerializeToString()
    for name, ours, arguments in (
        ("NoSuchFile", tk.FormatError, [tmp_path / "absent.onnx"]),
        ("InvalidProtobuf", tk.FormatError, [tmp_path]),
        ("InvalidProtobuf", tk.FormatError, [b"no model at all"]),
        ("Fail", tk.ShapeError, [clash]),
        ("TypeError", tk.FormatError, [5]),
        ("TypeError", tk.OptionError, [clash, 5]),
    ):
        assert_fails(ort, name, ours, lambda given=arguments: ort.InferenceSession(*given))


@on_both
def test_run_async_calls_back_from_another_thread(ort):
    session, calls = session_of(ort, options=options_of(ort, intra_op_num_threads=2)), SimpleQueue()

    def callback(*arguments):
        calls.put((*arguments, threading.get_ident()))

    session.run_async(["z"], {"x": X[0]}, callback, "mine")
    outputs, data, fault, thread = calls.get(timeout=60)
    assert (listed(outputs), data, fault) == ([[1, 2]], "mine", "")
    assert thread != threading.get_ident()
    session.run_async(None, {"x": X}, callback, None)
    outputs, _, fault, _ = calls.get(timeout=60)
    assert (outputs, bool(fault)) == ([], True)
    assert_fails(ort, "ValueError", tk.InputError, lambda: session.run_async(None, {}, callback, 0))


COUNTING = """(int64 rounds, float x) => (y) {
    y = Loop (rounds, "", x) <body = body (int64 i, bool go, float a) => (bool on, float b) {
        on = Identity (go)
        b = Cos (a)
    }>
}"""


@on_both
def test_terminate_stops_runs_until_it_is_reset(ort):
    session, options = session_of(ort, COUNTING), ort.RunOptions()

    def run(rounds):
        return session.run(None, {"rounds": np.array(rounds), "x": np.zeros((), "f")}, options)

    assert run(1) == [1]
    threading.Timer(0.05, setattr, (options, "terminate", True)).start()
    assert_fails(ort, "Fail", tk.Cancelled, lambda: run(2**62))
    assert_fails(ort, "Fail", tk.Cancelled, lambda: run(1))
    options.terminate = False
    assert run(1) == [1]


def test_a_session_and_its_options_can_be_pickled():
    session, options = pickle.loads(pickle.dumps((session_of(stand_in, COUNTING), tk.RunOptions())))
    threading.Timer(0.05, setattr, (options, "terminate", True)).start()
    with pytest.raises(tk.Cancelled):
        session.run(None, {"rounds": 2**62, "x": 0}, options)
    assert session.run(None, {"rounds": 1, "x": 0}) == [1]


@on_both
def test_the_backend_module_runs_a_model(ort):
    backend = import_module(f"{ort.__name__}.backend")
    source = model("(float[n] x) => (float[n] y) { y = Neg (x) }").SerializeToString()
    prepared = backend.prepare(source, "CPU", intra_op_num_threads=1)
    assert listed(prepared.run(X[0]) + backend.run(source, [X[0]])) == [[-1, 2], [-1, 2]]
    assert backend.is_compatible(source)
    assert not backend.supports_device("CUDA")

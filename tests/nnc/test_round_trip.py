"""Any graph comes back as it was saved."""

import dataclasses
import inspect
import json
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from native import graph_of, random, run
from nnc_files import DATA, golden, sql
from onnx_models import floats, model
from random_networks import build, programs

import tensorkiln as tk
from tensorkiln.formats.documents import encode
from tensorkiln.formats.nnc import blobs, weights
from tensorkiln.formats.nnc.opaque import Opaque
from tensorkiln.graph import Origin
from tensorkiln.graph.guards import Guard
from tensorkiln.operators import OPERATORS
from tensorkiln.operators.windows import Window
from tensorkiln.tensor.dtypes import DType


def assert_survives(graph, folder):
    """Its encoding has every node, name, type, guard, source line and weight."""
    tk.save(graph, folder / "model.sqlite3")
    loaded = tk.load(folder / "model.sqlite3")
    before, after = encode(graph), encode(loaded)
    assert (after.text, after.digest()) == (before.text, before.digest())
    return loaded


@pytest.mark.parametrize("name", sorted(name for name, kind in OPERATORS.items() if kind.samples))
def test_every_operator(tmp_path, name):
    kind, sample = OPERATORS[name], OPERATORS[name].samples[-1]
    dtype = DType.float32 if DType.float32 in kind.accepts else min(kind.accepts, key=str)
    arrays = [random(it, dtype) if isinstance(it, tuple) else it for it in sample.inputs]

    def apply(*given):
        op = kind(**sample.attributes)
        return op.results(*given) if arrays else given[0].apply(op)

    assert_survives(graph_of(apply, *arrays), tmp_path)


@settings(max_examples=15)
@given(programs)
def test_random_networks_of_free_size(tmp_path, steps):
    assert_survives(build(steps, (2, 18, 3, 3)), tmp_path)


WEIGHTS = floats(3, 3)
LEAVES = [np.tanh, np.sin, lambda x: x @ WEIGHTS, lambda x: x * x.mean(), lambda x: x[::-1] - 1]


def composed(first, second):
    return lambda x: second(first(x))


def looped(body, rounds):
    return lambda x: tk.while_loop(
        lambda s: s[0] < rounds, lambda s: (s[0] + 1, body(s[1])), (0, x)
    )[1]


def branched(low, high):
    return lambda x: tk.switch(x.sum() > 0, [low, high], x)


functions = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: (
        st.builds(composed, inner, inner)
        | st.builds(looped, inner, st.integers(0, 3))
        | st.builds(branched, inner, inner)
    ),
    max_leaves=4,
)


@settings(max_examples=25)
@given(functions, st.booleans())
def test_random_functions_with_loops_branches_and_gradients(tmp_path, function, is_free):
    x = floats(2, 3)
    both = tk.value_and_grad(lambda x0: looped(function, 2)(x0).sum())
    graph = tk.jit(lambda x0: both(x0), free={"x0": {0: "n"}} if is_free else None).graph(x)
    loaded = assert_survives(graph, tmp_path)
    np.testing.assert_equal(*(run(tk.compile(it, "reference"), x) for it in (loaded, graph)))


def test_a_builders_bound_arrays_are_not_saved(tmp_path):
    builder = tk.Builder().node("double", "MulC", constant=2.0).input("x", "double", 0)
    builder.output("y", "double", 0).bind("x", floats(2)).declare("y", np.float32, [2])
    loaded = assert_survives(builder.build(), tmp_path)
    assert tk.compile(loaded).run({"x": [1, 2]})["y"].tolist() == [2, 4]


@pytest.mark.parametrize("dtype", DType)
def test_weights_of_every_type_and_form(tmp_path, dtype):
    square = random((4, 4), dtype)
    arrays = [square, square.T, square[0, 0, ...], square[:0], np.broadcast_to(square, (2, 4, 4))]
    assert_survives(graph_of(lambda writer: list(map(writer.constant, arrays))), tmp_path)


def test_a_weight_beyond_the_blob_limit_is_kept_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(blobs, "MAX_BLOB_BYTES", 2**19)
    monkeypatch.setattr(weights, "PIECE_BYTES", 2**19)
    graph = tk.load(model("(float[300000] x) => (y) { y = Add (x, w) }", w=floats(300000)))
    assert_survives(graph, tmp_path)
    path = tmp_path / "model.sqlite3"
    assert len(sql(path, "SELECT start FROM tensorkiln_piece")) == 3
    with pytest.raises(tk.UnsupportedError, match="too large for a blob: constant 'w'"):
        tk.save(graph, path, strict_nnc=True)


def test_a_model_that_needs_specialisation_is_kept_as_onnx(tmp_path):
    text = "(float[2, 600] x, int64[1] axes) => (y) { a = Add (x, w) \n y = ReduceSum (a, axes) }"
    tk.save(tk.load(model(text, w=floats(600))), tmp_path / "once.sqlite3")
    tk.save(tk.load(tmp_path / "once.sqlite3"), tmp_path / "twice.sqlite3")
    for axis in 0, 1:
        y = tk.compile(tmp_path / "twice.sqlite3").run({"x": floats(2, 600), "axes": [axis]})["y"]
        expected = (floats(2, 600) + floats(600)).sum(axis, keepdims=True)
        np.testing.assert_allclose(y, expected, 1e-4, 1e-4)


def test_a_models_metadata_is_kept(tmp_path):
    proto = model("(float[n] x) => (y) { y = Relu (x) }")
    proto.producer_name = "maker"
    proto.metadata_props.add(key="labels", value="cat,dog")
    tk.save(tk.load(proto), tmp_path / "model.sqlite3")
    session = tk.InferenceSession(tmp_path / "model.sqlite3")
    said = session.get_modelmeta()
    assert (said.producer_name, said.custom_metadata_map) == ("maker", {"labels": "cat,dog"})
    assert session.get_inputs()[0].shape == ["n"]


@pytest.mark.parametrize(("shapes", "rows"), [(None, None), ({"x": (5, None)}, 5)])
def test_free_sizes_keep_their_declared_names(tmp_path, shapes, rows):
    graph = tk.load(
        model("(float[?, n] x) => (float[?, twice] y) { y = Concat <axis = 1> (x, x) }")
    )
    tk.save(graph, tmp_path / "once", shapes=shapes)
    tk.save(tk.load(tmp_path / "once"), tmp_path / "twice")
    session = tk.InferenceSession(tmp_path / "twice")
    declared = [it.shape for it in (*session.get_inputs(), *session.get_outputs())]
    assert declared == [[rows, "n"], [rows, "twice"]]


def test_a_renamed_input_of_nncs_is_saved(tmp_path):
    graph = tk.load(golden("mlp"))
    graph.inputs[0].name = "features"
    tk.save(graph, tmp_path / "saved")
    assert tk.load(tmp_path / "saved").inputs[0].name == "features"


@pytest.mark.parametrize("as_store", [False, True])
def test_other_outputs_may_be_chosen(tmp_path, as_store):
    source = model("(float[2] x) => (y) { inner = Neg (x) \n y = Relu (inner) }")
    if as_store:
        tk.save(tk.load(source), source := tmp_path / "model.sqlite3")
    graph = tk.load(source, outputs=["inner"])
    assert len(graph) == 1
    assert tk.compile(graph, "reference").run({"x": [1, -2]})["inner"].tolist() == [-1, 2]
    with pytest.raises(tk.OptionError, match="no values are named 'z'"):
        tk.load(source, outputs=["z"])


def test_a_program_from_a_store_may_be_saved_and_pickled(tmp_path):
    tk.save(tk.load(model("(float[n] x) => (y) { y = Neg (x) }")), tmp_path / "model.sqlite3")
    tk.compile(tmp_path / "model.sqlite3").save(tmp_path / "model.kiln")
    cached = pickle.loads(pickle.dumps(tk.compile(tmp_path / "model.sqlite3")))
    (tmp_path / "model.sqlite3").unlink()
    for program in cached, tk.load_program(tmp_path / "model.kiln", machine_code=False):
        assert program.run({"x": [1, 2, 3]})["y"].tolist() == [-1, -2, -3]


def test_files_of_format_version_1_still_open(backend):
    def output(name, **inputs):
        return next(iter(tk.compile(DATA / f"1-{name}.sqlite3", backend).run(inputs).values()))

    assert output("graph", x=[[1, 2], [3, 4]], doublings=2).tolist() == [[4, 0], [12, 0]]
    assert output("nnc", x=[1, 2]).tolist() == [8, 16]
    assert output("onnx", x=[[1, 2], [3, 4]], axes=[0]).tolist() == [[4, 6]]
    assert tk.load_checkpoint(DATA / "1-checkpoint.sqlite3")["w"].tolist() == [1, 2, 3]


def test_the_records_of_format_version_1_still_exist():
    """Files hold operators and their attributes by name. Later attributes need defaults."""
    records = {it.__name__: it for it in (Guard, Opaque, Origin, tk.TensorType, Window)}
    for name, fields in json.loads((DATA / "1-records.json").read_text()).items():
        inspect.signature((OPERATORS | records)[name]).bind(**dict.fromkeys(fields.split()))


def test_a_users_operator_is_saved_as_its_decomposition(tmp_path):
    @dataclasses.dataclass(frozen=True)
    class Mystery(tk.Op):
        arity = (1, 1)

        def infer(self, x):
            return x

    class Cube(Mystery):
        def decompose(self, x):
            return x * x * x

    tk.save(graph_of(Cube(), floats(2)), tmp_path / "cube")
    assert run(tk.compile(tmp_path / "cube", "reference"), [2, 3])[0].tolist() == [8, 27]
    with pytest.raises(tk.UnsupportedError, match="Mystery is not one of tensorkiln's operators"):
        tk.save(graph_of(Mystery(), floats(2)), tmp_path / "mystery")

"""Inputs that are made up must be ones that the model takes."""

import numpy as np
import pytest
from onnx_models import floats, model

import tensorkiln as tk
from tensorkiln.diagnostics.example_inputs import run_on_example


def made_up(source, given=None, **sizes):
    program = tk.compile(source, "reference")
    load = lambda: tk.load(source)  # noqa: E731
    return run_on_example(program.interface, load, given or {}, sizes, program.run).inputs


def shapes(inputs):
    return [array.shape for array in inputs.values()]


def declaring(inputs, **names):
    """A model that ignores its inputs. `names` stand for sizes that ONNX's text cannot spell."""
    source = model(f"({inputs}) => (y) {{ y = Identity (one) }}", one=np.float32(1))
    for dim in (dim for it in source.graph.input for dim in it.type.tensor_type.shape.dim):
        if dim.dim_param in names:
            dim.dim_param = names[dim.dim_param]
    return source


def test_tokens_positions_and_masks():
    text = """(int32[b, s] ids, int64[b, s] position_ids, int64[b, s] attention_mask) => (y) {
        wide = Cast <to = 7> (ids) flat = Flatten (wide) words = Gather (vocabulary, flat)
        places = Gather (table, position_ids) y = Add (words, places)
    }"""
    inputs = made_up(model(text, vocabulary=floats(50, 4), table=floats(200, 4)))
    assert shapes(inputs) == [(1, 128)] * 3
    assert 25 < len(np.unique(inputs["ids"])) <= 50
    assert inputs["ids"].min() >= 0
    assert inputs["position_ids"].tolist() == [list(range(128))]
    assert inputs["attention_mask"].all()


@pytest.mark.parametrize("total", ["total", "past + 1", "past + new"])
def test_a_mask_covers_the_cache_and_the_new_token(total):
    declared = "int64[b, new] input_ids, int64[b, T] mask, float[b, 2, past, 8] past_key"
    source = declaring(declared, T=total)
    assert shapes(made_up(source)) == [(1, 1), (1, 128), (1, 2, 127, 8)]
    assert shapes(made_up(source, past=9, b=3)) == [(3, 1), (3, 10), (3, 2, 9, 8)]


def test_images_and_states():
    source = declaring("float[?, ?, ?, ?] image, uint8[?, ?, ?, 3] frame, float[2, ?, 64] state")
    inputs = made_up(source)
    assert shapes(inputs) == [(1, 3, 224, 224), (1, 224, 224, 3), (2, 1, 64)]
    assert inputs["frame"].max() > 200
    assert made_up(source, **{"image:2": 40})["image"].shape == (1, 3, 40, 224)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(float[n, k] x) => (y) { y = MatMul (x, w) }", [(1, 2700)]),
        ("(float[n, 3, h, w_] x) => (y) { f = Flatten (x) y = MatMul (f, w) }", [(1, 3, 30, 30)]),
        (
            "(float[a] x, float[b] z) => (y) { c = Concat <axis = 0> (x, x) y = MatMul (c, z) }",
            [(128,), (256,)],
        ),
    ],
)
def test_sizes_are_adjusted_until_the_guards_hold(text, expected):
    assert shapes(made_up(model(text, w=floats(2700, 2)))) == expected


def test_a_rate_picks_its_branch_and_the_branch_its_sizes():
    text = """(float[?, ?] audio, int64 rate) => (y) {
        known = Equal (rate, expected)
        y = If (known) <
            then_branch = a () => (float[?, ?] p) { p = MatMul (audio, w) },
            else_branch = b () => (float[?, ?] q) { q = Identity (audio) }
        >
    }"""
    inputs = made_up(model(text, expected=np.int64(22050), w=floats(512, 2)))
    assert (inputs["rate"], inputs["audio"].shape) == (22050, (1, 512))


def test_an_input_of_log_is_positive():
    inputs = made_up(model("(float[n] x, float[n] z) => (y) { l = Log (x) y = Add (l, z) }"))
    assert inputs["x"].min() > 0 > inputs["z"].min()


def test_given_inputs_fix_the_sizes_of_the_others():
    source = declaring("float[n, 2] x, float[n] z")
    assert made_up(source, {"x": floats(5, 2)})["z"].shape == (5,)
    with pytest.raises(tk.OptionError, match="no input left to make up has a size 'n'"):
        made_up(source, {"x": floats(5, 2)}, n=6)


def test_made_up_inputs_are_deterministic():
    source = declaring("float[n] x")
    np.testing.assert_array_equal(made_up(source)["x"], made_up(source)["x"])


@pytest.mark.parametrize(
    ("given", "sizes", "error", "message"),
    [
        ({}, {"m": 3}, tk.OptionError, "their sizes are: n, k"),
        ({}, {"n": -1}, tk.OptionError, "must be a whole number"),
        ({}, {"n": 2.5}, tk.OptionError, "must be a whole number"),
        ({}, {"n": 2**31 - 1, "k": 2**31 - 1}, tk.LimitError, "beyond the limit"),
        ({}, {"k": 5}, tk.ShapeError, r"hint: the inputs were made up, with k=5, n=1"),
        ({"z": [1]}, {}, tk.InputError, "there is no input 'z'"),
    ],
)
def test_bad_sizes_and_inputs_are_reported(given, sizes, error, message):
    source = model("(float[n, k] x) => (y) { y = MatMul (x, w) }", w=floats(4, 2))
    with pytest.raises(error, match=message):
        made_up(source, given, **sizes)

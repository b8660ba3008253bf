"""Converters of other domains, and converters that bring their own schemas."""

import re

import numpy as np
import onnx.parser
import operator_table
import pytest
from onnx_models import result

import tensorkiln as tk
from tensorkiln.formats.onnx.converters import all_converters
from tensorkiln.formats.onnx.registry import CONVERTERS, converts
from tensorkiln.formats.onnx.schemas import Schema

SCALE = Schema.parse(
    inputs="X: T, bias?: T, counts*: int32 | int64",
    outputs="Y, negated?",
    attributes="""times: int, gain: float = 2, steps: floats = [1, 2.5], note: string = 'a, b: c',
        shift?: float, unknown?: int""",
    types="T: float | double | float8e4m3fn",
)


@pytest.fixture(autouse=True)
def calls():
    """The opset and the attributes that each call of Scale's converter was given."""
    before, seen = dict(all_converters()), []

    @converts("Scale", "Relu", domain="test", schema=SCALE, since=2)
    def scale(ctx, x, bias=None, *counts, times, gain, steps, note, shift=0.0):
        seen.append((ctx.opset, gain, steps, note, [it is not None for it in counts]))
        y = x * times * gain + (bias or shift)
        return y, -y

    del CONVERTERS["ai.onnx.ml", "Binarizer"], CONVERTERS["", "Gelu"]

    @converts("Binarizer", domain="ai.onnx.ml")
    def binarizer(ctx, x, *, threshold):
        return (x > threshold).astype(x.dtype)

    @converts("Gelu", schema=Schema.parse("X", "Y", "old: int = 1"), ignoring=["approximate"])
    def gelu(ctx, x, *, old=0):
        return x + old

    yield seen
    CONVERTERS.clear()
    CONVERTERS.update(before)


def run(body, default=18, test=3, ml=1):
    source = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["" : {default}, "test" : {test}, "ai.onnx.ml" : {ml}]>
        g (float[2] x) => (y) <int64 n = {{1}}, double d = {{1}}> {{ {body} }}"""
    )
    return result(tk.compile(tk.load(source), "reference"), x=np.float32([-1, 2])).tolist()


def test_a_converter_gets_its_domains_opset_and_its_schemas_defaults(calls):
    assert run("y = test.Scale <times = 3> (x)") == [-6, 12]
    assert calls[-1] == (3, 2.0, [1.0, 2.5], "a, b: c", [])


def test_optional_and_variadic_inputs_and_outputs(calls):
    assert run("a, y = test.Scale <times = 1, gain = 1.0> (x, x)") == [2, -4]
    assert run('y = test.Scale <times = 1, shift = 0.5> (x, "", n, "", n)') == [-1.5, 4.5]
    assert calls[-1][-1] == [True, False, True]


def test_a_name_means_another_operator_in_each_domain():
    assert run("a = test.Relu <times = -1> (x) y = Relu (a)") == [2, 0]


def test_the_standards_schema_is_used_where_there_is_one():
    assert run("y = ai.onnx.ml.Binarizer (x)") == [0, 1]
    assert run("y = ai.onnx.ml.Binarizer <threshold = -2.0> (x)") == [1, 1]
    assert run("y = Gelu (x)", default=19) == [0, 3]
    assert run("y = Gelu (x)", default=20) == [-1, 2]


@pytest.mark.parametrize(
    ("body", "opsets", "message"),
    [
        ("y = test.Scale <times = 1> ()", {}, "Scale 'y': its input 'X' is missing"),
        ("y = test.Scale (x)", {}, "its attribute 'times' is missing"),
        ("y = test.Scale <times = 1.0> (x)", {}, "attribute 'times' has the wrong type"),
        ("y = test.Scale <times = 1, axis = 0> (x)", {}, "no attribute 'axis' at opset 3"),
        ("y = test.Scale <times = 1, unknown = 0> (x)", {}, "'unknown' is not supported"),
        ("y = test.Scale <times = 1> (n)", {}, "'X' must be float or double or .*, not int64"),
        ("y = test.Scale <times = 1> (x, d)", {}, "'bias' must be float, not double"),
        ("y = test.Scale <times = 1> (x, x, n, x)", {}, "'counts' must be int32 or int64"),
        ("a, b, y = test.Scale <times = 1> (x)", {}, "at most 2 outputs, not 3"),
        ("s = SequenceConstruct (x) y = Gelu (s)", {}, "'X' is of the wrong kind: seq"),
        ("y = Gelu (x, x)", {}, "at most 1 inputs, not 2"),
        ("y = Gelu <old = 1> (x)", {"default": 20}, "no attribute 'old' at opset 20"),
        ("y = ai.onnx.ml.Binarizer (x, x)", {}, "at most 1 inputs, not 2"),
        ("y = test.Scale <times = 1> (x)", {"test": 1}, "operators: test.Scale at opset 1"),
        ("y = ai.onnx.ml.Binarizer (x)", {"ml": 99}, "ai.onnx.ml.Binarizer at opset 99"),
        ("a = Shift (x) y = test.Neg (a)", {}, "operators: Shift, test.Neg"),
    ],
)
def test_an_invalid_node_is_refused_as_a_standard_one_is(body, opsets, message):
    with pytest.raises(tk.Error, match=message):
        run(body, **opsets)


@pytest.mark.parametrize("inputs", ["X: flaot", "X: T", "X float"])
def test_a_misspelt_schema_is_refused_at_once(inputs):
    with pytest.raises(ValueError, match=r"FLAOT|'T'|cannot parse"):
        Schema.parse(inputs, "Y")


def test_the_page_of_operators_lists_them():
    page = operator_table.page()
    assert re.search(r"\| `ai.onnx` \|.* Gelu\b.*\n\| `ai.onnx.ml` \|.* Binarizer\b", page)
    assert "| `test` | Relu, Scale |" in page

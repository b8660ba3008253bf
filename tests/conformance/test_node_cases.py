"""ONNX's own node cases. Each must pass, unless it is of a kind that is listed here."""

import re

import numpy as np
import pytest
from node_cases import all_cases, as_array
from onnx_models import compile_on
from onnx_runtime import oracle
from operator_table import run_in_numpy

import tensorkiln as tk
from tensorkiln.formats.onnx.tensors import TYPE_CODES

FEWEST_PASSING = 2026

LACKING_OPERATORS = {"DequantizePacked", "ImageDecoder"}
NAMES_A_LACK = "unsupported operators: |element type .* is not"

# It counts what hangs over the padding, which ONNX Runtime does not. Ours is ONNX Runtime's result.
AMBIGUOUS = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"

# The expected values are one generator's draws, so only types and shapes can be compared.
RANDOM = re.compile(r"test_(bernoulli.*|training_dropout(_default)?(_mask)?)")

# These expect digits that the written-out graph rounds away, or the rounding of their own oracle.
# They do not count as passing, and must be right to a few units in the last place.
ROUNDED = re.compile(
    r"test_(logsoftmax_small_log_probability_float(32|64).*_expanded(_ver18)?"
    r"|attention_4d_causal_fp16_expanded)"
)
ROUNDED_EXCEPT_ON_CPU = {"test_dft_inverse", "test_dft_inverse_opset19"}


def pytest_generate_tests(metafunc):
    if "name" in metafunc.fixturenames:
        options = metafunc.config.option
        metafunc.parametrize("name", sorted(all_cases())[:: options.every])
        metafunc.parametrize("backend", options.backend or ["reference", "lowered", "cpu"])


def is_refused(case):
    graph = case.model.graph
    codes = {info.type.tensor_type.elem_type for info in (*graph.input, *graph.output)} - {0}
    lacks_operator = any(node.op_type in LACKING_OPERATORS for node in graph.node)
    return lacks_operator or not codes <= set(TYPE_CODES.values())


def must_pass(case):
    differs = case.name == AMBIGUOUS or RANDOM.fullmatch(case.name) or ROUNDED.fullmatch(case.name)
    return not (is_refused(case) or differs)


def as_value(data):
    """A tensor, a sequence of them, or an empty optional."""
    if isinstance(data, list):
        return list(map(as_array, data))
    return None if data is None else as_array(data)


def outputs_beside_expected(case, program):
    pairs = []
    for inputs, expected in case.data_sets:
        names = [declared.name for declared in program.interface.inputs]
        feeds = dict(zip(names, map(as_value, inputs), strict=True))
        expected = oracle(case.model).run(None, feeds) if case.name == AMBIGUOUS else expected
        outputs = program.run(feeds)
        for got, wanted in zip(outputs.values(), map(as_value, expected), strict=True):
            assert type(got) is type(wanted)
            is_tensor = isinstance(got, np.ndarray)
            pairs += [(got, wanted)] if is_tensor else zip(got or (), wanted or (), strict=True)
    return pairs


def test_enough_cases_must_pass():
    assert sum(map(must_pass, all_cases().values())) >= FEWEST_PASSING


def test_node_case(name, backend):
    case = all_cases()[name]
    if is_refused(case):
        with pytest.raises(tk.Error, match=NAMES_A_LACK):
            outputs_beside_expected(case, compile_on(case.model, backend))
        return
    program = compile_on(case.model, backend)
    is_rounded = ROUNDED.fullmatch(name) or (name in ROUNDED_EXCEPT_ON_CPU and backend != "cpu")
    for got, expected in outputs_beside_expected(case, program):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        if is_rounded:
            last_places = 2 * np.finfo(got.dtype).eps * np.abs(expected).max()
            np.testing.assert_allclose(got, expected, rtol=0, atol=last_places)
        elif got.dtype == object:
            assert got.tolist() == expected.tolist()
        elif got.dtype.name == "bfloat16":  # by the rule of ONNX's own runner
            wide = got.astype(np.float32), expected.astype(np.float32)
            np.testing.assert_allclose(*wide, rtol=max(case.rtol, 2**-6), atol=case.atol)
        elif not RANDOM.fullmatch(name):
            np.testing.assert_allclose(got, expected, rtol=case.rtol, atol=case.atol)
    if backend not in ("reference", "lowered"):
        in_numpy = {it.operator for step in program.explain().fallbacks for it in step.covers}
        assert in_numpy <= run_in_numpy()

"""Faults that are put in on purpose must be found, and sound programs must pass."""

import numpy as np
import pytest
from explained_models import looping, perceptron
from onnx_models import floats, model

import tensorkiln as tk
from tensorkiln.backends.cpu import transcendental
from tensorkiln.backends.cpu.llvm import F32
from tensorkiln.backends.cpu.target import chosen_target
from tensorkiln.diagnostics.check.metrics import distance
from tensorkiln.graph import Value
from tensorkiln.operators.elementwise import Exp, Sub, Tanh
from tensorkiln.passes.simplification import simplify

needs_bf16 = pytest.mark.skipif(not chosen_target().has_bf16, reason="the processor lacks bf16")

ARITHMETIC = """(float[5, 7] x) => (y) {
    same = Mul (x, one) wave = Sin (same) shifted = Sub (wave, x) square = Pow (shifted, two)
    bent = Tanh (square) y = Add (bent, x)
}"""


def arithmetic(text=ARITHMETIC):
    return model(text, one=np.float32(1), two=np.float32(2))


def with_pass(source, function, backend="cpu"):
    engine = tk.Engine()
    engine.add_stage("mine", after="validate")
    engine.add_pass("mine", function)
    return tk.compile(source, backend, engine=engine)


@pytest.fixture
def wrong_rule(monkeypatch):
    """Slips a rule into the standard pass."""
    return lambda kind, rule: monkeypatch.setitem(simplify._rules, kind, [rule])


@pytest.mark.parametrize("source", [perceptron, looping, arithmetic])
def test_sound_programs_agree(source, backend):
    verdict = tk.compile(source(), backend).check()
    assert verdict
    assert (verdict.culprit, verdict.nan) == (None, None)
    assert str(verdict).endswith(
        f"the {backend} program, in fp32, agrees with the reference, and no NaN appears"
    )


def test_a_wrong_rewrite_is_named_among_sound_ones(wrong_rule):
    def subtraction_commutes(op, a, b):
        return -a + b

    wrong_rule(Sub, subtraction_commutes)
    source = arithmetic(ARITHMETIC.replace("Add (bent, x)", "Add (bent, shifted)"))
    verdict = tk.compile(source).check()
    culprit = verdict.culprit
    assert not verdict
    assert (culprit.stage, culprit.pass_name) == ("optimise", "simplify")
    assert (culprit.rewrite, str(culprit.rewritten)) == ("subtraction_commutes", "Sub 'shifted'")
    assert culprit.value.name == "shifted"
    assert "DIFFERS" in str(verdict)


def test_a_wrong_rewrite_is_found_in_a_branch_in_a_loop(wrong_rule):
    def tanh_is_linear(op, x):
        return x

    wrong_rule(Tanh, tanh_is_linear)
    culprit = tk.compile(looping()).check({"trips": 3}).culprit
    assert (culprit.rewrite, culprit.value.name) == ("tanh_is_linear", "b")


def test_a_rewrite_that_shows_only_after_lowering_is_found(wrong_rule):
    def exp_is_quadratic(op, x):
        return x * x + 1

    wrong_rule(Exp, exp_is_quadratic)
    culprit = tk.compile(perceptron()).check().culprit
    assert (culprit.stage, culprit.rewrite) == ("clean up", "exp_is_quadratic")
    assert str(culprit.value.origin) == "Softmax 'y'"


def drop_relus(graph):
    for node in graph:
        if node.op.name == "Relu":
            graph.replace(node, node.inputs)


def swap_the_operator(graph):
    for node in graph:
        if node.op.name == "Add":
            node.op = Sub()


def spoil_the_bias(graph):
    for node in graph:
        if node.op.name == "Add":
            graph.relink(node, 1, Value.constant(node.inputs[1].known * 1.01))


@pytest.mark.parametrize(
    ("function", "value"),
    [(drop_relus, "active"), (swap_the_operator, "biased"), (spoil_the_bias, "biased")],
)
def test_a_users_pass_is_named(function, value, backend):
    culprit = with_pass(perceptron(), function, backend).check().culprit
    assert (culprit.stage, culprit.pass_name, culprit.rewrite) == ("mine", function.__name__, None)
    assert culprit.value.name == value


def test_a_pass_that_makes_the_run_fail_is_named():
    def overshoot(graph):
        for node in graph:
            if node.op.name == "Mul":
                graph.relink(node, 1, Value.constant(np.array(100)))

    text = "(float[9] x, int64[3] i) => (y) { j = Mul (i, two) y = Gather (x, j) }"
    verdict = with_pass(model(text, two=np.int64(2)), overshoot).check({"i": [1, 2, 3]})
    assert "out of range" in verdict.failure
    assert (verdict.culprit.pass_name, verdict.culprit.value.name) == ("overshoot", "j")


def test_a_nondeterministic_pass_is_not_blamed_on_a_kernel():
    pending = [drop_relus]
    verdict = with_pass(perceptron(), lambda graph: pending and pending.pop()(graph)).check()
    assert "does not always do the same" in verdict.culprit.cause


@pytest.mark.parametrize(("source", "value"), [(arithmetic, "bent"), (looping, "b")])
def test_wrong_machine_code_is_traced_to_its_node(source, value, monkeypatch):
    monkeypatch.setitem(transcendental._VECTOR_FORMS, ("tanh", F32), lambda x: x * 0.5)
    culprit = tk.compile(source(), cache=False).check().culprit
    assert (culprit.pass_name, culprit.value.name) == (None, value)
    assert "the cpu back end's code for step" in culprit.cause


def test_a_tolerance_decides_what_differs():
    program = with_pass(perceptron(), spoil_the_bias)
    assert program.check(tolerance=0.5)
    assert not program.check(tolerance=1e-3)
    with pytest.raises(tk.OptionError, match="tolerance must be"):
        program.check(tolerance=-1)


def test_rounding_that_the_model_magnifies_is_no_fault():
    text = """(float[64, 64] x) => (y) {
        p = MatMul (x, w) q = Exp (p) far = Mul (q, big) y = Sin (far)
    }"""
    program = tk.compile(model(text, w=floats(64, 64) / 16, big=np.float32(3000.3)))
    verdict = program.check()
    (output,) = verdict.outputs
    assert verdict
    assert output.tolerance < output.error <= output.allowed
    assert "magnifies rounding" in str(verdict)
    assert not program.check(tolerance=output.tolerance)


@pytest.mark.parametrize("node", ["ReduceSum (x, last)", "MatMul (x, ones)"])
def test_a_sum_that_cancels_is_no_fault_but_proves_little(node):
    x = floats(8, 4096)
    source = model(
        f"(float[8, 4096] x) => (y) {{ y = {node} }}", last=[1], ones=np.ones((4096, 2), np.float32)
    )
    verdict = tk.compile(source).check({"x": x - x.mean(1, keepdims=True)})
    assert verdict
    assert "a fault could hide in what is allowed for 'y'" in str(verdict)


def test_a_comparison_with_a_maximum_does_not_widen_the_allowance():
    text = """(float[40, 64] x) => (y) {
        biased = Add (x, b) top = ReduceMax (biased, last) is_top = Equal (biased, top)
        y = Where (is_top, biased, zero)
    }"""
    source = model(text, b=floats(64), last=[1], zero=np.float32(0))
    assert with_pass(source, spoil_the_bias).check().culprit.pass_name == "spoil_the_bias"


def quantised():
    """Each layer rounds to coarse steps, so that an error of one ULP can grow to several."""
    layer = "p{0} = MatMul (x{0}, w) t{0} = Tanh (p{0}) s{0} = Mul (t{0}, k) x{1} = Round (s{0})"
    layers = " ".join(layer.format(n, n + 1) for n in range(12))
    text = f"(float[512, 128] x0) => (x12) {{ {layers} }}"
    return model(text, w=floats(128, 128) / 400, k=np.float32(127.3))


def test_a_small_fault_cannot_hide_in_the_noise_of_quantisation(wrong_rule):
    def tanh_is_slightly_off(op, x):
        return op(x * 1.001) if x.value.name == "p5" else None

    verdict = tk.compile(quantised()).check()
    assert verdict
    assert verdict.outputs[0].error > 0.01
    assert "with the reference's roundings to integers, the error is only" in str(verdict)
    wrong_rule(Tanh, tanh_is_slightly_off)
    culprit = tk.compile(quantised(), cache=False).check().culprit
    assert (culprit.rewrite, culprit.value.name) == ("tanh_is_slightly_off", "t5")


def test_random_operators_draw_the_same_on_both_sides():
    text = "(float[50] x) => (y) { r = RandomNormalLike (x) y = Add (x, r) }"
    program = tk.compile(model(text))
    program.run({"x": floats(50)})
    assert program.check()


def test_the_first_nan_is_found_with_its_cause():
    text = """(float[3] x) => (y, z) {
        big = Exp (x) bigger = Add (big, x) ratio = Div (bigger, big) y = Relu (ratio) z = Neg (x)
    }"""
    verdict = tk.compile(model(text)).check({"x": [1, 200, 2]})
    assert verdict
    assert (str(verdict.nan.origin), verdict.nan.index) == ("Div 'ratio'", (1,))
    assert "the infinity arose at Exp 'big'" in verdict.nan.operands[0]
    assert "outputs with NaN: 'y' (33%)\n" in str(verdict)


def test_a_nan_in_an_input_is_distinguished_from_a_new_one():
    nan = tk.compile(arithmetic()).check({"x": np.full((5, 7), np.nan, np.float32)}).nan
    assert nan.operands[0] == "operand 0, input 'x', holds NaN already"


def test_an_output_that_is_all_nan_gets_a_caveat():
    verdict = tk.compile(
        model("(float[3] x) => (y) { e = Exp (x) n = Neg (e) y = Log (n) }")
    ).check()
    assert verdict.outputs[0].nan_share == 1
    assert "nothing but NaN was compared in 'y'" in str(verdict)
    assert "the made-up inputs may be the cause" in str(verdict)


def test_the_loop_iteration_of_a_nan_is_reported():
    text = """(float x, int64 trips) => (y) {
        y = Loop <body = body (int64 i, bool go, float s) => (bool on, float t) {
            on = Identity (go) t = Log (s)
        }> (trips, "", x)
    }"""
    nan = tk.compile(model(text)).check({"x": 10.0, "trips": 6}).nan
    assert (nan.value, nan.round) == ("t", 3)  # 2.3, 0.83, -0.18, and then NaN


@pytest.mark.parametrize(
    ("precision", "rewrite"),
    [pytest.param("bf16", "choose_operand_types", marks=needs_bf16), ("int8", "quantize_product")],
)
def test_the_cost_of_a_precision_is_what_its_program_loses(precision, rewrite):
    inputs = {"x": floats(9, 256)}
    exact, rough = (tk.compile(perceptron(), precision=it) for it in ("fp32", precision))
    y, rough_y = exact.run(inputs)["y"], rough.run(inputs)["y"]
    for program in exact, rough:
        verdict = program.check(inputs)
        (loss,) = getattr(verdict, precision)
        assert verdict
        assert ("judged only if a tolerance is given" in str(verdict)) == (program is rough)
        assert loss.rms == pytest.approx(np.linalg.norm(rough_y - y) / np.linalg.norm(y), 0.01)
    assert rough.check(inputs, tolerance=1e-4).culprit.rewrite == rewrite
    assert "changes no result" in str(tk.compile(arithmetic()).check())


def test_without_bf16_the_reason_is_given(monkeypatch):
    if not chosen_target().is_x86:
        pytest.skip("it names an x86 processor")
    monkeypatch.setenv("TENSORKILN_CPU", "x86-64")
    assert "x86-64 lacks" in str(tk.compile(arithmetic()).check())


def test_inputs_that_the_model_cannot_take_are_an_error_not_a_verdict():
    program = tk.compile(model("(float[9] x, int64[1] i) => (y) { y = Gather (x, i) }"))
    with pytest.raises(tk.RunError, match="index 50 is out of range"):
        program.check({"x": floats(9), "i": [50]})


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([np.nan, np.inf, 1.0], [np.nan, np.inf, 1.0], 0),
        ([1.0, np.nan], [1.0, 2.0], np.inf),
        ([1.0, 2.0], [1.0, np.nan], np.inf),
        ([-np.inf], [np.inf], np.inf),
        ([1.0], [1.0, 1.0], np.inf),
        ([-1e30, 1.0, 2.0], [-1e30, 1.0, 1.0], 0.5),  # a mask's huge numbers hide nothing
        ([-1e9, -1e9, -1e9, 2.0], [-1e9, -1e9, -1e9, 1.0], 0.5),  # even if they are the most
        ([0.0, 0.25], [0.0, 0.0], 0.25),
        ([1, 2, 3, 5], [1, 2, 3, 4], 0.25),
        ([], [], 0),
    ],
)
def test_distances(actual, expected, error):
    assert distance(np.array(actual), np.array(expected)).error == error

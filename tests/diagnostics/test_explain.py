"""The graph after each pass, what was declined, and the kernels' code."""

import llvmlite.binding as llvm
import numpy as np
import pytest
from explained_models import perceptron
from onnx_models import floats, model

import tensorkiln as tk


def operators(graph):
    return [node.op.name for node in graph]


@pytest.fixture(params=["compiled", "cached", "saved"])
def explanation(request, tmp_path):
    program = tk.compile(perceptron())
    if request.param == "saved":
        program.save(tmp_path / "model.kiln")
        program = tk.load_program(tmp_path / "model.kiln")
    return (tk.compile(perceptron()) if request.param == "cached" else program).explain()


def test_any_program_shows_how_it_came_about(explanation):
    assert operators(explanation.graph("validate")) == [
        "MatMul",
        "Add",
        "Relu",
        "MatMul",
        "Softmax",
    ]
    assert "Softmax" not in operators(explanation.graph("lower"))
    assert "Contract" in operators(explanation.graph())
    assert [it.step for it in explanation.declined()] == list(range(len(explanation.steps)))
    assert "define void @kernel" in explanation.llvm_ir(0)


def test_a_pass_is_named_in_several_ways():
    text = "(float[3] x) => (y) { a = Mul (x, one) unused = Exp (x) y = Softmax (a) }"
    explanation = tk.compile(model(text, one=np.float32(1))).explain()
    runs = explanation.passes()
    first = next(it for it in runs if it.name == "simplify")
    assert (str(first), first.edited, first.nodes) == ("optimise/simplify", True, 2)
    assert operators(explanation.graph(first.number)) == ["Exp", "Softmax"]
    for name in "simplify", "optimise/simplify", "optimise":
        assert operators(explanation.graph(name)) == ["Softmax"]
    assert "ReduceMax" in operators(explanation.graph("clean up/simplify"))
    with pytest.raises(tk.OptionError, match=r"no stage or pass 'fuse'; there are validate, "):
        explanation.graph("fuse")


def test_the_graph_is_that_of_the_pinned_sizes():
    explanation = tk.compile(perceptron(), shapes={"x": (3, 256)}).explain()
    assert explanation.graph("validate").outputs[0].shape == (3, 48)


@pytest.mark.parametrize(
    ("nodes", "name", "reason"),
    [
        ("y = Exp (x)", "y", "it is an output"),
        ("e = Exp (x) y = MatMul (e, w)", "e", "MatMul 'y' multiplies each element many times"),
        ("p = MatMul (x, w) y = Softmax (p)", "p", "Softmax 'y' is not elementwise"),
        ("e = Exp (z) y = Add (x, e)", "e", "would compute each element several times"),
        ("e = Exp (x) t = Transpose (e) y = Add (e, t)", "e", "read at 2 different indices"),
        ("c = CumSum (x, zero) y = Exp (c)", "c", "must be written in order"),
        ("s = ReduceSum (z) y = Add (x, s)", "s", "every thread of its reader would repeat"),
        ("e = Exp (x) y = Det (e)", "e", "Det 'y' has a kernel of its own"),
        ("e = Exp (x) y = Cast<to = 8> (e)", "e", "Cast 'y' runs outside the kernels"),
    ],
)
def test_why_a_fusion_is_declined(nodes, name, reason):
    text = f"(float[40, 40] x, float[40] z) => (y) {{ {nodes} }}"
    explanation = tk.compile(model(text, w=floats(40, 40), zero=np.int64(0))).explain()
    decision = next(it for it in explanation.declined() if it.origin.name == name)
    assert reason in decision.reason
    assert decision.origin in explanation.steps[decision.step].covers


def test_why_two_products_are_no_pipeline():
    assert "too large for a pipeline" in tk.compile(perceptron()).explain().declined()[0].reason


def test_only_the_rewrites_that_stay_declined_are_listed():
    text = "(float[3] x) => (y, z) { y = Div (x, three) q = Div (x, five) z = Erf (q) }"
    source = model(text, three=np.float32(3), five=np.float32(5))
    rewrites = [str(it) for it in tk.compile(source).explain().declined() if it.step is None]
    assert rewrites == [
        "Div 'y' is not rewritten by multiply_by_exact_reciprocal: 1 / 3.0 is not exact"
    ]


def test_a_kernels_code_stands_alone():
    explanation = tk.compile(perceptron()).explain()
    product, softmax = explanation.llvm_ir(0), explanation.llvm_ir(2)
    for text in product, softmax:
        llvm.parse_assembly(text).verify()
        assert text.count("define void @kernel") == 1
    assert (product.count("define "), softmax.count("define ")) > (1, 1)  # it calls a tile
    assert "fdiv" in softmax
    assert "fdiv" not in product


def test_assembly_is_for_the_programs_processor():
    assert "ymm" in tk.compile(perceptron(), cpu="haswell").explain().assembly(0)
    assert "fmla" in tk.compile(perceptron(), cpu="aarch64").explain().assembly(0)


def test_steps_without_code_are_refused():
    explanation = tk.compile(model("(float[3, 3] x) => (y) { y = Cast<to = 8> (x) }")).explain()
    with pytest.raises(tk.OptionError, match="step 0 runs in NumPy"):
        explanation.assembly(0)
    for step in 99, -1, "0":
        with pytest.raises(tk.OptionError, match="there is no step"):
            explanation.llvm_ir(step)
    with pytest.raises(tk.UnsupportedError, match="needs the cpu back end"):
        tk.compile(perceptron(), "reference").explain().llvm_ir(0)


def test_the_arena_includes_the_memory_of_a_loop():
    def total_after_shifts(x):
        def shift(state):
            return state[0] + 1, state[1][::-1] + 1

        return tk.while_loop(lambda state: state[0] < 3, shift, (0, x))[1].sum()

    x = np.zeros(2**16, np.float32)
    program = tk.jit(total_after_shifts, threads=1).program(x)
    program.run({"x": x})
    assert 2 * x.nbytes <= program.explain().arena_bytes < 3 * x.nbytes

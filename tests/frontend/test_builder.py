import numpy as np
import pytest
from traced import assert_same, normal

import tensorkiln as tk


def planes(*levels):
    return np.array(levels, np.float32).repeat(16).reshape(3, 4, 4)


def tutorial(in1, in2, out):
    """The example of ADE's tutorial. H and I reach no output."""
    builder = tk.Builder().node("A", "Add").node("F", "Sub").node("G", "Sqrt").node("I", "Sub")
    for name, op, constant, source in [
        *(("B", "AddC", 1, "A"), ("D", "MulC", 3, "B")),
        *(("E", "SubC", 4, "C"), ("H", "MulC", 5, "E")),
    ]:
        builder.node(name, op, constant=constant).link(source, 0, name, 0)
    builder.node("C", "AddC", constant=2)
    builder.link("D", 0, "F", 0).link("E", 0, "F", 1).link("F", 0, "G", 0)
    builder.link("C", 0, "I", 0).link("H", 0, "I", 1)
    builder.input("in1", "A", 0).input("in2", "A", 1).input("in2", "C", 0).output("out", "G", 0)
    return builder.bind("in1", in1).bind("in2", in2).bind("out", out)


def test_the_tutorial_runs_in_place(backend):
    in1, out = planes(1, 2, 3), planes(0, 0, 0)
    program = tk.compile(tutorial(in1, planes(4, 5, 6), out).build(), backend)
    assert program.run()["out"] is out
    assert_same(out, planes(4, 4.5825757, 5.0990195))
    in1[:] = 4
    program.run_async().wait()
    assert_same(out, np.sqrt(planes(25, 27, 29)))
    program.run({"in1": planes(1, 2, 3)})
    assert_same(out, planes(4, 4.5825757, 5.0990195))


def test_the_tutorial_is_one_kernel_with_no_buffers():
    program = tk.compile(tutorial(planes(1, 2, 3), planes(4, 5, 6), planes(0, 0, 0)).build())
    program.run()
    (step,) = program.explain().steps
    assert sorted(origin.name for origin in step.covers) == list("ABCDEFG")
    assert program.explain().arena_bytes == 0


def test_outputs_may_be_strided_repeated_or_alias_an_input(backend):
    x, wide = normal(64, 64), np.zeros((64, 128))
    wanted = x.T.copy()
    builder = tk.Builder().node("t", "Transpose", perm=[1, 0]).input("x", "t", 0).bind("x", x)
    builder.output("over", "t", 0).bind("over", x).output("apart", "t", 0).bind(
        "apart", wide[:, ::2]
    )
    tk.compile(builder.build(), backend).run()
    assert_same(x, wanted)
    assert_same(wide[:, ::2], wanted)


def test_declared_data_is_passed_and_returned():
    builder = tk.Builder().node("s", "Softmax", axis=0).input("x", "s", 0).output("y", "s", 0)
    builder.declare("x", "float32", ["n"]).declare("y", "float32", [None])
    ones = np.ones(4, np.float32)
    assert_same(tk.compile(builder.build()).run({"x": ones})["y"], ones / 4)


def small():
    x = normal(3)
    builder = tk.Builder().node("a", "Add").node("b", "Sqrt").link("a", 0, "b", 0)
    builder.input("x", "a", 0).input("x", "a", 1).output("y", "b", 0)
    return builder.bind("x", x).bind("y", x.copy())


def lone(op="Sqrt"):
    return tk.Builder().node("a", op)


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        (lambda: small().node("a", "Sub"), "already a node named 'a'"),
        (lambda: lone("sqrt"), "node 'a': there is no operator named 'sqrt'; is it 'Sqrt'"),
        (lambda: lone("AddC"), "node 'a': AddC needs the attribute constant="),
        (lambda: small().node("c", "Sqrt", axis=1), "Sqrt has no attribute 'axis'"),
        (lambda: small().link("z", 0, "a", 0), "port 0 of node 'z' is used, but there is no node"),
        (
            lambda: small().node("c", "Neg").link("b", 0, "c", 0).link("c", 0, "a", 1),
            "a cycle, a -> b -> c -> a: port 0 of node 'a' feeds port 0 of node 'b'",
        ),
        (lambda: small().input("z", "b", 0), "input 'z', at port 0 of node 'b', has no shape"),
        (lambda: small().output("z", "a", 0), "output 'z', at port 0 of node 'a', has no shape"),
        (lambda: small().output("x", "a", 0), "'x' is both written, by port 0 of node 'a', and"),
        (lambda: lone().output("y", "a", 0), "no input"),
        (lambda: lone().input("x", "a", 0), "no output"),
        (lambda: small().output("y", "a", 0), "two writers: port 0 of node 'b' and port 0 of"),
        (lambda: small().input("x", "b", 1), "input port 1 of node 'b' is out of range"),
        (lambda: small().input("x", "b", -1), "port -1 of node 'b' is out of range"),
        (
            lambda: small().node("c", "Neg").link("b", 1, "c", 0),
            "output port 1 of node 'b' is out of range",
        ),
        (lambda: small().input("x", "b", 0), "port 0 of node 'b' is fed twice: by port 0 of node"),
        (lambda: small().node("c", "Sub").input("x", "c", 0), "port 1 of node 'c' .Sub. is not"),
        (
            lambda: (
                small().node("c", "Sub").input("x", "c", 0).input("z", "c", 1).bind("z", normal(2))
            ),
            r"Sub 'c': sizes 2 and 3 do not broadcast\n  input 0  float64\[3\]",
        ),
        (lambda: small().bind("y", normal(4)), r"float64\[4\], but port 0 of node 'b' gives"),
        (lambda: small().bind("y", np.ones(3, "f")), r"float32\[3\], but port 0 of node 'b' gives"),
        (lambda: small().bind("y", np.broadcast_to(1.0, 3)), "read-only"),
        (lambda: small().bind("y", [0, 0, 0]), "must be bound to an array"),
        (lambda: small().bind("z", normal(3)), "'z' is bound or declared, but is neither"),
    ],
)
def test_each_mistake_has_its_own_error(mistake, complaint):
    with pytest.raises(tk.GraphError, match=complaint):
        mistake().build()


def test_only_memory_that_can_be_shared_is_bound():
    packed = tk.Tensor(np.ones((1, 3, 2, 2), np.float32), layout="NCHW").to(layout="NC4HW4")
    for given in packed, np.float32(1):
        with pytest.raises(tk.GraphError, match="in place"):
            tk.Builder().bind("x", given)
    with pytest.raises(tk.InputError, match="lose its mask"):
        tk.Builder().bind("x", np.ma.masked_greater([1.0, 999], 9))
    with pytest.raises(tk.GraphError, match="an element type and a shape"):
        tk.Builder().declare("x", "float32", 3)


def test_a_gradient_reads_the_bound_inputs():
    x = np.array(3.0)
    builder = tk.Builder().node("square", "Mul").input("x", "square", 0).input("x", "square", 1)
    graph = builder.output("y", "square", 0).bind("x", x).bind("y", np.empty(())).build()
    assert tk.compile(tk.grad(graph, "x")).run() == {"d_x": 6}

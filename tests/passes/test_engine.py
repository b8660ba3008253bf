import itertools
import sys

import pytest
from onnx_models import model, result

import tensorkiln as tk
from tensorkiln.graph import Graph, Symbol
from tensorkiln.operators import Writer
from tensorkiln.operators.activations import Relu
from tensorkiln.passes import Engine, analysis, standard_engine
from tensorkiln.passes.engine import MAX_ROUNDS
from tensorkiln.passes.pipeline import add_lowering
from tensorkiln.tensor.dtypes import DType

NEGATED = model("(float[2] x) => (z) { y = Neg (x) z = Abs (y) }")


def drop_last_node(graph):
    if len(graph) > 1:
        last = list(graph)[-1]
        graph.replace(last, last.inputs)


def engine_of(function, repeats=False):
    engine = Engine()
    engine.add_stage("only", repeats=repeats)
    engine.add_pass("only", function)
    return engine


def test_a_users_pass_changes_the_program_and_not_their_graph(backend):
    engine, graph = tk.Engine(), tk.load(NEGATED)
    engine.add_stage("mine", after="validate")
    engine.add_pass("mine", drop_last_node)
    assert result(tk.compile(graph, backend, engine=engine), x=[1, -2]).tolist() == [-1, 2]
    assert list(engine.stages) == ["validate", "mine", "optimise"]
    assert len(graph) == 2


def test_a_graph_that_a_users_pass_breaks_is_not_compiled(backend):
    def tie_a_knot(graph):
        first, last = graph
        graph.relink(first, 0, last.output)

    engine = tk.Engine()
    engine.add_stage("mine")
    engine.add_pass("mine", tie_a_knot)
    with pytest.raises(tk.GraphError, match="Neg 'y': input 0 is read before"):
        tk.compile(NEGATED, backend, engine=engine)


def test_callbacks_surround_each_round_until_nothing_changes():
    engine, events = engine_of(drop_last_node, repeats=True), []
    engine.add_callbacks(
        before=lambda stage, name, graph: events.append((stage, name, len(graph))),
        after=lambda stage, name, graph: events.append(len(graph)),
    )
    engine.run(tk.load(NEGATED))
    assert events == [("only", "drop_last_node", 2), 1, ("only", "drop_last_node", 1), 1]


def test_a_pass_that_found_nothing_is_skipped_until_the_graph_is_edited():
    engine, lengths = Engine(), []

    def look(graph):
        lengths.append(len(graph))

    for number, function in enumerate([look, look, drop_last_node, look]):
        engine.add_stage(str(number), repeats=True)
        engine.add_pass(str(number), function)
    engine.run(tk.load(NEGATED))
    assert lengths == [2, 1]


def test_rounds_are_bounded():
    graph = tk.load(NEGATED)
    engine_of(lambda graph: Writer(graph).iota(3), repeats=True).run(graph)
    assert len(graph) == 2 + MAX_ROUNDS


def test_a_failing_pass_is_named():
    def broken(graph):
        raise KeyError("lost")

    with pytest.raises(tk.PassError, match=r"pass 'broken' of stage 'only' failed: .*lost"):
        engine_of(broken).run(Graph())


def test_stages_are_checked_by_name():
    with pytest.raises(tk.OptionError, match="no stage named 'late'; there are validate, optimise"):
        tk.Engine().add_pass("late", drop_last_node)
    with pytest.raises(tk.OptionError, match="already a stage named 'validate'"):
        tk.Engine().add_stage("validate")


def test_an_analysis_is_kept_until_the_graph_is_edited():
    calls, graph = itertools.count(), tk.load(NEGATED)
    numbered = analysis(lambda graph: next(calls))
    assert [numbered(graph), numbered(graph)] == [0, 0]
    drop_last_node(graph)
    assert numbered(graph) == 1


def chain(nodes):
    """Has work for every pass, and one value that very many nodes read."""
    graph = Graph()
    shared = x = Writer(graph).input("x", DType.float32, (Symbol("n"), 4))
    while len(graph) < nodes:
        turned = x.transpose(1, 0).transpose(1, 0)
        x = Relu()(turned * (x.coerce(2) + 1)) + abs(shared)
    graph.add_output("y", x.value)
    return graph


def lines_run_by_the_passes(graph):
    engine, lines = standard_engine(), itertools.count()
    add_lowering(engine)

    def trace(frame, event, argument):
        next(lines)
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        engine.run(graph)
    finally:
        sys.settrace(previous)
    return next(lines)


def test_ten_times_the_nodes_are_ten_times_the_work():
    small, large = map(lines_run_by_the_passes, (chain(500), chain(5000)))
    assert 9 < large / small < 10.5

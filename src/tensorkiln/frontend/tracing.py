"""From a Python function to a graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from tensorkiln.errors import Error, TracingError
from tensorkiln.frontend.operands import Operand, term_of
from tensorkiln.frontend.pytrees import PyTree, TreeDef, flatten, path_name
from tensorkiln.frontend.scopes import ConstantLifter, Scope, outside_any_scope
from tensorkiln.frontend.tracer import Tracer, is_number
from tensorkiln.graph import Graph, TensorType
from tensorkiln.operators import Term, Writer
from tensorkiln.operators.inliner import inline
from tensorkiln.passes.redundancy import remove_dead_code


class Parameter(NamedTuple):
    type: TensorType
    weak: bool = False
    name: str = ""

    @staticmethod
    def like(x: Operand) -> Parameter:
        return Parameter(term_of(x).type, is_number(x))


class Trace:
    """A function, called on tracers. The graph has no outputs until `finish` is called."""

    def __init__(
        self,
        function: Callable[..., PyTree],
        parameters: Sequence[Parameter],
        name: str,
        lifter: ConstantLifter | None = None,
    ) -> None:
        self.scope = scope = Scope(name, lifter)
        self.inputs = [scope.graph.add_input(it.name, it.type) for it in parameters]
        pairs = zip(self.inputs, parameters, strict=True)
        with scope.entered(), _explain_numpy_errors():
            self.result = function(*(Tracer(value, scope, it.weak) for value, it in pairs))

    def finish(self, results: Sequence[Term], names: Sequence[str] = ()) -> Graph:
        """The graph with these outputs, after dead code elimination."""
        graph = self.scope.graph
        for result, name in zip(results, names or [""] * len(results), strict=True):
            graph.add_output(name, result.value)
        remove_dead_code(graph)
        return graph

    def captured_terms(self) -> list[Term]:
        """The captured values, which are passed for the inputs that follow the parameters."""
        return list(map(Scope.active().writer.term, self.scope.captured))


@contextmanager
def _explain_numpy_errors() -> Iterator[None]:
    """NumPy reports `array[i] = traced` as "setting an array element with a sequence"."""
    try:
        yield
    except ValueError as error:
        if isinstance(error, Error) or not isinstance(error.__cause__, TracingError):
            raise
        advice = "to store it in an array, use a = tk.ops.asarray(a).at[i].set(y)"
        raise TracingError(f"{error.__cause__}; {advice}") from error


def graph_of(trace: Trace) -> tuple[Graph, TreeDef]:
    """The graph of a top-level function. Outputs are named by their paths in its result."""
    leaves, treedef = flatten(trace.result)
    with trace.scope.entered(), trace.scope.labelled("the result"):
        results = list(map(term_of, leaves))
    root = () if treedef.kind is dict else ("output",)
    names = unique_names([path_name((*root, *path)) for path in treedef.paths()])
    return trace.finish(results, names), treedef


def unique_names(names: Sequence[str]) -> list[str]:
    """Paths may be spelled alike, as those of `{"a.b": x}` and `{"a": {"b": y}}` are."""
    taken: dict[str, None] = {}
    for name in names:
        while name in taken or not name:
            name += "'"
        taken[name] = None
    return list(taken)


def traced_into(
    writer: Writer, function: Callable[..., PyTree], arguments: Sequence[PyTree]
) -> PyTree:
    """Trace a user's function on pytrees of terms, and inline it at `writer`."""
    terms, treedef = flatten(arguments)
    parameters = [Parameter(term.type) for term in terms]
    with outside_any_scope():
        trace = Trace(lambda *tracers: function(*treedef.unflatten(tracers)), parameters, "")
        graph, results = graph_of(trace)
    for node in graph if writer.origin else ():
        node.meta.set(writer.origin)
    return results.unflatten(inline(graph, writer, terms))


def call_on_terms(
    function: Callable[..., Any], terms: Sequence[Term], writer: Writer
) -> list[Term]:
    return flatten(traced_into(writer, function, list(terms)))[0]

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
    """A function's call on new inputs. The graph has no outputs until it is `closed`."""

    def __init__(
        self,
        function: Callable[..., PyTree],
        parameters: Sequence[Parameter],
        name: str,
        lifting: ConstantLifter | None = None,
    ) -> None:
        self.scope = scope = Scope(name, lifting)
        self.inputs = [scope.graph.add_input(it.name, it.type) for it in parameters]
        pairs = zip(self.inputs, parameters, strict=True)
        with scope.entered(), _with_numpy_explained():
            self.result = function(*(Tracer(value, scope, it.weak) for value, it in pairs))

    def finish(self, results: Sequence[Term], names: Sequence[str] = ()) -> Graph:
        """With these outputs, and without the nodes that they do not need."""
        graph = self.scope.graph
        for result, name in zip(results, names or [""] * len(results), strict=True):
            graph.add_output(name, result.value)
        remove_dead_code(graph)
        return graph

    def outer_terms(self) -> list[Term]:
        """What the function read from around it, for the inputs that follow its parameters."""
        return list(map(Scope.active().writer.term, self.scope.captured))


@contextmanager
def _with_numpy_explained() -> Iterator[None]:
    """NumPy reports `array[i] = traced` as "setting an array element with a sequence"."""
    try:
        yield
    except ValueError as error:
        if isinstance(error, Error) or not isinstance(error.__cause__, TracingError):
            raise
        advice = "to store it in an array, use a = tk.ops.asarray(a).at[i].set(y)"
        raise TracingError(f"{error.__cause__}; {advice}") from error


def graph_of(trace: Trace) -> tuple[Graph, TreeDef]:
    """The graph of a whole function. Outputs are named by their places in its result."""
    leaves, structure = flatten(trace.result)
    with trace.scope.entered(), trace.scope.labelled("the result"):
        results = list(map(term_of, leaves))
    root = () if structure.kind is dict else ("output",)
    names = unique_names([path_name((*root, *path)) for path in structure.paths()])
    return trace.finish(results, names), structure


def unique_names(names: Sequence[str]) -> list[str]:
    """Paths may read alike, as those of `{"a.b": x}` and `{"a": {"b": y}}` do."""
    taken: dict[str, None] = {}
    for name in names:
        while name in taken or not name:
            name += "'"
        taken[name] = None
    return list(taken)


def traced_into(
    writer: Writer, function: Callable[..., PyTree], arguments: Sequence[PyTree]
) -> PyTree:
    """Call a user's function on trees of terms, for a graph that is not being traced itself."""
    terms, structure = flatten(arguments)
    parameters = [Parameter(term.type) for term in terms]
    with outside_any_scope():
        trace = Trace(lambda *tracers: function(*structure.unflatten(tracers)), parameters, "")
        graph, results = graph_of(trace)
    for node in graph if writer.origin else ():
        node.meta.set(writer.origin)
    return results.unflatten(inline(graph, writer, terms))


def call_on_terms(
    function: Callable[..., Any], terms: Sequence[Term], writer: Writer
) -> list[Term]:
    return flatten(traced_into(writer, function, list(terms)))[0]

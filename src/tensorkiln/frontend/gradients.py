"""Gradients of traced functions, and of graphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tensorkiln.autodiff import Vjp
from tensorkiln.errors import DTypeError, GraphError, OptionError
from tensorkiln.frontend.operands import term_of
from tensorkiln.frontend.pytrees import PyTree, flatten
from tensorkiln.frontend.scopes import Scope
from tensorkiln.frontend.tracer import Tracer, is_number
from tensorkiln.frontend.tracing import Parameter, Trace
from tensorkiln.graph import Graph, TensorType, Value
from tensorkiln.graph.interface import Bindings, Template
from tensorkiln.operators import Term, Writer
from tensorkiln.passes.redundancy import remove_dead_code
from tensorkiln.passes.weights import lift_weights


def differentiate(
    function: Callable[[PyTree], Any], variables: PyTree, has_aux: bool
) -> tuple[Any, PyTree]:
    """The function's result, and the gradient of its value for each leaf of `variables`."""
    scope = Scope.active()
    leaves, treedef = flatten(variables)
    with scope.labelled("grad"):
        parameters = list(map(Parameter.like, leaves))
        for parameter in parameters:
            _require_float(parameter.type, "an argument")
        trace = Trace(lambda *given: function(treedef.unflatten(given)), parameters, "")
        if has_aux and not (isinstance(trace.result, tuple | list) and len(trace.result) == 2):
            raise GraphError("with has_aux, the function must give a pair: its value, and the rest")
        if flatten(trace.result[0] if has_aux else trace.result)[1].kind is not None:
            raise GraphError("the function must give one number; has_aux=True allows a second part")
        results, result_treedef = flatten(trace.result)
        with trace.scope.entered():
            graph = trace.finish(list(map(term_of, results)))
        _require_loss(graph.outputs[0].type, "the function's value")
        outer = trace.captured_terms()
        varied = [True] * len(leaves) + [False] * len(outer)
        vjp = Vjp(graph, scope.writer, [*map(term_of, leaves), *outer], varied)
        gradients = vjp.pullback([vjp.results[0].coerce(1), *[None] * (len(results) - 1)])
    outputs = zip(vjp.results, results, strict=True)
    values = result_treedef.unflatten(
        Tracer(term.value, scope, is_number(x)) for term, x in outputs
    )
    pairs = zip(gradients, parameters, strict=True)
    return values, treedef.unflatten(Tracer(term.value, scope, it.weak) for term, it in pairs)


def differentiate_graph(
    graph: Graph, names: Sequence[str], output: str | None, with_value: bool
) -> Graph:
    """A graph of the same inputs that gives "d_NAME" for each weight or input named."""
    if (template := Template.of(graph)) and not template.complete:
        raise GraphError("this model's form depends on its inputs; call it in a traced function")
    port = _port_of(graph, output)
    _require_loss(graph.outputs[port].type, f"output {graph.output_names[port]!r}")
    forwards, weights = graph.copy(), graph.weights(scalars=True)
    inputs = [value.name for value in graph.inputs]
    lift_weights(forwards, [name for name in dict.fromkeys(names) if name not in inputs])
    writer = Writer(Graph(graph.name))
    arguments = [writer.input(value.name, value.dtype, value.shape) for value in graph.inputs]
    for value in forwards.inputs[len(inputs) :]:
        arguments.append(writer.term(Value.constant(weights[value.name], value.name)))
    variables = [value for value in forwards.inputs if value.name in names]
    for value in variables:
        _require_float(value.type, f"input {value.name!r}")
    vjp = Vjp(forwards, writer, arguments, [x in variables for x in forwards.inputs])
    seeds: list[Term | None] = [None] * len(graph.outputs)
    seeds[port] = vjp.results[port].coerce(1)
    gradients = dict(zip([value.name for value in variables], vjp.pullback(seeds), strict=True))
    if with_value:
        writer.graph.add_output(graph.output_names[port], vjp.results[port].value)
    for name in dict.fromkeys(names):
        writer.graph.add_output(f"d_{name}", gradients[name].value)
    if bindings := graph.meta.get(Bindings):
        writer.graph.meta.set(Bindings(bindings.inputs, {}))
    remove_dead_code(writer.graph)
    return writer.graph


def _port_of(graph: Graph, output: str | None) -> int:
    names = graph.output_names
    if output is None and len(names) == 1:
        return 0
    if output not in names:
        raise OptionError(f"output= must name the loss, one of {', '.join(map(repr, names))}")
    return names.index(output)


def _require_float(type: TensorType, role: str) -> None:
    if not type.dtype.is_float:
        raise DTypeError(f"{role} is {type}, but only floats have gradients")


def _require_loss(type: TensorType, role: str) -> None:
    _require_float(type, role)
    if type.size != 1:
        raise GraphError(f"{role} must be one number, not {type}; take its sum or mean")

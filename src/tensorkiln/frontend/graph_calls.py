"""Calling whole graphs, and single operators, from traced code."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tensorkiln.errors import DTypeError, InputError, UnsupportedError
from tensorkiln.frontend.operands import Operand, is_weak, term_of
from tensorkiln.frontend.scopes import Scope
from tensorkiln.frontend.tracer import OPERATIONS, operation, run_operation
from tensorkiln.graph import Graph, Size, Symbol, TensorType, Value, guards, sizes
from tensorkiln.graph.interface import Assumptions, Interface, Template, Undetermined
from tensorkiln.operators import Op, Term
from tensorkiln.operators.catalogue import operator_named
from tensorkiln.operators.inliner import inline
from tensorkiln.passes.validation import pin_sizes
from tensorkiln.passes.weights import lift_weights


def apply(op: Op | type[Op] | str, *operands: Operand, **attributes: Any) -> Any:
    """Apply an operator, or its name, without type promotion. Several results come as a list."""
    results = call_operator(operator_named(op, attributes), operands)
    return results[0] if len(results) == 1 else results


def call_operator(op: Op, operands: Sequence[Operand]) -> list[Any]:
    """Python scalars adopt the element type of the last array."""

    def build() -> list[Term]:
        terms = [None if is_weak(x) else term_of(x) for x in operands]
        dtype = next((term.dtype for term in reversed(terms) if term), None)
        filled = [term or term_of(x, dtype) for term, x in zip(terms, operands, strict=True)]
        return Scope.active().writer.apply(op, *filled)

    return list(run_operation(op.name, build))


# Not by `@operation`, which would label the node with this name in place of its operator's.
OPERATIONS["call_operator"] = call_operator


@operation
def call(
    graph: Graph, arguments: Sequence[Operand], named: Mapping[str, Operand]
) -> dict[str, Term]:
    """Inline a graph into the traced one, so that they are optimised together."""
    template = Template.of(graph)
    interface = graph.meta[Interface] if template else Interface.of(graph)
    for declared in (it for it in interface.inputs if it.is_container or it.nullable):
        raise UnsupportedError(f"input {declared.name!r} is not a tensor, so it can only be run")
    given = _by_name(interface, arguments, named)
    if template and (template.guessed or not template.complete):
        graph = _specialised(template, interface, given)
    else:
        graph = graph.copy()
    inputs = {value.name for value in graph.inputs}
    lift_weights(graph, [name for name in given if name not in inputs])
    terms = [_argument(given[value.name], value) for value in graph.inputs]
    values = _symbol_values(graph, terms)
    for term, value in zip(terms, graph.inputs, strict=True):
        _require_shape(term, value.name, value.type.substitute(values))
    pin_sizes(graph, values)
    fitted = [term.reshape(value.shape) for term, value in zip(terms, graph.inputs, strict=True)]
    return dict(zip(graph.output_names, inline(graph, Scope.active().writer, fitted), strict=True))


def _by_name(
    interface: Interface, arguments: Sequence[Operand], named: Mapping[str, Operand]
) -> dict[str, Operand]:
    names = [declared.name for declared in interface.inputs]
    wanted = ", ".join(f"{it.name!r}: {it}" for it in interface.inputs) or "no inputs"
    given = dict(zip(names, arguments, strict=False))
    faults = [f"input {name!r} is given twice" for name in given.keys() & named.keys()]
    faults += [f"input {name!r} is missing" for name in names[len(given) :] if name not in named]
    faults += [f"{len(arguments)} inputs are too many"] * (len(arguments) > len(names))
    if faults:
        raise InputError(f"{'; '.join(faults)}; the graph takes {wanted}")
    return given | dict(named)


def _specialised(template: Template, interface: Interface, given: Mapping[str, Operand]) -> Graph:
    """Specialise a model whose graph depends on the shapes of its inputs."""
    terms = {it.name: term_of(given[it.name]) for it in interface.inputs}
    shapes = {
        name: tuple(size if isinstance(size, int) else None for size in term.shape)
        for name, term in terms.items()
    }
    graph = template.importer.import_with(Assumptions(shapes=shapes))
    if isinstance(graph, Undetermined):
        deciding = ", ".join(map(repr, sorted(graph.values))) or "free sizes"
        raise UnsupportedError(f"a rank or an axis of the graph depends on {deciding}")
    return graph


def _argument(given: Operand, parameter: Value) -> Term:
    takes_number = is_weak(given) and (
        parameter.dtype.is_float or not term_of(given).dtype.is_float
    )
    term = term_of(given, parameter.dtype if takes_number else None)
    if (term.dtype, term.rank) != (parameter.dtype, parameter.type.rank):
        raise DTypeError(f"input {parameter.name!r} must be {parameter.type}, not {term.type}")
    return term


def _symbol_values(graph: Graph, terms: Sequence[Term]) -> dict[Symbol, Size]:
    """Bind the inputs' symbols, and rename the graph's own, as it may be inlined twice."""
    defined = (symbol for part in graph.walk() for node in part for symbol in node.op.defines)
    values: dict[Symbol, Size] = {it: sizes.fresh_symbol(signed=it.low < 0) for it in defined}
    for value, term in zip(graph.inputs, terms, strict=True):
        for size, given in zip(value.shape, term.shape, strict=True):
            if isinstance(size, Symbol):
                values.setdefault(size, given)
    return values


def _require_shape(term: Term, name: str, wanted: TensorType) -> None:
    role = repr(name).replace("{", "{{").replace("}", "}}")
    for axis, pair in enumerate(zip(wanted.shape, term.shape, strict=True)):
        message = f"axis {axis} of input {role} must have size {{}}, not {{}}"
        term.writer.require(guards.equal(*pair, message))

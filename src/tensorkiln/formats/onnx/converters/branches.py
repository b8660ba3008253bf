"""If, and the branches that other converters emit."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from tensorkiln.errors import GraphError, UnsupportedError
from tensorkiln.formats.onnx.context import NodeContext
from tensorkiln.formats.onnx.graphs import convert_graph
from tensorkiln.formats.onnx.guesses import Fork, Guesses, with_guesses
from tensorkiln.formats.onnx.protos import GraphProto, NodeProto
from tensorkiln.formats.onnx.ragged import MixedItems, as_ragged, item_type
from tensorkiln.formats.onnx.registry import converts
from tensorkiln.formats.onnx.scopes import PRECISE_ATTEMPTS, Scope
from tensorkiln.formats.onnx.values import (
    Argument,
    OnnxValue,
    Ragged,
    leaves,
    mapped,
    refilled,
    to_values,
)
from tensorkiln.graph import Graph, Size, Symbol, TensorType, Value, sizes
from tensorkiln.operators import Term, Writer
from tensorkiln.operators.control import Fail, Switch
from tensorkiln.operators.movement import appended_pieces
from tensorkiln.operators.terms import concatenate
from tensorkiln.passes.analysis import defined_symbols

_VARYING_RESULTS = "a rank changes as the run goes on, and so do those that its sub-graph gives"


class _Branch(NamedTuple):
    scope: Scope
    writer: Writer
    results: list[Argument]


@converts("If")
def branch(
    ctx: NodeContext, condition: Term, *, then_branch: GraphProto, else_branch: GraphProto
) -> tuple[Argument, ...]:
    condition, protos = condition.reshape(()), (else_branch, then_branch)
    path = (*ctx.scope.path, ctx.place)
    if condition.value.array is None and ctx.scope.unmerged[path] < PRECISE_ATTEMPTS:
        with suppress(MixedItems):
            if (results := _switch(ctx, condition, dict(enumerate(protos)))) is not None:
                return tuple(results)
        ctx.scope.unmerged[path] += 1
    if (known := ctx.assumed_sizes(condition)) is not None:
        chosen = ctx.guess(known[0], (1, 0))
    else:
        chosen = ctx.integer(condition)
        # The branch's own guards must not fail before the run has read the condition.
        if ctx.guesses_made and (results := _switch(ctx, condition, {chosen: protos[chosen]})):
            return tuple(results)
    scope = ctx.scope.inlined(f"{ctx.place} {chosen}")
    return tuple(map(ctx.to_terms, convert_graph(scope, protos[chosen])))


def convert_body(
    scope: Scope, proto: GraphProto, arguments: Sequence[OnnxValue] | None = None
) -> list[OnnxValue]:
    """As `convert_graph`, for a graph that may run many times, with other ranks in it each time.

    Where a guess varies, the graph is converted twice more: for that outcome, and for the others.
    """
    scope.may_fork = True
    try:
        return convert_graph(scope, proto, arguments)
    except Fork as fork:
        scope.names.clear()
        ctx = NodeContext(scope, NodeProto(), fork.origin)
        holds = ctx.writer.sizes([fork.holds], ()) > 0
    if (results := _switch(ctx, holds, {0: proto, 1: proto}, arguments)) is None:
        raise UnsupportedError(f"{ctx.origin}: {_VARYING_RESULTS}")
    return list(map(to_values, results))


def emit_branches(
    ctx: NodeContext,
    condition: Term,
    if_true: Callable[..., Sequence[Term]],
    if_false: Callable[..., Sequence[Term]],
    *arguments: Term | None,
) -> Sequence[Term]:
    """Each function takes a context and the arguments. Their results must have the same types."""
    if condition.value.array is not None:
        return (if_true if condition.value.array else if_false)(ctx, *arguments)

    def graph_of(function: Callable[..., Sequence[Term]]) -> Graph:
        scope = ctx.scope.nested("branch", ctx.place, ctx.scope.guesses)
        inner = NodeContext(scope, NodeProto(), ctx.origin)
        inputs = [it and inner.writer.input("", it.dtype, it.shape) for it in arguments]
        return inner.writer.finish(function(inner, *inputs))

    graphs = graph_of(if_false), graph_of(if_true)
    switch = Switch(graphs, tuple(it.type for it in graphs[0].outputs))
    return ctx.writer.apply(switch, condition, *filter(None, arguments))


def _switch(
    ctx: NodeContext,
    condition: Term,
    protos: Mapping[int, GraphProto],
    arguments: Sequence[OnnxValue] | None = None,
) -> list[Argument] | None:
    """The results of a `Switch`, or None where the branches differ in more than sizes.

    A branch that is invalid, or left out, fails the runs that take it.
    """

    def build(number: int, guesses: Guesses) -> _Branch:
        scope = ctx.scope.nested(protos[number].name, f"{ctx.place} {number}", guesses)
        given = arguments and [mapped(scope.capture, it) for it in arguments]
        writer = Writer(scope.graph, origin=ctx.origin)
        results = convert_body(scope, protos[number], given)
        return _Branch(scope, writer, [mapped(writer.term, it) for it in results])

    built: dict[int, _Branch] = {}
    errors = dict.fromkeys((0, 1), GraphError("this branch was guessed not to be taken"))
    for number in protos:
        try:
            if len(protos) == 1:  # the nodes that follow may refute its guesses too
                built[number] = build(number, ctx.scope.guesses)
            else:
                built[number] = with_guesses(partial(build, number))
        except GraphError as error:
            errors[number] = error
    if not built:
        raise errors[min(protos)]
    return _merged(ctx, condition, built, errors)


def _merged(
    ctx: NodeContext, condition: Term, built: dict[int, _Branch], errors: dict[int, GraphError]
) -> list[Argument] | None:
    branches = list(built.values())
    if len({len(it.results) for it in branches}) > 1:
        return None
    prefixes = [_align(ctx, branches, port) for port in range(len(branches[0].results))]
    if len({tuple(map(_form, it.results)) for it in branches}) > 1:
        return None
    graphs = {number: it.writer.finish(leaves(*it.results)) for number, it in built.items()}
    types, varying = _common_types(list(graphs.values()))
    for number in errors.keys() - built.keys():
        graphs[number] = _failing_branch(str(errors[number]), types, varying)
    arguments = list(dict.fromkeys(x for it in branches for x in it.scope.captured))
    for number, graph in graphs.items():
        captured = built[number].scope.captured if number in built else {}
        graph.inputs = [captured.get(x) or Value(x.type) for x in arguments]
    switch = Switch((graphs[0], graphs[1]), tuple(types), tuple(varying))
    made = ctx.writer.apply(switch, condition, *map(ctx.writer.term, arguments))
    return list(map(_extended, prefixes, refilled(branches[0].results, iter(made))))


def _form(result: Argument) -> tuple[object, ...]:
    return type(result), *((x.dtype, x.rank) for x in leaves(result))


def _align(ctx: NodeContext, branches: list[_Branch], port: int) -> list[Term]:
    """Make sequences of different lengths ragged. Gives the prefixes that `_extended` restores."""
    results = [it.results[port] for it in branches]
    sequences = [it for it in results if isinstance(it, list | Ragged)]
    are_alike = isinstance(results[0], list) and len(set(map(_form, results))) == 1
    if len(sequences) < len(results) or are_alike:
        return []
    hidden = set().union(*(defined_symbols(it.scope.graph) for it in branches))
    type = item_type(*sequences, hidden=hidden)
    packed = [as_ragged(it.writer, x, type) for it, x in zip(branches, sequences, strict=True)]
    prefixes, suffixes = _without_common_prefix(branches, packed)
    for it, result in zip(branches, suffixes, strict=True):
        it.results[port] = result
    return list(map(ctx.writer.term, prefixes))


def _without_common_prefix(
    branches: list[_Branch], results: list[Ragged[Term]]
) -> tuple[list[Value], list[Ragged[Term]]]:
    """Branches that only append to one outer sequence give just what they add.

    The appending is then done outside them, where a loop can do it in place.
    """
    starts, suffixes = set(), []
    for it, result in zip(branches, results, strict=True):
        outer = {inner: source for source, inner in it.scope.captured.items()}
        starts.add(tuple(outer.get(appended_pieces(x.value)[0]) for x in leaves(result)))
        suffixes.append(
            dataclasses.replace(
                result, elements=_suffix(result.elements), layout=_suffix(result.layout)
            )
        )
    prefixes = list(filter(None, starts.pop()))
    return (prefixes, suffixes) if len(prefixes) == 2 and not starts else ([], results)


def _suffix(x: Term) -> Term:
    _, *pieces = map(x.writer.term, appended_pieces(x.value))
    return concatenate(pieces, 0) if pieces else x.slice(0, 0, 0)


def _extended(prefixes: list[Term], result: Argument) -> Argument:
    remaining = iter(prefixes)
    return mapped(lambda x: concatenate([next(remaining), x], 0), result) if prefixes else result


def _common_types(graphs: list[Graph]) -> tuple[list[TensorType], list[Symbol]]:
    hidden = set().union(*map(defined_symbols, graphs))
    names: dict[tuple[Size, ...], Symbol] = {}

    def common(*found: Size) -> Size:
        if len(set(found)) == 1 and hidden.isdisjoint(sizes.symbols_in(found)):
            return found[0]
        return names.setdefault(found, sizes.fresh_symbol())

    columns = zip(*(graph.outputs for graph in graphs), strict=True)
    types = [it[0].type.with_shape(map(common, *(x.shape for x in it))) for it in columns]
    return types, list(names.values())


def _failing_branch(message: str, types: list[TensorType], varying: list[Symbol]) -> Graph:
    graph, empty = Graph("invalid"), dict.fromkeys(varying, 0)
    for result in Writer(graph).apply(Fail(message, tuple(it.substitute(empty) for it in types))):
        graph.add_output("", result.value)
    return graph

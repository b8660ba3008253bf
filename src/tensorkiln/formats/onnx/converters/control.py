"""If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeAlias

import onnx

from tensorkiln.errors import GraphError, ShapeError, UnsupportedError
from tensorkiln.formats.onnx.context import Argument, NodeContext, to_values
from tensorkiln.formats.onnx.graphs import convert_graph, unroller
from tensorkiln.formats.onnx.limits import check_length
from tensorkiln.formats.onnx.registry import converts
from tensorkiln.formats.onnx.schemas import OnnxValue
from tensorkiln.formats.onnx.scopes import BranchGuesses, Scope, with_guesses
from tensorkiln.formats.onnx.tensors import element_type
from tensorkiln.graph import Graph, Size, Symbol, TensorType, Value, guards, sizes
from tensorkiln.graph.guards import Guard
from tensorkiln.operators import Term, Writer
from tensorkiln.operators.control import Fail, Loop, Switch
from tensorkiln.operators.terms import stack
from tensorkiln.passes.validation import within_tensor_limit
from tensorkiln.tensor.dtypes import DType

Capture: TypeAlias = Callable[[Term], Term]  # makes an outer term usable in a loop's body
Step: TypeAlias = Callable[[Scope, Capture, Term, list[Term]], Sequence[Term]]


class _RankChange(UnsupportedError):
    """A loop-carried value changes its rank, so the loop must be unrolled."""


# Branches


@converts("If")
def branch(
    ctx: NodeContext, condition: Term, *, then_branch: onnx.GraphProto, else_branch: onnx.GraphProto
) -> tuple[Argument, ...]:
    condition, protos = condition.reshape(()), (else_branch, then_branch)
    if condition.value.array is None:
        results = _switch(ctx, condition, protos)
        if results is not None:
            return tuple(results)
    chosen = protos[_choose_branch(ctx, condition)]
    return tuple(map(ctx.to_terms, convert_graph(ctx.scope.inlined(), chosen)))


def _choose_branch(ctx: NodeContext, condition: Term) -> bool:
    """Decide the branch at import time. A condition on sizes is guessed, and guarded."""
    known = ctx.assumed_sizes(condition)
    if known is None or not sizes.symbols_in(known):
        return bool(ctx.integer(condition))
    guess, ctx.scope.model.guessed = ctx.scope.guesses.next(), True
    margin = known[0] - 1 if guess else -known[0]
    ctx.writer.require(Guard(margin, "its branches give results of different ranks", ()))
    return guess


def _switch(
    ctx: NodeContext, condition: Term, protos: Sequence[onnx.GraphProto]
) -> list[Term] | None:
    """The results of a `Switch`, or None where the branches differ in more than sizes."""

    def build(proto: onnx.GraphProto, guesses: BranchGuesses) -> tuple[Scope, list[OnnxValue]]:
        scope = ctx.scope.nested(proto.name, guesses)
        return scope, convert_graph(scope, proto)

    built: dict[int, tuple[Scope, list[OnnxValue]]] = {}
    errors: dict[int, GraphError] = {}
    for number, proto in enumerate(protos):
        try:
            built[number] = with_guesses(partial(build, proto))
        except GraphError as error:
            errors[number] = error
    if not built:
        raise errors[0]
    for scope, results in built.values():
        for result in results:
            if not isinstance(result, Value):
                return None
            scope.graph.add_output("", result)
    graphs = {number: scope.graph for number, (scope, _) in built.items()}
    if len({tuple((x.dtype, x.type.rank) for x in it.outputs) for it in graphs.values()}) > 1:
        return None
    types, varying = _common_types(list(graphs.values()))
    graphs |= {
        number: _failing_branch(str(error), types, varying) for number, error in errors.items()
    }
    arguments = list(dict.fromkeys(x for scope, _ in built.values() for x in scope.captured))
    for number, graph in graphs.items():
        captured = built[number][0].captured if number in built else {}
        graph.inputs = [captured.get(x) or Value(x.type) for x in arguments]
    switch = Switch((graphs[0], graphs[1]), tuple(types), tuple(varying))
    return ctx.writer.apply(switch, condition, *map(ctx.writer.term, arguments))


def _defined_symbols(graph: Graph) -> set[Symbol]:
    return {symbol for node in graph for symbol in node.op.defines}


def _common_types(graphs: list[Graph]) -> tuple[list[TensorType], list[Symbol]]:
    hidden = set().union(*map(_defined_symbols, graphs))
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


# Loops


def emit_loop(ctx: NodeContext, condition: Term, initial: list[Term], step: Step) -> list[Term]:
    """Returns the final state, then the scan outputs.

    `step` returns `(condition, *state, *scan_outputs)`. It is called again until no more axes of
    the state turn out to vary.
    """
    state = [ctx.scalar(0, DType.int64), *initial]
    types, varying = [x.type for x in state], list[Symbol]()
    axes = ctx.scope.varying_axes.of_next_loop(ctx.origin)

    def build(guesses: BranchGuesses) -> Scope:
        scope = ctx.scope.nested("body", guesses)
        scope.varying_axes = axes
        axes.restart()
        writer = Writer(scope.graph, origin=ctx.writer.origin)
        counter, *carried = (writer.input("", type.dtype, type.shape) for type in types)
        again, *made = step(scope, lambda x: writer.term(scope.capture(x.value)), counter, carried)
        for result in (again.reshape(()), counter + 1, *made):
            scope.graph.add_output("", result.value)
        return scope

    while True:
        types = [_with_varying_axes(it, port, axes.found, varying) for port, it in enumerate(types)]
        scope = with_guesses(build)
        made = [x.type for x in scope.graph.outputs[1:]]
        if (changed := set(_changed_axes(types, made))) <= axes.found:
            break
        axes.found |= changed
    changing = _defined_symbols(scope.graph) | set(varying)
    items = tuple(_scan_output_type(type, changing, varying) for type in made[len(state) :])
    loop = Loop(scope.graph, items, sizes.fresh_symbol("rounds"), tuple(varying))
    others = map(ctx.writer.term, scope.captured)
    return ctx.writer.apply(loop, condition, *state, *others)[1:]


def _changed_axes(before: list[TensorType], after: list[TensorType]) -> Iterator[tuple[int, int]]:
    for port, (old, new) in enumerate(zip(before, after, strict=False)):
        if (old.dtype, old.rank) != (new.dtype, new.rank):
            kind = _RankChange if old.dtype is new.dtype else UnsupportedError
            raise kind(f"a loop's value cannot change from {old} to {new}")
        yield from ((port, axis) for axis, size in enumerate(old.shape) if size != new.shape[axis])


def _with_varying_axes(
    type: TensorType, port: int, axes: set[tuple[int, int]], varying: list[Symbol]
) -> TensorType:
    for axis, size in enumerate(type.shape):
        if (port, axis) in axes and size not in varying:
            varying.append(sizes.fresh_symbol())
            type = type.with_size(axis, varying[-1])
    return type


def _scan_output_type(type: TensorType, changing: set[Symbol], varying: list[Symbol]) -> TensorType:
    for axis, size in enumerate(type.shape):
        if not changing.isdisjoint(sizes.symbols_in([size])):
            varying.append(sizes.fresh_symbol())
            type = type.with_size(axis, varying[-1])
    return type


def emit_counted_loop(ctx: NodeContext, count: Size, initial: list[Term], step: Step) -> list[Term]:
    """As `emit_loop`, where `step` gives no condition."""
    if count == 1:
        made = step(ctx.scope.inlined(), lambda x: x, ctx.scalar(0, DType.int64), initial)
        return [*made[: len(initial)], *(item.unsqueeze(0) for item in made[len(initial) :])]

    def counted(scope: Scope, capture: Capture, counter: Term, state: list[Term]) -> list[Term]:
        return [counter + 1 < count, *step(scope, capture, counter, state)]

    results = emit_loop(ctx, ctx.writer.sizes([count], ()) > 0, initial, counted)
    stacks = [x.reshape((count, *x.shape[1:])) for x in results[len(initial) :]]
    return results[: len(initial)] + stacks


def _run_body(scope: Scope, body: onnx.GraphProto, arguments: list[Term]) -> list[Term]:
    results = convert_graph(scope, body, [x.value for x in arguments])
    tensors = [result for result in results if isinstance(result, Value)]
    if len(tensors) < len(results):
        raise UnsupportedError("a loop's tensor cannot become a sequence")
    return list(map(Writer(scope.graph, origin=arguments[0].writer.origin).term, tensors))


@converts("Loop")
def loop(
    ctx: NodeContext,
    limit: Term | None = None,
    condition: Term | None = None,
    *initial: Argument,
    body: onnx.GraphProto,
) -> tuple[Argument, ...]:
    proceed = (condition or ctx.scalar(True, DType.bool)).reshape(())
    trip_count = (limit or ctx.scalar(2**63 - 1, DType.int64)).reshape(())
    if len(body.output) <= len(initial):
        raise GraphError(f"its body gives too few results for {len(initial)} carried values")
    state = [x for x in initial if isinstance(x, Term)]

    def step(scope: Scope, capture: Capture, counter: Term, carried: list[Term]) -> list[Term]:
        controls = _as_declared(body, counter, counter.writer.constant(True))
        next_condition, *made = _run_body(scope, body, [*controls, *carried])
        return [next_condition.reshape(()) & (counter + 1 < capture(trip_count)), *made]

    if len(state) == len(initial):
        is_counted = limit and len(body.output) > 1 + len(state) and _never_breaks(ctx, body)
        iterations = sizes.maximum(ctx.size(proceed.where(trip_count, 0)), 0) if is_counted else 0
        with suppress(_RankChange):
            results = emit_loop(ctx, proceed & (trip_count > 0), state, step)
            for stacked in results[len(state) :] if is_counted else ():  # checked before the loop
                ctx.writer.require(guards.within_symbol_limit(iterations))
                ctx.writer.require(within_tensor_limit(stacked.type.with_size(0, iterations)))
            return tuple(results)
    return _unrolled(ctx, trip_count, proceed, list(map(to_values, initial)), body)


def _as_declared(body: onnx.GraphProto, *scalars: Term) -> list[Term]:
    """A loop's body may declare its counter and its condition with axes, each of size 1."""
    ranks = [len(info.type.tensor_type.shape.dim) for info in body.input]
    return [x.reshape([1] * rank) for x, rank in zip(scalars, ranks, strict=False)]


def _never_breaks(ctx: NodeContext, body: onnx.GraphProto) -> bool:
    """Whether the body's condition is its input condition or a constant True."""
    producers = {name: node for node in body.node for name in node.output}
    name, parameters = body.output[0].name, [info.name for info in body.input]
    while name in producers and producers[name].op_type == "Identity" and producers[name].input:
        name = producers.pop(name).input[0]
    if name in parameters:
        return parameters.index(name) == 1
    stored = [it for it in body.initializer if it.name == name]
    if name in producers and producers[name].op_type == "Constant":
        stored = [it.t for it in producers[name].attribute if it.HasField("t")]
    if stored or name in producers:
        return any(ctx.scope.model.tensors.read(it).all() for it in stored)
    outer = ctx.scope.lookup(name)
    return isinstance(outer, Value) and outer.array is not None and bool(outer.array.all())


def _unrolled(
    ctx: NodeContext, trip_count: Term, proceed: Term, state: list[OnnxValue], body: onnx.GraphProto
) -> tuple[Argument, ...]:
    """For a loop that carries a sequence or changes a rank. Its trip count must be known."""
    iterations: list[list[Value]] = []
    is_counted = _never_breaks(ctx, body) and ctx.integer(trip_count) > 0 and ctx.integer(proceed)
    min_iterations = ctx.integer(trip_count) if is_counted else 1
    check_length(min_iterations)
    inline_iteration = unroller(ctx.scope, body, min_iterations)
    while len(iterations) < ctx.integer(trip_count) and ctx.integer(proceed):
        check_length(len(iterations) + 1)
        controls = _as_declared(body, ctx.scalar(len(iterations), DType.int64), proceed)
        next_condition, *made = inline_iteration([*(x.value for x in controls), *state])
        if not isinstance(next_condition, Value):
            raise GraphError("its body's condition is not a tensor")
        proceed, state = ctx.writer.term(next_condition), made[: len(state)]
        iterations.append([item for item in made[len(state) :] if isinstance(item, Value)])
    stacks = [stack(list(map(ctx.writer.term, it)), 0) for it in zip(*iterations, strict=True)]
    if not iterations:
        stacks = [_empty_scan_output(ctx, info) for info in body.output[1 + len(state) :]]
    return (*map(ctx.to_terms, state), *stacks)


def _empty_scan_output(ctx: NodeContext, info: onnx.ValueInfoProto) -> Term:
    """With no iteration, only the declaration gives a scan output's type."""
    declared = info.type.tensor_type
    shape = [max(size.dim_value, 0) for size in declared.shape.dim]
    return ctx.scalar(0, element_type(declared.elem_type)).expand((0, *shape))


@converts("Scan")
def scan(
    ctx: NodeContext,
    *inputs: Term,
    body: onnx.GraphProto,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Term, ...]:
    if ctx.opset < 9:
        return _scan_batches(ctx, inputs, body, num_scan_inputs, directions)
    if not 0 < num_scan_inputs <= len(inputs):
        raise ShapeError(f"it cannot scan {num_scan_inputs} of {len(inputs)} inputs")
    state, scanned = list(inputs[:-num_scan_inputs]), list(inputs[-num_scan_inputs:])
    for number, axis in enumerate(scan_input_axes):
        scanned[number] = scanned[number].moveaxis(axis, 0)
    results = _scan(
        ctx, state, _flipped(scanned, scan_input_directions), partial(_run_body, body=body)
    )
    stacks = _flipped(results[len(state) :], scan_output_directions)
    for number, axis in enumerate(scan_output_axes):
        stacks[number] = stacks[number].moveaxis(0, axis)
    return (*results[: len(state)], *stacks)


def _flipped(terms: list[Term], directions: Sequence[int]) -> list[Term]:
    backwards = {number for number, direction in enumerate(directions) if direction}
    return [x.flip(0) if number in backwards else x for number, x in enumerate(terms)]


def _scan(
    ctx: NodeContext, state: list[Term], scanned: list[Term], body: Callable[..., list[Term]]
) -> list[Term]:
    for x in scanned:
        x.type.require_rank(1, "a scanned input", or_more=True)
        ctx.writer.require(
            guards.equal(scanned[0].shape[0], x.shape[0], "lengths {} and {} differ")
        )

    def step(scope: Scope, capture: Capture, counter: Term, carried: list[Term]) -> list[Term]:
        made = body(scope, arguments=carried + [capture(x).gather(counter) for x in scanned])
        return [*map(_keep_shape, made, carried), *made[len(carried) :]]

    return emit_counted_loop(ctx, scanned[0].shape[0], state, step)


def _keep_shape(new: Term, old: Term) -> Term:
    """A scan's state keeps its shape, though it may start from sizes of 1 that broadcast."""
    if new.rank != old.rank:
        return new
    pairs = zip(new.shape, old.shape, strict=True)
    return new.ensure_shape(tuple(size if start == 1 else start for size, start in pairs))


def _scan_batches(
    ctx: NodeContext,
    inputs: Sequence[Term],
    body: onnx.GraphProto,
    count: int,
    directions: Sequence[int],
) -> tuple[Term, ...]:
    """At opset 8 every input has a batch axis in front."""
    lengths, *batches = inputs

    def one_batch(scope: Scope, arguments: list[Term]) -> list[Term]:
        inner = NodeContext(scope, onnx.NodeProto(), ctx.origin)
        max_length = batches[-1].shape[1]
        length = inner.dimension(inner.size(arguments.pop())) if lengths else max_length
        state, scanned = arguments[:-count], arguments[-count:]
        scanned = [x.slice(0, 0, length) for x in scanned] if lengths else scanned
        results = _scan(inner, state, _flipped(scanned, directions), partial(_run_body, body=body))
        stacks = [x.pad_axis(0, 0, max_length - length) for x in results[len(state) :]]
        return results[: len(state)] + stacks

    return tuple(_scan(ctx, [], [*batches, lengths] if lengths else batches, one_batch))

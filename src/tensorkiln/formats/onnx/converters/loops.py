"""Loop, and the loops that other converters emit."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

from tensorkiln.errors import GraphError, UnsupportedError
from tensorkiln.formats.onnx.context import NodeContext
from tensorkiln.formats.onnx.converters.branches import convert_body
from tensorkiln.formats.onnx.graphs import unroller
from tensorkiln.formats.onnx.guesses import Guesses, with_guesses
from tensorkiln.formats.onnx.limits import check_length
from tensorkiln.formats.onnx.protos import GraphProto, ValueInfoProto
from tensorkiln.formats.onnx.ragged import MixedItems, as_ragged, item_type
from tensorkiln.formats.onnx.registry import converts
from tensorkiln.formats.onnx.scopes import PRECISE_ATTEMPTS, LoopHistory, Scope
from tensorkiln.formats.onnx.tensors import element_type
from tensorkiln.formats.onnx.values import (
    Argument,
    ItemType,
    OnnxValue,
    Ragged,
    leaves,
    mapped,
    refilled,
    to_values,
)
from tensorkiln.graph import Size, Symbol, TensorType, Value, guards, sizes
from tensorkiln.operators import Term, Writer
from tensorkiln.operators.control import Loop
from tensorkiln.operators.terms import stack
from tensorkiln.passes.analysis import defined_symbols
from tensorkiln.passes.rewriter import scalar_of
from tensorkiln.passes.validation import within_tensor_limit
from tensorkiln.tensor.dtypes import DType

Capture: TypeAlias = Callable[[Term], Term]  # makes an outer term usable in a loop's body
Step: TypeAlias = Callable[[Scope, Capture, Term, list[Term]], Sequence[Term]]
StructuredStep: TypeAlias = Callable[[Scope, Capture, Term, list[Any]], Sequence[Argument]]

MAX_UNROLLED = 64  # items or iterations; a longer sequence is ragged, even if its length is known
_NO_LIMIT = 2**63 - 1
_MAX_UNROLLED_DEPTH = 3  # loops, as each multiplies the nodes


class _FormChange(UnsupportedError):
    """A loop-carried value changes its rank or its kind, so the loop must be unrolled."""


class _Widening(Exception):
    """To hold what a body gives, some carried sequences must be ragged, with these item types."""

    def __init__(self, types: dict[int, ItemType]) -> None:
        self.types = types


def emit_loop(
    ctx: NodeContext,
    condition: Term,
    initial: list[Term],
    step: Step,
    history: LoopHistory | None = None,
) -> list[Term]:
    """Returns the final state, then the scan outputs.

    `step` returns `(condition, *state, *scan_outputs)`. It is called again until no more axes of
    the state turn out to vary.
    """
    state = [ctx.scalar(0, DType.int64), *initial]
    types, varying = [x.type for x in state], list[Symbol]()
    history = history or ctx.scope.history.of_next_loop(ctx.origin)
    axes = history.varying_axes[tuple(type.rank for type in types)]

    def build(guesses: Guesses) -> Scope:
        scope = ctx.scope.nested("body", ctx.place, guesses)
        scope.history = history
        history.restart()
        writer = Writer(scope.graph, origin=ctx.writer.origin)
        counter, *carried = (writer.input("", type.dtype, type.shape) for type in types)
        again, *made = step(scope, lambda x: writer.term(scope.capture(x.value)), counter, carried)
        for result in (again.reshape(()), counter + 1, *made):
            scope.graph.add_output("", result.value)
        return scope

    for attempt in itertools.count(1):
        types = [_with_varying_axes(it, port, axes, varying) for port, it in enumerate(types)]
        scope = with_guesses(build)
        made = [x.type for x in scope.graph.outputs[1:]]
        if (changed := set(_changed_axes(types, made))) <= axes:
            break
        axes |= changed if attempt < PRECISE_ATTEMPTS else _axes_like(changed, types)
    changing = defined_symbols(scope.graph) | set(varying)
    items = tuple(_scan_output_type(type, changing, varying) for type in made[len(state) :])
    loop = Loop(scope.graph, items, sizes.fresh_symbol("rounds"), tuple(varying))
    others = map(ctx.writer.term, scope.captured)
    return ctx.writer.apply(loop, condition, *state, *others)[1:]


def _changed_axes(before: list[TensorType], after: list[TensorType]) -> Iterator[tuple[int, int]]:
    for port, (old, new) in enumerate(zip(before, after, strict=False)):
        if (old.dtype, old.rank) != (new.dtype, new.rank):
            kind = _FormChange if old.dtype is new.dtype else UnsupportedError
            raise kind(f"a loop's value cannot change from {old} to {new}")
        yield from ((port, axis) for axis, size in enumerate(old.shape) if size != new.shape[axis])


def _axes_like(axes: set[tuple[int, int]], types: list[TensorType]) -> set[tuple[int, int]]:
    """In a shift register a change reaches one more tensor in each attempt. This hurries it."""
    found = {(types[port], axis) for port, axis in axes}
    every = ((port, axis) for port, type in enumerate(types) for axis in range(type.rank))
    return {(port, axis) for port, axis in every if (types[port], axis) in found}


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
        made = step(ctx.scope.inlined(ctx.place), lambda x: x, ctx.scalar(0, DType.int64), initial)
        return [*made[: len(initial)], *(item.unsqueeze(0) for item in made[len(initial) :])]

    def counted(scope: Scope, capture: Capture, counter: Term, state: list[Term]) -> list[Term]:
        return [counter + 1 < count, *step(scope, capture, counter, state)]

    results = emit_loop(ctx, ctx.writer.sizes([count], ()) > 0, initial, counted)
    stacks = [x.reshape((count, *x.shape[1:])) for x in results[len(initial) :]]
    return results[: len(initial)] + stacks


def emit_structured_loop(
    ctx: NodeContext, condition: Term, initial: list[Argument], step: StructuredStep
) -> list[Argument]:
    """As `emit_loop`, for a state that may hold sequences. One that changes becomes ragged."""
    state, history = list(initial), ctx.scope.history.of_next_loop(ctx.origin)

    def on_tensors(scope: Scope, capture: Capture, counter: Term, given: list[Term]) -> list[Term]:
        again, *made = step(scope, capture, counter, refilled(state, iter(given)))
        carried, items = made[: len(state)], made[len(state) :]
        if not all(isinstance(it, Term) for it in (again, *items)):
            raise GraphError("its body's condition and scan outputs must be tensors")
        outer = sizes.symbols_in(size for x in leaves(*state) for size in x.shape)
        hidden = sizes.symbols_in(size for x in given for size in x.shape) - outer
        hidden |= defined_symbols(scope.graph)
        pairs = enumerate(zip(state, carried, strict=True))
        if wider := {port: it for port, pair in pairs if (it := _wider_type(*pair, hidden))}:
            raise _Widening(wider)
        return leaves(again, *map(partial(_in_form_of, counter.writer), state, carried), *items)

    wider = recalled = _recalled(ctx, history, initial)
    while True:
        for port, type in wider.items():
            if isinstance(sequence := state[port], list | Ragged):
                state[port] = as_ragged(ctx.writer, sequence, type)
        try:
            results = iter(emit_loop(ctx, condition, leaves(*state), on_tensors, history))
            return [*refilled(state, results), *results]
        except _Widening as widening:
            wider = widening.types
            history.item_types |= wider
        except MixedItems:
            if not recalled:
                raise
            history.item_types.clear()  # a guess has changed the items' rank since
            state[:], wider, recalled = initial, {}, {}


def _recalled(ctx: NodeContext, history: LoopHistory, state: list[Argument]) -> dict[int, ItemType]:
    """Earlier item types, without the sizes that an abandoned conversion may have defined."""
    if not history.item_types or max(history.conversions, ctx.scope.depth) <= PRECISE_ATTEMPTS:
        return {}
    found, inputs = {}, ctx.input_symbols()
    for port, type in history.item_types.items():
        shape = tuple(it if sizes.symbols_in([it or 0]) <= inputs else None for it in type.shape)
        if isinstance(sequence := state[port], list | Ragged):
            with suppress(MixedItems):
                earlier = as_ragged(ctx.writer, [], type._replace(shape=shape))
                found[port] = item_type(sequence, earlier)
    return found


def _wider_type(old: Argument, new: Argument, hidden: Set[Symbol]) -> ItemType | None:
    """None if the form of the old state can hold the new one."""
    if not (isinstance(old, list | Ragged) and isinstance(new, list | Ragged)):
        if type(old) is not type(new):
            raise _FormChange("a loop's value cannot change its kind")
        return None
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return None
    wider = item_type(old, new, hidden=hidden)
    return None if isinstance(old, Ragged) and wider == item_type(old) else wider


def _in_form_of(writer: Writer, old: Argument, new: Argument) -> Argument:
    if isinstance(old, Ragged) and isinstance(new, list):
        return as_ragged(writer, new, item_type(old))
    return new


@converts("Loop")
def loop(
    ctx: NodeContext,
    limit: Term | None = None,
    condition: Term | None = None,
    *initial: Argument,
    body: GraphProto,
) -> tuple[Argument, ...]:
    proceed = (condition or ctx.scalar(True, DType.bool)).reshape(())
    trip_count = (limit or ctx.scalar(_NO_LIMIT, DType.int64)).reshape(())
    if len(body.output) <= len(initial):
        raise GraphError(f"its body gives too few results for {len(initial)} carried values")

    def step(
        scope: Scope, capture: Capture, counter: Term, state: list[Argument]
    ) -> list[Argument]:
        controls = _as_declared(body, counter, counter.writer.constant(True))
        results = convert_body(scope, body, list(map(to_values, [*controls, *state])))
        again, *made = (mapped(counter.writer.term, it) for it in results)
        if isinstance(again, Term):
            again = again.reshape(())
            if scalar_of(trip_count) != _NO_LIMIT:
                again &= counter + 1 < capture(trip_count)
        return [again, *made]

    never_breaks, known = _never_breaks(ctx, body), trip_count.value.array
    is_short = known is not None and known <= MAX_UNROLLED and proceed.value.array is not None
    unrolls = is_short and never_breaks and any(isinstance(it, list) for it in initial)
    if not unrolls or _loop_depth(body) >= _MAX_UNROLLED_DEPTH:
        is_counted = limit and len(body.output) > 1 + len(initial) and never_breaks
        iterations = sizes.maximum(ctx.size(proceed.where(trip_count, 0)), 0) if is_counted else 0
        with suppress(_FormChange, MixedItems):
            results = emit_structured_loop(ctx, proceed & (trip_count > 0), list(initial), step)
            for stacked in leaves(*results[len(initial) :]) if is_counted else ():
                ctx.writer.require(guards.within_symbol_limit(iterations))  # before the loop runs
                ctx.writer.require(within_tensor_limit(stacked.type.with_size(0, iterations)))
            return tuple(results)
    return _unrolled(ctx, ctx.integer(trip_count), proceed, list(map(to_values, initial)), body)


def _loop_depth(graph: GraphProto) -> int:
    nested = ((node, it.g) for node in graph.node for it in node.attribute if it.HasField("g"))
    return max(((node.op_type == "Loop") + _loop_depth(it) for node, it in nested), default=0)


def _as_declared(body: GraphProto, *scalars: Term) -> list[Term]:
    """A loop's body may declare its counter and its condition with axes, each of size 1."""
    ranks = [len(info.type.tensor_type.shape.dim) for info in body.input]
    return [x.reshape([1] * rank) for x, rank in zip(scalars, ranks, strict=False)]


def _never_breaks(ctx: NodeContext, body: GraphProto) -> bool:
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
    ctx: NodeContext, trip_count: int, proceed: Term, state: list[OnnxValue], body: GraphProto
) -> tuple[Argument, ...]:
    """For a short loop that carries a list, and for one whose state changes its form."""
    iterations: list[list[Value]] = []
    never_breaks, goes_on = _never_breaks(ctx, body), trip_count > 0 and ctx.integer(proceed)
    min_iterations = trip_count if goes_on and never_breaks else 1
    check_length(min_iterations)
    inline_iteration = unroller(ctx, body, min_iterations)
    while goes_on:
        check_length(len(iterations) + 1)
        controls = _as_declared(
            body, ctx.scalar(len(iterations), DType.int64), ctx.scalar(True, DType.bool)
        )
        next_condition, *made = inline_iteration([*(x.value for x in controls), *state])
        if not isinstance(next_condition, Value):
            raise GraphError("its body's condition is not a tensor")
        proceed, state = ctx.writer.term(next_condition), made[: len(state)]
        iterations.append([item for item in made[len(state) :] if isinstance(item, Value)])
        goes_on = len(iterations) < trip_count and ctx.integer(proceed)
    stacks = [stack(list(map(ctx.writer.term, it)), 0) for it in zip(*iterations, strict=True)]
    if not iterations:
        stacks = [_empty_scan_output(ctx, info) for info in body.output[1 + len(state) :]]
    return (*map(ctx.to_terms, state), *stacks)


def _empty_scan_output(ctx: NodeContext, info: ValueInfoProto) -> Term:
    """With no iteration, only the declaration gives a scan output's type."""
    declared = info.type.tensor_type
    shape = [max(size.dim_value, 0) for size in declared.shape.dim]
    return ctx.scalar(0, element_type(declared.elem_type)).expand((0, *shape))

"""Scan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from tensorkiln.errors import ShapeError, UnsupportedError
from tensorkiln.formats.onnx.context import NodeContext
from tensorkiln.formats.onnx.converters.branches import convert_body
from tensorkiln.formats.onnx.converters.loops import Capture, emit_counted_loop
from tensorkiln.formats.onnx.protos import GraphProto, NodeProto
from tensorkiln.formats.onnx.registry import converts
from tensorkiln.formats.onnx.scopes import Scope
from tensorkiln.graph import Value, guards
from tensorkiln.operators import Term, Writer


@converts("Scan")
def scan(
    ctx: NodeContext,
    *inputs: Term,
    body: GraphProto,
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
    body: GraphProto,
    count: int,
    directions: Sequence[int],
) -> tuple[Term, ...]:
    """At opset 8 every input has a batch axis in front."""
    lengths, *batches = inputs

    def one_batch(scope: Scope, arguments: list[Term]) -> list[Term]:
        inner = NodeContext(scope, NodeProto(), ctx.origin)
        max_length = batches[-1].shape[1]
        length = inner.dimension(inner.size(arguments.pop())) if lengths else max_length
        state, scanned = arguments[:-count], arguments[-count:]
        scanned = [x.slice(0, 0, length) for x in scanned] if lengths else scanned
        results = _scan(inner, state, _flipped(scanned, directions), partial(_run_body, body=body))
        stacks = [x.pad_axis(0, 0, max_length - length) for x in results[len(state) :]]
        return results[: len(state)] + stacks

    return tuple(_scan(ctx, [], [*batches, lengths] if lengths else batches, one_batch))


def _run_body(scope: Scope, body: GraphProto, arguments: list[Term]) -> list[Term]:
    results = convert_body(scope, body, [x.value for x in arguments])
    tensors = [result for result in results if isinstance(result, Value)]
    if len(tensors) < len(results):
        raise UnsupportedError("a loop's tensor cannot become a sequence")
    return list(map(Writer(scope.graph, origin=arguments[0].writer.origin).term, tensors))

"""Writing a graph forwards while noting what depends on the variables, and then backwards."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

from tensorkiln.autodiff import control_flow
from tensorkiln.autodiff.control_flow import Recall
from tensorkiln.autodiff.cotangents import ChainWriter, added, parts_without_rule, unbroadcast
from tensorkiln.autodiff.squares import smooth_form
from tensorkiln.errors import UnsupportedError
from tensorkiln.graph import Graph, Origin, Value
from tensorkiln.operators import Op, Term, Writer
from tensorkiln.operators.control import Loop, StopGradient, Switch
from tensorkiln.operators.elementwise import Cast
from tensorkiln.operators.inference import infer
from tensorkiln.operators.inliner import inline
from tensorkiln.operators.movement import Reshape
from tensorkiln.operators.terms import needs_widening
from tensorkiln.tensor.dtypes import DType

Flows: TypeAlias = Sequence[Term | None]  # gradients, with None for zero
PullBack: TypeAlias = Callable[[Writer, Flows], Flows]


class _Entry(NamedTuple):
    origin: Origin
    inputs: list[Value]
    results: list[Value]
    pull_back: PullBack


class Recording:
    """A graph, written out for `arguments`. Gradients are for those of them that are `varied`."""

    def __init__(
        self, graph: Graph, writer: Writer, arguments: Sequence[Term], varied: Sequence[bool]
    ) -> None:
        self._writer, self._entries = writer, list[_Entry]()
        self._arguments = [
            _distinct(x) if it else x for x, it in zip(arguments, varied, strict=True)
        ]
        self._varied = {x.value for x, it in zip(self._arguments, varied, strict=True) if it}
        self.results = inline(graph, writer, self._arguments, self._write)

    def pull_back(self, upstreams: Flows) -> list[Term]:
        """The gradient of each varied argument, given those of the results."""
        flows: dict[Value, Term] = {}
        for result, flow in zip(self.results, upstreams, strict=True):
            self._add(flows, [result.value], [flow and flow.reshape(result.shape)])
        for origin, inputs, results, pull_back in reversed(self._entries):
            arrived = [flows.pop(value, None) for value in results]
            if any(arrived):
                writer = dataclasses.replace(self._writer, origin=_gradient_of(origin))
                placed = [flow and writer.term(flow.value) for flow in arrived]
                self._add(flows, inputs, pull_back(writer, placed))
        varied = [x for x in self._arguments if x.value in self._varied]
        return [self._writer.term(flows.get(x.value, x.zeros()).value) for x in varied]

    def _add(self, flows: dict[Value, Term], values: Sequence[Value], more: Flows) -> None:
        for value, flow in zip(values, more, strict=False):
            if flow is not None and value in self._varied:
                flow = unbroadcast(flow.astype(value.dtype), value.shape)
                flows[value] = added(flows[value], flow) if value in flows else flow

    def _write(self, writer: Writer, op: Op, operands: list[Term]) -> Sequence[Term]:
        varied = [x.value in self._varied for x in operands]
        if isinstance(op, Recall) and not any(varied):
            return operands[1:]
        if not any(varied) or isinstance(op, StopGradient):
            return writer.apply(op, *operands)
        if smooth := smooth_form(op, operands, partial(self._write_one, writer)):
            return self._write(writer, Recall(), [smooth, *writer.apply(op, *operands)])
        pull_back: PullBack
        if needs_widening(op, operands):
            return self._write_widened(writer, op, operands)
        if isinstance(op, Recall):
            results, pull_back = [_distinct(operands[1])], lambda writer, flows: flows
        elif isinstance(op, Loop):
            results, pull_back = control_flow.record_loop(writer, op, operands, varied)
        elif isinstance(op, Switch):
            results, pull_back = control_flow.record_switch(writer, op, operands, varied)
        elif parts := parts_without_rule(op, operands):
            return inline(parts, writer, operands, self._write)
        else:
            results = writer.apply(op, *operands)
            pull_back = partial(_by_rule, op, operands, results)
        self._varied.update(x.value for x in results if x.dtype.is_float)
        origin = writer.origin or Origin(op.name)
        inputs, outputs = [x.value for x in operands], [x.value for x in results]
        self._entries.append(_Entry(origin, inputs, outputs, pull_back))
        return results

    def _write_one(self, writer: Writer, op: Op, *operands: Term) -> Term:
        return self._write(writer, op, list(operands))[0]

    def _write_widened(self, writer: Writer, op: Op, operands: list[Term]) -> Sequence[Term]:
        """Half precision is for storing. A count of 70,000 elements would overflow in it."""

        def cast(x: Term, dtype: DType) -> Term:
            return x if x.dtype is dtype else self._write_one(writer, Cast(dtype), x)

        types = infer(op, [x.value for x in operands], writer.origin or Origin(op.name)).types
        results = self._write(writer, op, [cast(x, x.dtype.widened) for x in operands])
        return [cast(x, type.dtype) for x, type in zip(results, types, strict=True)]


def _distinct(x: Term) -> Term:
    """One value may be given for two arguments, or be read from around the graph as well."""
    return Reshape(x.shape)(x)


def _gradient_of(origin: Origin) -> Origin:
    return dataclasses.replace(origin, operator=f"gradient of {origin.operator}")


def _by_rule(
    op: Op, operands: list[Term], results: list[Term], writer: Writer, upstreams: Flows
) -> Flows:
    if type(op).gradient is Op.gradient:
        raise UnsupportedError(f"{results[0].writer.origin}: {op.name} has no gradient")
    arrived = [
        flow or writer.term(y.value).zeros() for flow, y in zip(upstreams, results, strict=True)
    ]
    chain = ChainWriter(writer.graph, writer.before, writer.origin)
    chain.flows.update(x.value for x in arrived if x.dtype.is_float)
    filled, outputs, inputs = (
        [chain.term(x.value) for x in it] for it in (arrived, results, operands)
    )
    leading = (filled[0], outputs[0]) if len(outputs) == 1 else (filled, outputs)
    flows = op.gradient(*leading, *inputs)
    listed = [flows] if flows is None or isinstance(flows, Term) else flows
    return [flow and writer.term(flow.value) for flow in listed]

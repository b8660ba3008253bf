"""The vector-Jacobian product (VJP) of a graph: a taped forward pass, then a backward pass."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from tensorkiln.autodiff.control_flow import StraightThrough, loop_vjp, switch_vjp
from tensorkiln.autodiff.cotangents import (
    ChainWriter,
    Cotangents,
    Pullback,
    accumulate,
    decomposition_for_gradient,
    unbroadcast,
)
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


class _TapeEntry(NamedTuple):
    origin: Origin
    inputs: list[Value]
    results: list[Value]
    pullback: Pullback


class Vjp:
    """Writes a graph's forward pass on `arguments`, and tapes what depends on the `varied` ones."""

    def __init__(
        self, graph: Graph, writer: Writer, arguments: Sequence[Term], varied: Sequence[bool]
    ) -> None:
        self._writer, self._tape = writer, list[_TapeEntry]()
        arguments = [_fresh(x) if it else x for x, it in zip(arguments, varied, strict=True)]
        self._variables = [x for x, it in zip(arguments, varied, strict=True) if it]
        self._varied = {x.value for x in self._variables}
        self.results = inline(graph, writer, arguments, self._forward)

    def pullback(self, cotangents: Cotangents) -> list[Term]:
        """Write the backward pass: from the results' cotangents to the varied arguments'."""
        totals: dict[Value, Term] = {}
        for result, seed in zip(self.results, cotangents, strict=True):
            self._accumulate(totals, [result.value], [seed and seed.reshape(result.shape)])
        for origin, inputs, results, pullback in reversed(self._tape):
            incoming = [totals.pop(value, None) for value in results]
            if any(incoming):
                origin = dataclasses.replace(origin, operator=f"gradient of {origin.operator}")
                writer = dataclasses.replace(self._writer, origin=origin)
                self._accumulate(totals, inputs, pullback(writer, _rebound(writer, incoming)))
        return [self._writer.term(totals.get(x.value, x.zeros()).value) for x in self._variables]

    def _accumulate(
        self, totals: dict[Value, Term], values: Sequence[Value], cotangents: Cotangents
    ) -> None:
        for value, term in zip(values, cotangents, strict=False):
            if term is not None and value in self._varied:
                term = unbroadcast(term.astype(value.dtype), value.shape)
                totals[value] = accumulate(totals[value], term) if value in totals else term

    def _forward(self, writer: Writer, op: Op, operands: list[Term]) -> Sequence[Term]:
        varied = [x.value in self._varied for x in operands]
        if isinstance(op, StraightThrough) and not any(varied):
            return operands[1:]
        if not any(varied) or isinstance(op, StopGradient):
            return writer.apply(op, *operands)
        if smooth := smooth_form(op, operands, partial(self._forward_one, writer)):
            return self._forward(writer, StraightThrough(), [smooth, *writer.apply(op, *operands)])
        if needs_widening(op, operands):
            return self._forward_widened(writer, op, operands)
        pullback: Pullback
        if isinstance(op, StraightThrough):
            results, pullback = [_fresh(operands[1])], lambda writer, cotangents: cotangents
        elif isinstance(op, Loop):
            results, pullback = loop_vjp(writer, op, operands, varied, _nested_vjp)
        elif isinstance(op, Switch):
            results, pullback = switch_vjp(writer, op, operands, varied, _nested_vjp)
        elif decomposition := decomposition_for_gradient(op, operands):
            return inline(decomposition, writer, operands, self._forward)
        else:
            results = writer.apply(op, *operands)
            pullback = partial(_apply_rule, op, operands, results)
        self._varied.update(x.value for x in results if x.dtype.is_float)
        inputs, outputs = [x.value for x in operands], [x.value for x in results]
        self._tape.append(_TapeEntry(writer.origin or Origin(op.name), inputs, outputs, pullback))
        return results

    def _forward_one(self, writer: Writer, op: Op, *operands: Term) -> Term:
        return self._forward(writer, op, list(operands))[0]

    def _forward_widened(self, writer: Writer, op: Op, operands: list[Term]) -> Sequence[Term]:
        """Rules must work in float32: a count of 70,000 elements would overflow half precision."""

        def cast(x: Term, dtype: DType) -> Term:
            return x if x.dtype is dtype else self._forward_one(writer, Cast(dtype), x)

        types = infer(op, [x.value for x in operands], writer.origin or Origin(op.name)).types
        results = self._forward(writer, op, [cast(x, x.dtype.widened) for x in operands])
        return [cast(x, type.dtype) for x, type in zip(results, types, strict=True)]


def _nested_vjp(
    graph: Graph, writer: Writer, arguments: list[Term], varied: list[bool], cotangents: Cotangents
) -> list[Term]:
    return Vjp(graph, writer, arguments, varied).pullback(cotangents)


def _fresh(x: Term) -> Term:
    """A new value with its own cotangent: `x` may be passed twice, or be captured as well."""
    return Reshape(x.shape)(x)


def _rebound(writer: Writer, terms: Cotangents) -> Cotangents:
    return [term and writer.term(term.value) for term in terms]


def _apply_rule(
    op: Op, operands: list[Term], results: list[Term], writer: Writer, cotangents: Cotangents
) -> Cotangents:
    if type(op).gradient is Op.gradient:
        raise UnsupportedError(f"{results[0].writer.origin}: {op.name} has no gradient")
    filled = [it or writer.term(y.value).zeros() for it, y in zip(cotangents, results, strict=True)]
    chain = ChainWriter(writer.graph, writer.before, writer.origin)
    chain.cotangents.update(x.value for x in filled if x.dtype.is_float)
    upstream, outputs, inputs = (_rebound(chain, it) for it in (filled, results, operands))
    leading = (upstream[0], outputs[0]) if len(outputs) == 1 else (upstream, outputs)
    gradients = op.gradient(*leading, *inputs)
    is_single = gradients is None or isinstance(gradients, Term)
    return _rebound(writer, [gradients] if is_single else gradients)

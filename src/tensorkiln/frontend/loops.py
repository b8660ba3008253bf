"""Loops in traced code."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress

from tensorkiln.errors import DTypeError, GraphError
from tensorkiln.frontend.operands import Operand, common_dtype, is_number, term_of
from tensorkiln.frontend.pytrees import Path, Tree, flatten, name_of
from tensorkiln.frontend.result_types import fitted
from tensorkiln.frontend.scopes import Scope
from tensorkiln.frontend.tracer import Tracer
from tensorkiln.frontend.tracing import Parameter, Trace
from tensorkiln.graph import Value, sizes
from tensorkiln.operators import Term
from tensorkiln.operators.control import Loop
from tensorkiln.tensor.dtypes import DType


def while_loop(cond: Callable[[Tree], Operand], body: Callable[[Tree], Tree], state: Tree) -> Tree:
    scope = Scope.active()
    leaves, structure = flatten(state)

    def one_round(*carried: Tracer) -> list[Operand]:
        return structure.leaves_of(body(structure.filled(carried)), "the body's result")

    with scope.doing("while_loop"):
        if not callable(cond) or not callable(body):
            raise GraphError("the condition and the body must be functions of the state")
        trace, parameters = _settled(one_round, list(map(Parameter.like, leaves)))
        initial = [term_of(x, it.type.dtype) for x, it in zip(leaves, parameters, strict=True)]
        with trace.scope.entered(), trace.scope.doing("while_loop"):
            made = list(map(_as_state, trace.result, parameters, structure.paths()))

    def going_on(terms: list[Term]) -> Term:
        return _condition(cond(structure.filled(_tracers(terms, parameters))))

    with trace.scope.entered():
        again = going_on(made)
    at_first = going_on(initial)
    with scope.doing("while_loop"):
        final = _looped(trace, at_first, initial, again, made)
    return structure.filled(_tracers(final, parameters))


def _settled(
    one_round: Callable[..., list[Operand]], parameters: list[Parameter]
) -> tuple[Trace, list[Parameter]]:
    """A Python number in the state takes the type that the body gives it."""
    while True:
        trace = Trace(one_round, parameters, "body")
        with trace.scope.entered():
            promoted = list(map(_promoted, parameters, trace.inputs, trace.result))
        if promoted == parameters:
            return trace, parameters
        parameters = promoted


def _promoted(parameter: Parameter, value: Value, result: Operand) -> Parameter:
    if not parameter.weak:
        return parameter
    dtype = common_dtype(Tracer(value, Scope.active(), weak=True), result)
    return Parameter(parameter.type.with_dtype(dtype), is_number(result))


def _as_state(result: Operand, parameter: Parameter, path: Path) -> Term:
    role = f"element {name_of(path)} of the state" if path else "the state"
    return fitted(result, parameter.type, f"{role} enters the body as", "leaves it as")


def _tracers(terms: Sequence[Term], parameters: Sequence[Parameter]) -> list[Tracer]:
    pairs = zip(terms, parameters, strict=True)
    return [Tracer(term.value, Scope.active(), it.weak) for term, it in pairs]


def _condition(result: Operand) -> Term:
    with Scope.active().doing("while_loop"):
        term = term_of(result)
        if term.dtype is not DType.bool or term.type.size != 1:
            raise DTypeError(f"the condition must be one bool, not {term.type}")
        return term.reshape(())


def _looped(
    trace: Trace, at_first: Term, initial: list[Term], again: Term, made: list[Term]
) -> list[Term]:
    """What the body only hands on is not state, so that it is neither copied nor taped."""
    moves = [term.value is not value for term, value in zip(made, trace.inputs, strict=True)]
    order = sorted(range(len(moves)), key=lambda port: not moves[port])
    body = trace.closed([again, *compress(made, moves)])
    body.inputs[: len(order)] = [trace.inputs[port] for port in order]
    loop = Loop(body, (), sizes.fresh_symbol("rounds"))
    operands = [at_first, *(initial[port] for port in order), *trace.outer_terms()]
    results = iter(Scope.active().writer.apply(loop, *operands))
    return [next(results) if moved else term for term, moved in zip(initial, moves, strict=True)]

"""Loops and branches in traced code."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress

from tensorkiln.errors import DTypeError, GraphError, ShapeError
from tensorkiln.frontend.loop_bodies import trace_body
from tensorkiln.frontend.operands import Operand, common_dtype, dtype_of, is_weak, term_of
from tensorkiln.frontend.pytrees import Path, PyTree, flatten, path_name
from tensorkiln.frontend.scopes import Scope
from tensorkiln.frontend.tracer import Tracer
from tensorkiln.frontend.tracing import Parameter, Trace
from tensorkiln.graph import Graph, Size, Symbol, TensorType, Value, sizes
from tensorkiln.operators import Term
from tensorkiln.operators.control import Loop, Switch
from tensorkiln.passes.analysis import defined_symbols
from tensorkiln.tensor.dtypes import DType


def while_loop(
    cond: Callable[[PyTree], Operand], body: Callable[[PyTree], PyTree], state: PyTree
) -> PyTree:
    scope = Scope.active()
    leaves, treedef = flatten(state)

    def flat_body(*carried: Tracer) -> list[Operand]:
        return treedef.flatten_like(body(treedef.unflatten(carried)), "the body's result")

    with scope.labelled("while_loop"):
        if not callable(cond) or not callable(body):
            raise GraphError("the condition and the body must be functions of the state")
        trace, parameters = trace_body(flat_body, list(map(Parameter.like, leaves)))
        initial = [term_of(x, it.type.dtype) for x, it in zip(leaves, parameters, strict=True)]
        with trace.scope.entered(), trace.scope.labelled("while_loop"):
            updated = list(map(_as_state, trace.result, parameters, treedef.paths()))

    def test(terms: list[Term]) -> Term:
        return _condition(cond(treedef.unflatten(_tracers(terms, parameters))))

    with trace.scope.entered():
        runs_again = test(updated)
    runs_first = test(initial)
    with scope.labelled("while_loop"):
        final = _add_loop(trace, runs_first, initial, runs_again, updated)
    return treedef.unflatten(_tracers(final, parameters))


def _as_state(result: Operand, parameter: Parameter, path: Path) -> Term:
    role = f"element {path_name(path)} of the state" if path else "the state"
    return _convert_result(result, parameter.type, f"{role} enters the body as", "leaves it as")


def _tracers(terms: Sequence[Term], parameters: Sequence[Parameter]) -> list[Tracer]:
    pairs = zip(terms, parameters, strict=True)
    return [Tracer(term.value, Scope.active(), it.weak) for term, it in pairs]


def _condition(result: Operand) -> Term:
    with Scope.active().labelled("while_loop"):
        term = term_of(result)
        if term.dtype is not DType.bool or term.type.size != 1:
            raise DTypeError(f"the condition must be one bool, not {term.type}")
        return term.reshape(())


def _add_loop(
    trace: Trace, runs_first: Term, initial: list[Term], runs_again: Term, updated: list[Term]
) -> list[Term]:
    """State that the body returns unchanged becomes an invariant, which is not copied or taped."""
    changes = [term.value is not value for term, value in zip(updated, trace.inputs, strict=True)]
    order = sorted(range(len(changes)), key=lambda port: not changes[port])
    body = trace.finish([runs_again, *compress(updated, changes)])
    body.inputs[: len(order)] = [trace.inputs[port] for port in order]
    loop = Loop(body, (), sizes.fresh_symbol("rounds"))
    operands = [runs_first, *(initial[port] for port in order), *trace.captured_terms()]
    results = iter(Scope.active().writer.apply(loop, *operands))
    return [next(results) if changed else x for x, changed in zip(initial, changes, strict=True)]


def switch(index: Operand, branches: Sequence[Callable[..., PyTree]], *arguments: PyTree) -> PyTree:
    scope = Scope.active()
    with scope.labelled("switch"):
        if not isinstance(branches, Sequence) or not branches or not all(map(callable, branches)):
            raise GraphError("the branches must be a list of one or more functions")
        number = _branch_number(index)
        traces = [Trace(partial(branch, *arguments), [], "branch") for branch in branches]
        treedef = flatten(traces[0].result)[1]
        rows = [
            treedef.flatten_like(trace.result, f"as in branch 0, the result of branch {position}")
            for position, trace in enumerate(traces)
        ]
        varying: list[Symbol] = []
        local = set[Symbol]().union(*(defined_symbols(it.scope.graph) for it in traces))
        wanted = [_common_type(traces, it, local, varying) for it in zip(*rows, strict=True)]
        roles = [f"result {path_name(path)}" if path else "the result" for path in treedef.paths()]
        graphs = [
            _finish_branch(trace, row, wanted, roles, varying)
            for trace, row in zip(traces, rows, strict=True)
        ]
        captures = _share_inputs(traces)
        op = Switch(tuple(graphs), tuple(it.type for it in wanted), tuple(varying))
        results = zip(scope.writer.apply(op, number, *captures), wanted, strict=True)
    return treedef.unflatten(Tracer(term.value, scope, it.weak) for term, it in results)


def _branch_number(index: Operand) -> Term:
    term = term_of(index)
    if term.dtype.is_float or term.type.size != 1:
        raise DTypeError(f"the index must be one integer or bool, not {term.type}")
    if term.dtype is DType.uint64:
        term = term.clip(0, 2**63 - 1)
    return term.reshape(()).astype(DType.bool if term.dtype is DType.bool else DType.int64)


def _common_type(
    traces: list[Trace],
    column: Sequence[Operand],
    local: set[Symbol],
    varying: list[Symbol],
) -> Parameter:
    """The type of one result over all branches. Python scalars adopt the arrays' type.

    A size that a branch computes from data gets a new symbol outside it.
    """
    found, placeholders = [], []
    for trace, result in zip(traces, column, strict=True):
        with trace.scope.entered():
            found.append(Parameter.like(result))
        placeholders.append(Tracer(Value(found[-1].type), trace.scope, found[-1].weak))
    strong = [it.type.dtype for it in found if not it.weak]
    shape: list[Size] = list(found[0].type.shape)
    for axis in range(len(shape)):
        alternatives = (it.type.shape[axis] for it in found if axis < it.type.rank)
        if local & sizes.symbols_in(alternatives):
            varying.append(sizes.fresh_symbol())
            shape[axis] = varying[-1]
    dtype = strong[0] if strong else common_dtype(*placeholders)
    return Parameter(found[0].type.with_dtype(dtype).with_shape(shape), weak=not strong)


def _finish_branch(
    trace: Trace,
    results: list[Operand],
    wanted: list[Parameter],
    roles: list[str],
    varying: list[Symbol],
) -> Graph:
    with trace.scope.entered(), trace.scope.labelled("switch"):
        terms = [
            _convert_result(result, it.type, f"one branch gives {role} as", "another as", varying)
            for result, it, role in zip(results, wanted, roles, strict=True)
        ]
    return trace.finish(terms)


def _share_inputs(traces: list[Trace]) -> list[Term]:
    """Give every branch the union of their captured values as its inputs."""
    captures = list(dict.fromkeys(value for trace in traces for value in trace.scope.captured))
    for trace in traces:
        captured = trace.scope.captured
        trace.scope.graph.inputs = [captured.get(value) or Value(value.type) for value in captures]
    return list(map(Scope.active().writer.term, captures))


def _convert_result(
    result: Operand, wanted: TensorType, first: str, second: str, free: Sequence[Symbol] = ()
) -> Term:
    """Convert a body's or branch's result to `wanted`, whose `free` symbols match any size."""
    may_convert = is_weak(result) and (wanted.dtype.is_float or wanted.dtype.is_integer)
    loses_fraction = dtype_of(result).is_float and not wanted.dtype.is_float
    term = term_of(result, wanted.dtype if may_convert and not loses_fraction else None)
    message = f"{first} {wanted}, but {second} {term.type}"
    if term.dtype is not wanted.dtype:
        raise DTypeError(message)
    if term.rank != wanted.rank or any(map(_surely_differ, term.shape, wanted.shape)):
        raise ShapeError(message)
    pairs = zip(term.shape, wanted.shape, strict=True)
    return term.ensure_shape(tuple(own if size in free else size for own, size in pairs))


def _surely_differ(a: Size, b: Size) -> bool:
    return sizes.at_most(a + 1, b) or sizes.at_most(b + 1, a)

"""Branches in traced code."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from tensorkiln.errors import DTypeError, GraphError
from tensorkiln.frontend.operands import Operand, common_dtype, term_of
from tensorkiln.frontend.pytrees import Tree, flatten, name_of
from tensorkiln.frontend.result_types import fitted
from tensorkiln.frontend.scopes import Scope
from tensorkiln.frontend.tracer import Tracer
from tensorkiln.frontend.tracing import Parameter, Trace
from tensorkiln.graph import Graph, Size, Symbol, Value, sizes
from tensorkiln.operators import Term
from tensorkiln.operators.control import Switch
from tensorkiln.tensor.dtypes import DType


def switch(index: Operand, branches: Sequence[Callable[..., Tree]], *arguments: Tree) -> Tree:
    scope = Scope.active()
    with scope.doing("switch"):
        if not isinstance(branches, Sequence) or not branches or not all(map(callable, branches)):
            raise GraphError("the branches must be a list of one or more functions")
        number = _branch_number(index)
        traces = [Trace(partial(branch, *arguments), [], "branch") for branch in branches]
        structure = flatten(traces[0].result)[1]
        rows = [
            structure.leaves_of(trace.result, f"as in branch 0, the result of branch {position}")
            for position, trace in enumerate(traces)
        ]
        varying: list[Symbol] = []
        wanted = [_common(traces, column, varying) for column in zip(*rows, strict=True)]
        roles = [f"result {name_of(path)}" if path else "the result" for path in structure.paths()]
        graphs = [
            _closed(trace, row, wanted, roles, varying)
            for trace, row in zip(traces, rows, strict=True)
        ]
        read = _share_inputs(traces)
        op = Switch(tuple(graphs), tuple(it.type for it in wanted), tuple(varying))
        results = zip(scope.writer.apply(op, number, *read), wanted, strict=True)
    return structure.filled(Tracer(term.value, scope, it.weak) for term, it in results)


def _branch_number(index: Operand) -> Term:
    term = term_of(index)
    if term.dtype.is_float or term.type.size != 1:
        raise DTypeError(f"the index must be one integer or bool, not {term.type}")
    if term.dtype is DType.uint64:
        term = term.clip(0, 2**63 - 1)
    return term.reshape(()).astype(DType.bool if term.dtype is DType.bool else DType.int64)


def _common(traces: list[Trace], column: Sequence[Operand], varying: list[Symbol]) -> Parameter:
    """Python's numbers take the type of the other branches' arrays.

    A size that a branch finds in its data is known outside by a new symbol.
    """
    found, stand_ins, hidden = [], [], set[Symbol]()
    for trace, result in zip(traces, column, strict=True):
        with trace.scope.entered():
            found.append(Parameter.like(result))
        stand_ins.append(Tracer(Value(found[-1].type), trace.scope, found[-1].weak))
        hidden.update(symbol for node in trace.scope.graph for symbol in node.op.defines)
    strong = [it.type.dtype for it in found if not it.weak]
    shape: list[Size] = list(found[0].type.shape)
    for axis in range(len(shape)):
        if hidden & sizes.symbols_in(size for it in found for size in it.type.shape[axis:][:1]):
            varying.append(sizes.fresh_symbol())
            shape[axis] = varying[-1]
    dtype = strong[0] if strong else common_dtype(*stand_ins)
    return Parameter(found[0].type.with_dtype(dtype).with_shape(shape), weak=not strong)


def _closed(
    trace: Trace,
    results: list[Operand],
    wanted: list[Parameter],
    roles: list[str],
    varying: list[Symbol],
) -> Graph:
    with trace.scope.entered(), trace.scope.doing("switch"):
        terms = [
            fitted(result, it.type, f"one branch gives {role} as", "another as", varying)
            for result, it, role in zip(results, wanted, roles, strict=True)
        ]
    return trace.closed(terms)


def _share_inputs(traces: list[Trace]) -> list[Term]:
    """Every branch takes all that any of them reads."""
    read = list(dict.fromkeys(value for trace in traces for value in trace.scope.captured))
    for trace in traces:
        captured = trace.scope.captured
        trace.scope.graph.inputs = [captured.get(value) or Value(value.type) for value in read]
    return list(map(Scope.active().writer.term, read))

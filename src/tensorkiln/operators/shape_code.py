"""Symbolic evaluation of shape code, the integer arithmetic that computes a shape.

A value's `known` sizes are exact, so it has none for `batch * length * 12`, which may overflow.
Where such a value is used as data, it is computed like any tensor. Where it is used as a shape, it
is assumed not to overflow, so that the shape code folds away, and a guard checks that assumption.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tensorkiln.graph import Node, Size, Value, sizes
from tensorkiln.graph.guards import BEYOND, Guard
from tensorkiln.graph.types import MAX_TENSOR_BYTES
from tensorkiln.operators.base import op_of
from tensorkiln.operators.elementwise import Add, Cast, Div, Elementwise, Mul, Neg, Sub, Where
from tensorkiln.operators.inference import contents_of, is_small, may_wrap
from tensorkiln.operators.reductions import ReduceMax, ReduceMin
from tensorkiln.operators.terms import Term
from tensorkiln.tensor.dtypes import Array, DType

_LIMITS = {DType.int32: 2**31 - 1, DType.int64: 2**63 - 2}  # a run's sizes saturate at 2**63 - 1
_MAX_STEPS = 256

# A formula must not overflow when every free size is this large. A wrapped sum or product is never
# a valid shape, but its remainder or comparison may be, so those use the larger size.
_SMALL_SIZE, _LARGE_SIZE = 16, 2**20


class _Formulas(NamedTuple):
    elements: Array
    conditions: frozenset[tuple[Size, DType]] = frozenset()  # each size must fit its type


def assumed_sizes(
    term: Term, outer: Mapping[Value, Value], *, is_divided: bool = False
) -> list[Size] | None:
    """A tensor's elements as sizes, or None if they are known only at run time.

    `outer` maps each input of a nested graph to the value that is passed for it.
    """
    found = _formulas(term.value, outer)
    if found is None or (is_divided and not _fit_large_sizes(found.conditions)):
        return None
    for size, dtype in sorted(found.conditions, key=str):
        message = f"the size {{}} {BEYOND} the range of {dtype}"
        term.writer.require(Guard(_LIMITS[dtype] - _magnitude(size), message, (size,)))
    return [n if isinstance(n, sizes.Expr) else int(n) for n in found.elements.flat]


def quotients(dividends: Array, divisors: Array) -> Array | None:
    """Division of sizes that are never negative. Simpler than Div's rule, which allows for 0."""
    operands = [size for x in (dividends, divisors) for size in x.ravel().tolist()]
    if not all(sizes.at_most(0, size) for size in operands):
        return None
    return np.asarray(np.frompyfunc(sizes.floordiv, 2, 1)(dividends, divisors), object)


def _formulas(wanted: Value, outer: Mapping[Value, Value]) -> _Formulas | None:
    found: dict[Value, _Formulas] = {}
    pending = [wanted]
    while pending:
        value = pending[-1]
        source = value
        while source in outer:
            source = outer[source]
        node = source.producer
        if source.known is not None:
            found[pending.pop()] = _Formulas(source.known)
        elif node is None or not _is_shape_code(node) or len(found) + len(pending) > _MAX_STEPS:
            return None
        elif missing := [x for x in node.inputs if x not in found]:
            pending.append(missing[0])
        elif result := _applied(node, [found[x] for x in node.inputs]):
            found[pending.pop()] = result
        else:
            return None
    return found[wanted]


def _is_shape_code(node: Node) -> bool:
    types = [x.type for x in (*node.inputs, *node.outputs)]
    are_sizes = all(is_small(it) and not it.dtype.is_float for it in types)
    return are_sizes and len(node.outputs) == 1 and op_of(node).is_foldable


def _applied(node: Node, operands: list[_Formulas]) -> _Formulas | None:
    op, dtype = op_of(node), node.output.dtype
    arrays = [it.elements for it in operands]
    conditions = frozenset().union(*(it.conditions for it in operands))
    elements = quotients(*arrays) if isinstance(op, Div) else None
    if elements is None and (elements := contents_of(op, arrays)) is None:
        return None
    if _shrinks(node, arrays, elements) and not _fit_large_sizes(conditions):
        return None
    held = [array for x, array in zip(node.inputs, arrays, strict=True) if x.dtype is dtype]
    may_overflow = {(size, dtype) for size in may_wrap(elements, dtype, held)}
    if not all(_fits(*it, _SMALL_SIZE) for it in may_overflow):
        return None
    is_constant = not sizes.symbols_in(elements.flat)
    return _Formulas(
        elements.astype(dtype.numpy) if is_constant else elements, conditions | may_overflow
    )


def _shrinks(node: Node, operands: list[Array], results: Array) -> bool:
    """Whether the node can turn a wrapped number into a plausible size."""
    if isinstance(node.op, Div):
        return bool(np.any(results * operands[1] != operands[0]))  # unless it leaves no remainder
    is_ring = isinstance(node.op, Add | Sub | Mul | Neg | Cast | Where)
    return isinstance(node.op, Elementwise | ReduceMax | ReduceMin) and not is_ring


def _fit_large_sizes(conditions: frozenset[tuple[Size, DType]]) -> bool:
    return all(_fits(*it, _LARGE_SIZE) for it in conditions)


def _fits(size: Size, dtype: DType, free_size: int) -> bool:
    symbols = sizes.symbols_in([size])
    share = int(MAX_TENSOR_BYTES ** (1 / max(len(symbols), 1)))  # if one tensor has them all
    values = dict.fromkeys(symbols, min(free_size, share))
    return dtype in _LIMITS and sizes.evaluate(_magnitude(size), values) <= _LIMITS[dtype]


def _magnitude(size: Size) -> Size:
    """An upper bound on the absolute value, with no terms that could cancel after saturating."""
    return sizes.total(
        abs(scale) * sizes.product(sizes.maximum(atom, -atom) for atom in monomial)
        for monomial, scale in sizes.terms_of(size)
    )

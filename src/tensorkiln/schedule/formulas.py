"""Formulas: the scalar expression that a kernel evaluates at each point of its loops."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from dataclasses import dataclass, field

from tensorkiln.graph import Origin, Size, Symbol, sizes
from tensorkiln.operators.elementwise import Binary, Elementwise
from tensorkiln.schedule.buffers import Buffer
from tensorkiln.tensor.dtypes import Array, DType


@dataclass(eq=False)
class Formula:
    """A node of an expression DAG. Fusion edits `operands`, and loop collapsing `indices`."""

    dtype: DType
    operands: list[Formula] = field(default_factory=list, kw_only=True)
    indices: tuple[Size, ...] = field(default=(), kw_only=True)

    @property
    def binds(self) -> tuple[Symbol, ...]:
        """The symbols that it defines for its operands."""
        return ()


@dataclass(eq=False)
class Constant(Formula):
    value: Array


class IndexValue(Formula):
    """The value of its one index, as an int64."""


class Accumulator(Formula):
    """The finished sum of a contraction or stencil: the input of its epilogue."""


@dataclass(eq=False)
class RetryIfNaN(Formula):
    """Its one operand or, where that is NaN, the `fallback`, which is evaluated only then.

    The fallback is not an operand, as it runs too rarely to count in a kernel's cost and shape.
    It depends on the loops in `indices`.
    """

    fallback: Formula


@dataclass(eq=False)
class Access(Formula):
    buffer: Buffer

    @property
    def offset(self) -> Size:
        return self.indices[0]


class Load(Access):
    pass


class Store(Access):
    """Writes its one operand."""


@dataclass(eq=False)
class Apply(Formula):
    op: Elementwise


class Select(Formula):
    """The first operand if no index is negative, else the second. Only that one reads memory."""


@dataclass(eq=False)
class Reduce(Formula):
    """Reduces its operand over `loops`, which may be a second pass over the kernel's own."""

    combine: Binary
    loops: tuple[Symbol, ...]

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return self.loops


@dataclass(eq=False)
class Lookup(Formula):
    """An index that comes from data: the first operand is bounds-checked and bound to `symbol`.

    The result is the second operand. An error names `origin`.
    """

    symbol: Symbol
    origin: Origin

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return (self.symbol,)


def postorder(roots: Iterable[Formula]) -> list[Formula]:
    """Every node under these roots once, operands first."""
    done: dict[Formula, None] = {}
    pending = list(roots)[::-1]
    while pending:
        unvisited = [operand for operand in pending[-1].operands if operand not in done]
        if unvisited:
            pending.extend(reversed(unvisited))
        else:
            done[pending.pop()] = None
    return list(done)


def copy_formula(root: Formula) -> Formula:
    copies: dict[Formula, Formula] = {}
    for node in postorder([root]):
        copies[node] = copy.copy(node)
        copies[node].operands = [copies[operand] for operand in node.operands]
    return copies[root]


def dependencies(roots: Iterable[Formula]) -> dict[Formula, frozenset[Symbol]]:
    """The free symbols of each node, in postorder."""
    free: dict[Formula, frozenset[Symbol]] = {}
    for node in postorder(roots):
        inner = sizes.symbols_in(node.indices).union(*(free[it] for it in node.operands))
        free[node] = inner.difference(node.binds)
    return free


def invariant_reductions(
    body: Formula, bound: Iterable[Symbol], loops: Iterable[Symbol]
) -> list[Reduce]:
    """The reductions that depend on no loops but the `bound` ones, and so can be hoisted."""
    free = dependencies([body])
    unbound = {symbol for node in free for symbol in node.binds}.union(loops).difference(bound)
    return [node for node in free if isinstance(node, Reduce) and free[node].isdisjoint(unbound)]

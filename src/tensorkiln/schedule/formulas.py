"""What a kernel computes at one point of its loops: a scalar expression over index maps."""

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
    """Formulas share their parts. Fusion fills in `operands`, and merging loops edits `indices`."""

    dtype: DType
    operands: list[Formula] = field(default_factory=list, kw_only=True)
    indices: tuple[Size, ...] = field(default=(), kw_only=True)

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return ()


@dataclass(eq=False)
class Constant(Formula):
    value: Array


class IndexValue(Formula):
    """Its one index, as an int64."""


class Accumulator(Formula):
    """The sum that a contraction hands to its epilogue."""


@dataclass(eq=False)
class RetryIfNaN(Formula):
    """Its one operand, unless that is NaN. Only then is the `fallback` worked out, in its place.

    The fallback is no operand, as it is too rare to count in a kernel's cost and shape. It reads
    the loops in `indices`.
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
    """The first operand where no index is negative, else the second. The other is not read."""


@dataclass(eq=False)
class Reduce(Formula):
    """Combines its operand over loops. These may be the kernel's own, run once more."""

    combine: Binary
    loops: tuple[Symbol, ...]

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return self.loops


@dataclass(eq=False)
class Lookup(Formula):
    """The second operand, where `symbol` is the position that the first gives, once checked."""

    symbol: Symbol
    origin: Origin

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return (self.symbol,)


def postorder(roots: Iterable[Formula]) -> list[Formula]:
    """Every formula under these, once each, and operands before their readers."""
    done: dict[Formula, None] = {}
    pending = list(roots)[::-1]
    while pending:
        waiting = [operand for operand in pending[-1].operands if operand not in done]
        if waiting:
            pending.extend(reversed(waiting))
        else:
            done[pending.pop()] = None
    return list(done)


def copy_formula(root: Formula) -> Formula:
    twins: dict[Formula, Formula] = {}
    for part in postorder([root]):
        twins[part] = copy.copy(part)
        twins[part].operands = [twins[operand] for operand in part.operands]
    return twins[root]


def dependencies(roots: Iterable[Formula]) -> dict[Formula, frozenset[Symbol]]:
    """The symbols that each part needs values for."""
    needs: dict[Formula, frozenset[Symbol]] = {}
    for part in postorder(roots):
        inner = sizes.symbols_in(part.indices).union(*(needs[it] for it in part.operands))
        needs[part] = inner.difference(part.binds)
    return needs


def invariant_reductions(
    body: Formula, bound: Iterable[Symbol], loops: Iterable[Symbol]
) -> list[Reduce]:
    """The reductions that need only the `bound` symbols, and not the `loops` still to come."""
    needs = dependencies([body])
    unbound = {symbol for part in needs for symbol in part.binds}.union(loops).difference(bound)
    return [part for part in needs if isinstance(part, Reduce) and needs[part].isdisjoint(unbound)]

"""Replacing the symbols of a size."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from tensorkiln.graph.sizes.expressions import (
    FUNCTIONS,
    Atom,
    Expr,
    Size,
    Symbol,
    applications_in,
    product,
    total,
)


class Substitution:
    """Replaces symbols, and simplifies again. What its sizes share is worked out only once."""

    def __init__(self, values: Mapping[Symbol, Size]) -> None:
        self._values = values
        self._done: dict[Atom, Size] = {}

    def __call__(self, size: Size) -> Size:
        if self._changes(size):
            for it in applications_in(size, self._done, self._changes):
                self._done[it] = FUNCTIONS[it.function](*map(self._polynomial, it.operands))
        return self._polynomial(size)

    def _changes(self, size: Size) -> bool:
        return isinstance(size, Expr) and not self._values.keys().isdisjoint(size.symbols)

    def _polynomial(self, size: Size) -> Size:
        if not isinstance(size, Expr) or not self._changes(size):
            return size
        return total(product(map(self._atom, atoms)) * scale for atoms, scale in size.terms)

    def _atom(self, atom: Atom) -> Size:
        if isinstance(atom, Symbol):
            return self._values.get(atom, atom)
        return self._done.get(atom, atom)


def substitute(size: Size, values: Mapping[Symbol, Size]) -> Size:
    return Substitution(values)(size) if isinstance(size, Expr) else size


def evaluate(size: Size, values: Mapping[Symbol, int]) -> int:
    result = substitute(size, values)
    if isinstance(result, Expr):
        raise KeyError(f"no value for {sorted(map(str, result.symbols))}")
    return result


def fixed(sizes: Iterable[Size]) -> tuple[int, ...]:
    """Sizes that are known to hold no symbol, as integers."""
    return tuple(evaluate(size, {}) for size in sizes)

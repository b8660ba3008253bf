"""A point in a kernel's loops: its indices, as C expressions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from tensorkiln.backends.gpu.kernels.routine import Routine
from tensorkiln.graph import Size, Symbol, sizes
from tensorkiln.graph.sizes import Application, Atom, Monomial
from tensorkiln.schedule.formulas import Formula


@dataclass(frozen=True)
class Point:
    """`known` has the C variables of the values computed so far, so each scope needs a copy."""

    routine: Routine
    symbols: Mapping[Symbol, str] = field(default_factory=dict)
    known: dict[Formula | Application, str] = field(default_factory=dict)

    def at(self, symbols: Mapping[Symbol, str]) -> Point:
        """A reduction may run the kernel's own loops again, which invalidates `known`."""
        known = self.known if self.symbols.keys().isdisjoint(symbols) else {}
        return Point(self.routine, {**self.symbols, **symbols}, dict(known))

    def nested(self) -> Point:
        return self.at({})

    def spread(self, position: str, loops: Sequence[Symbol]) -> Point:
        """The point at this flat position in the iteration space of the loops."""
        places = self.unflattened(position, [loop.limit for loop in loops])
        return self.at(dict(zip(loops, places, strict=True)))

    def unflattened(self, position: str, extents: Sequence[Size]) -> list[str]:
        let, places = self.routine.let, []
        for extent in map(self.index, reversed(extents[1:])):
            places.append(let("Index", f"{position} % {extent}", "p"))
            position = let("Index", f"{position} / {extent}", "p")
        return [position, *reversed(places)] if extents else []

    def is_invariant(self, size: Size) -> bool:
        """Whether it depends on no loop of the kernel."""
        return self.symbols.keys().isdisjoint(sizes.symbols_in([size]))

    def index(self, size: Size) -> str:
        """The size as a C expression. Unless it is invariant, that may need parentheses."""
        self.routine.reaches(_reach(size, sizes.symbols_in([size]).intersection(self.symbols)))
        if self.is_invariant(size):
            return self._invariant(size)
        return " + ".join(self._term(*term) for term in sizes.terms_of(size))

    def all_hold(self, margins: Sequence[Size]) -> str:
        return " && ".join(f"{self.index(margin)} >= 0" for margin in margins)

    def _invariant(self, size: Size) -> str:
        is_short = isinstance(size, int) and abs(size) < 2**31
        return str(size) if is_short else f"(Index){self.routine.parameter(size)}"

    def _term(self, monomial: Monomial, scale: int) -> str:
        varying = [atom for atom in monomial if not self.is_invariant(atom)]
        invariant = sizes.product(atom for atom in monomial if atom not in varying) * scale
        factors = list(map(self._atom, varying))
        return " * ".join(
            factors if invariant == 1 and varying else [*factors, self._invariant(invariant)]
        )

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Symbol):
            return self.symbols[atom]
        assert isinstance(atom, Application)
        if atom not in self.known:
            self.known[atom] = self.routine.let("Index", self._call(atom), "p")
        return self.known[atom]

    def _call(self, call: Application) -> str:
        first, *others = map(self.index, call.operands)
        if call.function != "floordiv":
            for other in others:
                first = f"{'least' if call.function == 'min' else 'most'}({first}, {other})"
            return first
        # A divisor is a size, and is 0 only where the result is not used.
        divisor = others[0] if isinstance(call.operands[1], int) else f"most({others[0]}, 1)"
        if sizes.bounds(call.operands[0])[0] < 0:
            return f"floor_divided({first}, {divisor})"
        return f"({first}) / {divisor}"


@lru_cache(maxsize=4096)
def _reach(size: Size, loops: frozenset[Symbol]) -> Size:
    """An invariant bound on the magnitude of every partial sum of this size."""

    def of_atom(atom: Atom) -> Size:
        if atom.symbols.isdisjoint(loops):
            return atom if atom.low >= 0 else sizes.maximum(atom, -atom)
        if isinstance(atom, Symbol):
            return _reach(atom.limit, loops)
        assert isinstance(atom, Application)
        reaches = [_reach(operand, loops) for operand in atom.operands]
        if atom.function != "floordiv":
            return sizes.total(reaches)
        divisor = atom.operands[1]
        is_invariant = loops.isdisjoint(sizes.symbols_in([divisor]))
        return reaches[0] // sizes.maximum(divisor, 1) + 1 if is_invariant else reaches[0]

    terms = sizes.terms_of(size)
    return sizes.total(abs(scale) * sizes.product(map(of_atom, atoms)) for atoms, scale in terms)

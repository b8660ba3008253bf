"""The places where kernels under construction still need a value's element."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field

from tensorkiln.graph import Origin, Shape, Size, Symbol, sizes
from tensorkiln.schedule import views
from tensorkiln.schedule.buffers import Index
from tensorkiln.schedule.formulas import Formula


@dataclass(eq=False)
class Draft:
    """What fusion keeps track of for one kernel."""

    may_reduce: bool
    origins: list[Origin] = field(default_factory=list)
    formulas: int = 0
    symbols: int = 0

    def symbol(self, limit: Size) -> Symbol:
        self.symbols += 1
        return views.loop(f"r{self.symbols}", limit)


@dataclass(frozen=True)
class Site:
    """An index, and the loops around the place where the element is needed."""

    draft: Draft
    index: Index
    loops: tuple[Symbol, ...]
    overlaps: bool = False  # different rounds of the loops may want the same element
    conditional: bool = False  # the index may be out of range, and the element then unused
    reshapes: int = 0

    @property
    def needed_loops(self) -> tuple[Symbol, ...]:
        """The element stays the same in all the loops inside these."""
        used, loops = sizes.symbols_in(self.index), list(self.loops)
        while loops and loops[-1] not in used:
            loops.pop()
        return tuple(loops)

    @property
    def repeats(self) -> bool:
        """Whether computing the element here would do the same work more than once."""
        used = sizes.symbols_in(self.index)
        return self.overlaps or any(it not in used and it.limit != 1 for it in self.needed_loops)

    def at(self, index: Index) -> Site:
        return dataclasses.replace(self, index=index)

    def guarded(self, index: Index, overlaps: bool = False) -> Site:
        overlaps |= self.overlaps
        return dataclasses.replace(self, index=index, conditional=True, overlaps=overlaps)

    def broadcast(self, shape: Shape, source: Shape) -> Site:
        """The site in an operand of shape `source`, given this one in a result of `shape`."""
        index = views.broadcast_index(self.index, shape, source)
        kept = (0,) * (len(shape) - len(source)) + index
        dropped = [old for old, new in zip(self.index, kept, strict=True) if old != new]
        overlaps = not sizes.symbols_in(dropped).isdisjoint(sizes.symbols_in(index))
        return dataclasses.replace(self, index=index, overlaps=self.overlaps or overlaps)

    def joined(self, other: Site) -> Site:
        return dataclasses.replace(
            self,
            overlaps=self.overlaps or other.repeats,
            conditional=self.conditional or other.conditional,
            reshapes=max(self.reshapes, other.reshapes),
        )


@dataclass(frozen=True)
class Demand:
    """The operands that one formula will fill, once it is known."""

    site: Site
    holes: list[tuple[Formula, int]]

    def fill(self, formula: Formula) -> None:
        for holder, port in self.holes:
            holder.operands[port] = formula

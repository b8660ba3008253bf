"""The loops and branches of a file, whose predicates NNC does not store."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from tensorkiln.formats.nnc.database import as_text
from tensorkiln.formats.nnc.rows import Address, ExecRow
from tensorkiln.graph import Graph, TensorType

# Gives a site's predicate, or None if there is none.
PredicateFinder: TypeAlias = Callable[["Site"], Graph | None]


class Site(NamedTuple):
    """A loop or branch, with the types of what NNC passes its predicate."""

    row: ExecRow
    arguments: tuple[TensorType, ...]

    @property
    def keys(self) -> list[Address | str]:
        """The keys that select its predicate in the user's `predicates`, most specific first."""
        return keys_of(self.row)

    def request(self) -> str:
        keys = " or ".join(map(repr, reversed(self.keys)))
        result = "whether to go on" if self.row.command == "WHILE" else "a branch's number, or -1"
        takes = ", ".join(map(str, self.arguments)) or "nothing"
        return f"it needs predicates={{{keys}: function}}, which takes {takes} and gives {result}"


def keys_of(row: ExecRow) -> list[Address | str]:
    return [(row.graph, row.id), *([as_text(row.name)] if row.name else [])]

"""Nested tuples, lists and dicts, taken apart into their leaves and put together again."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

from tensorkiln.errors import GraphError

Tree: TypeAlias = Any
Path: TypeAlias = tuple[Hashable, ...]


class Structure(NamedTuple):
    """A tree without its leaves. A leaf has no `kind`; None is a tree that has no leaves."""

    kind: type | None = None
    keys: tuple[Hashable, ...] = ()
    parts: tuple[Structure, ...] = ()

    def __str__(self) -> str:
        if self.kind in (None, type(None)):
            return "None" if self.kind else "array"
        if self.kind and issubclass(self.kind, dict):
            pairs = zip(self.keys, self.parts, strict=True)
            return f"{{{', '.join(f'{key!r}: {part}' for key, part in pairs)}}}"
        return f"({', '.join(map(str, self.parts))})"

    def paths(self, by_position: bool = False) -> list[Path]:
        """`by_position` counts the fields of a named tuple, as those of any other."""
        if self.kind is None:
            return [()]
        pairs = zip(self._steps() if by_position else self.keys, self.parts, strict=True)
        return [(key, *path) for key, part in pairs for path in part.paths(by_position)]

    def filled(self, leaves: Iterable[Any]) -> Tree:
        return self._filled(iter(leaves))

    def _filled(self, leaves: Iterator[Any]) -> Tree:
        kind = self.kind
        if kind is None:
            return next(leaves)
        parts = [part._filled(leaves) for part in self.parts]
        if issubclass(kind, dict):
            return dict(zip(self.keys, parts, strict=True))
        make: Callable[..., Tree] = getattr(kind, "_make", kind)
        return None if kind is type(None) else make(parts)

    def leaves_of(self, tree: Tree, role: str) -> list[Any]:
        """In this structure's order. A list may stand for a tuple, and a dict have any order."""
        leaves, structure = flatten(tree)
        if structure._outline() != self._outline():
            raise GraphError(f"{role} must be {self}, not {structure}")
        by_path = dict(zip(structure.paths(by_position=True), leaves, strict=True))
        return [by_path[path] for path in self.paths(by_position=True)]

    def _steps(self) -> Iterable[Hashable]:
        return self.keys if self.kind is dict else range(len(self.parts))

    def _outline(self) -> Hashable:
        parts = frozenset(zip(self._steps(), map(Structure._outline, self.parts), strict=True))
        return self.kind is None, self.kind is dict, parts


LEAF = Structure()
_NOTHING = Structure(type(None))


def flatten(tree: Tree) -> tuple[list[Any], Structure]:
    leaves: list[Any] = []
    return leaves, _flattened(tree, leaves)


def _flattened(tree: Tree, leaves: list[Any]) -> Structure:
    if isinstance(tree, tuple | list):
        keys = getattr(tree, "_fields", None) or tuple(range(len(tree)))
        return Structure(type(tree), keys, tuple([_flattened(part, leaves) for part in tree]))
    if isinstance(tree, dict):
        parts = tuple([_flattened(part, leaves) for part in tree.values()])
        return Structure(dict, tuple(tree), parts)
    if tree is None:
        return _NOTHING
    leaves.append(tree)
    return LEAF


def tree_map(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """The tree of `function`'s results for each leaf, and for the same leaf of the others."""
    leaves, structure = flatten(tree)
    columns = [structure.leaves_of(other, "each tree") for other in others]
    return structure.filled(map(function, leaves, *columns))


def name_of(path: Path) -> str:
    return ".".join(map(str, path))

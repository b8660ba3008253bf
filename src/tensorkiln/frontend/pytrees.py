"""Nested tuples, lists and dicts, taken apart into their leaves and put together again."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

from tensorkiln.errors import GraphError

PyTree: TypeAlias = Any
Path: TypeAlias = tuple[Hashable, ...]


class TreeDef(NamedTuple):
    """A tree without its leaves. A leaf has no `kind`; None is a tree that has no leaves."""

    kind: type | None = None
    keys: tuple[Hashable, ...] = ()
    parts: tuple[TreeDef, ...] = ()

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

    def unflatten(self, leaves: Iterable[Any]) -> PyTree:
        return self._unflatten(iter(leaves))

    def _unflatten(self, leaves: Iterator[Any]) -> PyTree:
        kind = self.kind
        if kind is None:
            return next(leaves)
        parts = [part._unflatten(leaves) for part in self.parts]
        if issubclass(kind, dict):
            return dict(zip(self.keys, parts, strict=True))
        make: Callable[..., PyTree] = getattr(kind, "_make", kind)
        return None if kind is type(None) else make(parts)

    def leaves_of(self, tree: PyTree, role: str) -> list[Any]:
        """In this structure's order. A list may stand for a tuple, and a dict have any order."""
        leaves, structure = flatten(tree)
        if structure._outline() != self._outline():
            raise GraphError(f"{role} must be {self}, not {structure}")
        by_path = dict(zip(structure.paths(by_position=True), leaves, strict=True))
        return [by_path[path] for path in self.paths(by_position=True)]

    def _steps(self) -> Iterable[Hashable]:
        return self.keys if self.kind is dict else range(len(self.parts))

    def _outline(self) -> Hashable:
        parts = frozenset(zip(self._steps(), map(TreeDef._outline, self.parts), strict=True))
        return self.kind is None, self.kind is dict, parts


LEAF = TreeDef()
_NOTHING = TreeDef(type(None))


def flatten(tree: PyTree) -> tuple[list[Any], TreeDef]:
    leaves: list[Any] = []
    return leaves, _flattened(tree, leaves)


def _flattened(tree: PyTree, leaves: list[Any]) -> TreeDef:
    if isinstance(tree, tuple | list):
        keys = getattr(tree, "_fields", None) or tuple(range(len(tree)))
        return TreeDef(type(tree), keys, tuple([_flattened(part, leaves) for part in tree]))
    if isinstance(tree, dict):
        parts = tuple([_flattened(part, leaves) for part in tree.values()])
        return TreeDef(dict, tuple(tree), parts)
    if tree is None:
        return _NOTHING
    leaves.append(tree)
    return LEAF


def tree_map(function: Callable[..., Any], tree: PyTree, *others: PyTree) -> PyTree:
    """The tree of `function`'s results for each leaf, and for the same leaf of the others."""
    leaves, structure = flatten(tree)
    columns = [structure.leaves_of(other, "each tree") for other in others]
    return structure.unflatten(map(function, leaves, *columns))


def path_name(path: Path) -> str:
    return ".".join(map(str, path))

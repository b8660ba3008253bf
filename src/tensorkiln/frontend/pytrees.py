"""Pytrees: nested tuples, lists and dicts, flattened to their leaves and rebuilt."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

from tensorkiln.errors import GraphError

PyTree: TypeAlias = Any
Path: TypeAlias = tuple[Hashable, ...]


class TreeDef(NamedTuple):
    """The structure of a pytree. A leaf has no `kind`; None is a pytree with no leaves."""

    kind: type | None = None
    keys: tuple[Hashable, ...] = ()
    children: tuple[TreeDef, ...] = ()

    def __str__(self) -> str:
        if self.kind in (None, type(None)):
            return "None" if self.kind else "array"
        if self.kind and issubclass(self.kind, dict):
            pairs = zip(self.keys, self.children, strict=True)
            return f"{{{', '.join(f'{key!r}: {child}' for key, child in pairs)}}}"
        return f"({', '.join(map(str, self.children))})"

    def paths(self, by_position: bool = False) -> list[Path]:
        """The path to each leaf. `by_position` numbers the fields of named tuples."""
        if self.kind is None:
            return [()]
        pairs = zip(self._steps() if by_position else self.keys, self.children, strict=True)
        return [(key, *path) for key, child in pairs for path in child.paths(by_position)]

    def unflatten(self, leaves: Iterable[Any]) -> PyTree:
        return self._unflatten(iter(leaves))

    def _unflatten(self, leaves: Iterator[Any]) -> PyTree:
        kind = self.kind
        if kind is None:
            return next(leaves)
        children = [child._unflatten(leaves) for child in self.children]
        if issubclass(kind, dict):
            return dict(zip(self.keys, children, strict=True))
        make: Callable[..., PyTree] = getattr(kind, "_make", kind)
        return None if kind is type(None) else make(children)

    def flatten_like(self, tree: PyTree, role: str) -> list[Any]:
        """Flatten a pytree of this structure. A list matches a tuple, and a dict has any order."""
        leaves, treedef = flatten(tree)
        if treedef._signature() != self._signature():
            raise GraphError(f"{role} must be {self}, not {treedef}")
        by_path = dict(zip(treedef.paths(by_position=True), leaves, strict=True))
        return [by_path[path] for path in self.paths(by_position=True)]

    def _steps(self) -> Iterable[Hashable]:
        return self.keys if self.kind is dict else range(len(self.children))

    def _signature(self) -> Hashable:
        children = frozenset(
            zip(self._steps(), map(TreeDef._signature, self.children), strict=True)
        )
        return self.kind is None, self.kind is dict, children


LEAF = TreeDef()
_NONE = TreeDef(type(None))


def flatten(tree: PyTree) -> tuple[list[Any], TreeDef]:
    leaves: list[Any] = []
    return leaves, _flatten(tree, leaves)


def _flatten(tree: PyTree, leaves: list[Any]) -> TreeDef:
    if isinstance(tree, tuple | list):
        keys = getattr(tree, "_fields", None) or tuple(range(len(tree)))
        return TreeDef(type(tree), keys, tuple([_flatten(child, leaves) for child in tree]))
    if isinstance(tree, dict):
        children = tuple([_flatten(child, leaves) for child in tree.values()])
        return TreeDef(dict, tuple(tree), children)
    if tree is None:
        return _NONE
    leaves.append(tree)
    return LEAF


def tree_map(function: Callable[..., Any], tree: PyTree, *others: PyTree) -> PyTree:
    """Apply `function` to each leaf, together with the matching leaves of the `others`."""
    leaves, treedef = flatten(tree)
    columns = [treedef.flatten_like(other, "each tree") for other in others]
    return treedef.unflatten(map(function, leaves, *columns))


def path_name(path: Path) -> str:
    return ".".join(map(str, path))

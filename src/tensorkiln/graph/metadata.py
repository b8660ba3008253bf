"""Typed metadata: a graph, node or value holds at most one item of each class."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, TypeVar

Item = TypeVar("Item")


class Metadata:
    """Items keyed by their class, so that independent passes cannot collide on a name."""

    __slots__ = ("_items",)

    def __init__(self) -> None:
        self._items: dict[type, Any] = {}

    def set(self, item: object) -> None:
        self._items[type(item)] = item

    def get(self, kind: type[Item]) -> Item | None:
        return self._items.get(kind)

    def update(self, other: Metadata) -> None:
        self._items.update(other._items)

    def __getitem__(self, kind: type[Item]) -> Item:
        item: Item = self._items[kind]
        return item

    def __delitem__(self, kind: type) -> None:
        del self._items[kind]

    def __contains__(self, kind: type) -> bool:
        return kind in self._items

    def __iter__(self) -> Iterator[object]:
        return iter(self._items.values())

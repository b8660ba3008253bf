"""ONNX's values during an import, each made of tensors: of `Value`s, or of `Term`s in a converter.

A sequence is a list if its length is known, and otherwise `Ragged`. An optional value is its
content, or None.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeAlias, TypeVar

from tensorkiln.graph import Size, Value
from tensorkiln.operators import Term
from tensorkiln.tensor.dtypes import DType

Leaf = TypeVar("Leaf", Value, Term)
Other = TypeVar("Other", Value, Term)
ItemShape: TypeAlias = "tuple[Size | None, ...]"


@dataclass(frozen=True)
class Ragged(Generic[Leaf]):
    """A sequence of tensors of one rank, whose length only the run knows."""

    elements: Leaf  # of all the items, flat
    layout: Leaf  # a row for each item: where its elements start, and then its shape
    shape: ItemShape  # the sizes that all items are known to have
    is_dense: bool  # the items' elements follow each other in order, and there are no others

    @property
    def length(self) -> Size:
        return self.layout.shape[0]


class ItemType(NamedTuple):
    """What a `Ragged` knows of its items."""

    dtype: DType
    shape: ItemShape
    is_dense: bool = True


@dataclass(frozen=True)
class Map(Generic[Leaf]):
    """A map or, if `values` has rank 2, a sequence of maps that share their keys."""

    keys: Leaf
    values: Leaf


Structure: TypeAlias = Leaf | list[Leaf] | Ragged[Leaf] | Map[Leaf] | None
OnnxValue: TypeAlias = Structure[Value]
Argument: TypeAlias = Structure[Term]


def mapped(function: Callable[[Leaf], Other], value: Structure[Leaf]) -> Structure[Other]:
    """The same structure, of other tensors."""
    if isinstance(value, list):
        return list(map(function, value))
    if isinstance(value, Ragged):
        return Ragged(function(value.elements), function(value.layout), value.shape, value.is_dense)
    if isinstance(value, Map):
        return Map(function(value.keys), function(value.values))
    return None if value is None else function(value)


def leaves(*values: Structure[Leaf]) -> list[Leaf]:
    """All their tensors, in order."""
    found: list[Leaf] = []

    def collect(leaf: Leaf) -> Leaf:
        found.append(leaf)
        return leaf

    for value in values:
        mapped(collect, value)
    return found


def refilled(forms: list[Structure[Leaf]], tensors: Iterator[Other]) -> list[Structure[Other]]:
    """The inverse of `leaves`: structures like `forms`, of the next of these tensors."""
    return [mapped(lambda _: next(tensors), form) for form in forms]


def to_values(argument: Argument) -> OnnxValue:
    return mapped(lambda term: term.value, argument)


def kind_of(value: OnnxValue) -> str:
    """As ONNX's names of types begin."""
    if isinstance(value, Map) and value.values.type.rank == 1:
        return "map"
    return "tensor" if isinstance(value, Value) else "seq"

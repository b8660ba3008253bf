"""Python's lists and dicts as the tensors that a graph has in their place (`graph.parts`)."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import repeat
from typing import Any, TypeAlias

import numpy as np

from tensorkiln.errors import InputError, LimitError, UnsupportedError
from tensorkiln.graph.interface import Declaration
from tensorkiln.graph.parts import ELEMENTS, KEYS, LAYOUT, VALUES, numbered_parts, part
from tensorkiln.tensor.dtypes import Array, DType

MAX_MIXED_ITEMS = 4096  # of a sequence whose items differ in rank; each is an input of the graph
_FEW_ROWS = 8

Checker: TypeAlias = Callable[[object, Declaration], Array]


def parts_of(given: object, declared: Declaration, checked: Checker) -> dict[str, Array]:
    """`checked` makes an array of anything that suits a tensor's declaration."""
    name = declared.name
    if declared.keys is None:
        if not isinstance(given, list | tuple):
            raise InputError(f"input {name!r} must be a list, not {type(given).__name__}")
        items = (Declaration(part(name, n), declared.dtype, None) for n in range(len(given)))
        return _sequence_parts(name, list(map(checked, given, items)))
    if declared.sequence:
        raise UnsupportedError(f"input {name!r}: a sequence of maps can only be an output")
    if isinstance(given, list) and len(given) == 1:  # ONNX Runtime takes that too
        (given,) = given
    if not isinstance(given, Mapping):
        raise InputError(f"input {name!r} must be a dict, not {type(given).__name__}")
    keys = Declaration(part(name, KEYS), declared.keys, (None,))
    values = Declaration(part(name, VALUES), declared.dtype, (None,))
    listed = checked([*given], keys)
    order = listed.argsort() if declared.keys.is_integer else slice(None)
    entries = [*given.values()]
    if declared.dtype is not DType.string:  # features are often flags
        entries = [int(it) if isinstance(it, bool | np.bool_) else it for it in entries]
    return {keys.name: listed[order], values.name: checked(entries, values)[order]}


def _sequence_parts(name: str, items: Sequence[Array]) -> dict[str, Array]:
    if not items:
        return {part(name, LAYOUT): np.empty((0, 1), np.int64)}
    if len({item.ndim for item in items}) > 1:
        if len(items) > MAX_MIXED_ITEMS:
            limit = f"is beyond the limit of {MAX_MIXED_ITEMS}"
            raise LimitError(f"input {name!r}: a sequence of {len(items)} of mixed ranks {limit}")
        return {part(name, number): item for number, item in enumerate(items)}
    starts = np.cumsum([0, *(item.size for item in items[:-1])]).tolist()
    layout = [(start, *item.shape) for start, item in zip(starts, items, strict=True)]
    elements = np.concatenate([item.ravel() for item in items])
    return {part(name, ELEMENTS): elements, part(name, LAYOUT): np.array(layout, np.int64)}


def part_numbers(names: Iterable[str], tensors: Sequence[str]) -> frozenset[int]:
    """Which of a graph's outputs make up those of these names."""
    numbers = {name: number for number, name in enumerate(tensors)}
    labels = []
    for name in names:
        roles = [part(name, role) for role in (ELEMENTS, LAYOUT, KEYS, VALUES)]
        labels += [name] if name in numbers else roles + numbered_parts(name, numbers)
    return frozenset(numbers[label] for label in labels if label in numbers)


def assembled(names: Iterable[str], tensors: dict[str, Any]) -> dict[str, Any]:
    """These outputs, from their parts."""
    return {name: tensors[name] if name in tensors else _container(name, tensors) for name in names}


def _container(name: str, tensors: dict[str, Any]) -> object:
    """None if it has no parts."""
    if (values := tensors.get(part(name, VALUES))) is not None:
        keys = tensors[part(name, KEYS)].tolist()
        return _maps(keys, values) if values.ndim > 1 else _maps(keys, values[None])[0]
    if (layout := tensors.get(part(name, LAYOUT))) is not None:
        elements = tensors.get(part(name, ELEMENTS), layout)
        return [
            elements[at : at + math.prod(shape)].reshape(shape) for at, *shape in layout.tolist()
        ]
    return [tensors[label] for label in numbered_parts(name, tensors)] or None


def _maps(keys: list[Any], rows: Array) -> list[dict[Any, Any]]:
    """Many are filled a column at a time, which takes under half as long."""
    if len(rows) <= _FEW_ROWS:
        return [dict(zip(keys, row)) for row in rows.tolist()]  # noqa: B905 - `strict` is slow
    maps = list(map(dict.copy, repeat(dict.fromkeys(keys), len(rows))))
    for key, column in zip(keys, rows.T.tolist(), strict=True):
        for row, value in zip(maps, column, strict=True):
            row[key] = value
    return maps

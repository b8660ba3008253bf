"""Inputs that need no checks, as they are like some that have run before."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Mapping
from itertools import chain
from typing import Any, TypeAlias

import numpy as np

from tensorkiln.driver.variants import Variant
from tensorkiln.graph import Size, Symbol, sizes
from tensorkiln.graph.types import MAX_TENSOR_BYTES
from tensorkiln.tensor.dtypes import Array

Types: TypeAlias = tuple[Any, ...]  # each input's name, element type, shape and flags in turn

_MAX_TYPES = 512


def input_types(inputs: Mapping[str, Any]) -> Types | None:
    """All that the checks of a run depend on, or None unless the inputs are plain arrays."""
    if type(inputs) is not dict:
        return None
    parts: list[Hashable] = []
    for name, array in inputs.items():
        if type(array) is not np.ndarray:
            return None
        parts += name, array.dtype, array.shape, array.flags.num
    return tuple(parts)


class Shortcuts:
    """`variants` are by the types that they have run on.

    A decoder's inputs have new shapes in each step. So `resized` also knows types that differ
    from those of an earlier run only in sizes that the default variant leaves free.
    """

    def __init__(self) -> None:
        self.variants: dict[Hashable, Variant] = {}
        self._patterns: dict[Hashable, ShapePattern] = {}

    def remember(self, types: Types, variant: Variant, is_default: bool = False) -> None:
        if len(self.variants) >= _MAX_TYPES:
            self.variants.clear()
            self._patterns.clear()
        self.variants[types] = variant
        if is_default and not variant.signature.outcomes and not variant.signature.guessed:
            self._patterns[_unshaped(types)] = ShapePattern(variant, types[::4])

    def resized(self, types: Types | None, inputs: Mapping[str, Array]) -> Variant | None:
        pattern = self._patterns.get(_unshaped(types)) if types else None
        if not (types and pattern and pattern.admits(inputs.values())):
            return None
        self.remember(types, pattern.variant)
        return pattern.variant


def _unshaped(types: Types) -> Hashable:
    return types[::4], types[1::4], types[3::4]


class ShapePattern:
    """The shapes of a variant's inputs, flat: the fixed sizes, and which free ones are equal."""

    def __init__(self, variant: Variant, names: Iterable[str]) -> None:
        shapes = [variant.signature.inputs[name].shape for name in names]
        self.variant, self._ranks = variant, [*map(len, shapes)]
        flat = [*chain(*shapes)]
        places: dict[Size, int] = {}
        for place, size in enumerate(flat):
            places.setdefault(size, place)
        # A fixed size is compared with the list of them, and a formula never matches.
        self._fixed = [size if isinstance(size, int) else -1 for size in flat]
        self._sources = [
            places[size] if isinstance(size, Symbol) else len(flat) + place
            for place, size in enumerate(flat)
        ]

    def admits(self, arrays: Collection[Array]) -> bool:
        shapes = [it.shape for it in arrays]
        flat = [*chain(*shapes)]
        return (
            [*map(len, shapes)] == self._ranks
            and [*map((flat + self._fixed).__getitem__, self._sources)] == flat
            and max(flat, default=0) <= sizes.MAX_FREE_SIZE
            and max([it.nbytes for it in arrays], default=0) <= MAX_TENSOR_BYTES
        )

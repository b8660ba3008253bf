"""A compiled model."""

from __future__ import annotations

import os
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tensorkiln.api.inputs import normalised
from tensorkiln.api.variants import Variant, Variants
from tensorkiln.errors import LimitError, ShapeError, UnsupportedError
from tensorkiln.graph.interface import Interface
from tensorkiln.runtime.explanation import Explanation
from tensorkiln.tensor.dtypes import Array

_REMEMBERED_SIGNATURES = 512


class Program:
    """What `compile` gives. It may be run from several threads at once, pickled, and forked."""

    def __init__(self, variants: Variants) -> None:
        self._variants = variants
        self._checked: dict[Hashable, Variant] = {}  # signatures that have run, and on what

    def __reduce__(self) -> tuple[Any, ...]:
        return Program, (self._variants,)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{it.name!r}: {it}" for it in self.interface.inputs)
        return f"<Program of {inputs or 'no inputs'}>"

    @property
    def interface(self) -> Interface:
        """The inputs and outputs that the model declares."""
        return self._variants.interface

    def run(self, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """New arrays for the model's outputs, by name and in its order."""
        given: Mapping[str, Any] = inputs
        signature = _signature(given)
        variant = self._checked.get(signature)
        try:
            if variant is None:
                return self._check_and_run(given, signature)
            try:
                return variant.run(given)
            except ShapeError:  # sizes that depend on data may need another variant
                if variant is self._variants.default and not variant.guessed:
                    raise
            return self._check_and_run(given, signature)
        except MemoryError as error:
            raise LimitError(f"there is not enough memory for this run: {error}") from None

    def explain(self) -> Explanation:
        """The steps of a run, and what each of them covers."""
        variant = self._variants.default or next(reversed([*self._variants.others.values()]), None)
        if variant is None:
            raise UnsupportedError("this model's form depends on its inputs, so run it first")
        return variant.runner.explain()

    def save(self, path: str | os.PathLike[str], strip: bool = False) -> None:
        """Write a file for `load_program`. `strip` leaves out which nodes each step covers."""
        from tensorkiln.api.saving import save_program  # most programs are never saved

        save_program(self._variants, path, strip)

    def _check_and_run(self, inputs: Mapping[str, Any], signature: Hashable) -> dict[str, Array]:
        arrays = normalised(inputs, self.interface)
        kept = self._variants.others.keys()
        variant, outputs = self._variants.run(arrays)
        evicted = not kept <= self._variants.others.keys()
        if evicted or len(self._checked) >= _REMEMBERED_SIGNATURES:
            self._checked = {}
        untouched = all(arrays[name] is inputs[name] for name in arrays)
        if signature is not None and untouched and variant.inputs.keys() == arrays.keys():
            self._checked[signature] = variant
        return outputs


def _signature(inputs: Mapping[str, Any]) -> Hashable:
    """All that the checks of a run depend on, or None unless the inputs are plain dense arrays."""
    if type(inputs) is not dict:
        return None
    parts: list[Hashable] = []
    for name, array in inputs.items():
        if type(array) is not np.ndarray:
            return None
        flags = array.flags
        if not (flags.c_contiguous and flags.aligned):
            return None
        parts += name, array.dtype, array.shape
    return tuple(parts)

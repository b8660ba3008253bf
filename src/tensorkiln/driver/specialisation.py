"""Compiling a model again for inputs that its default variant cannot take.

That happens when inputs decide a rank or an axis, override a stored value, or differ in sizes that
the file gives one name. The model is then imported under `Assumptions` about them. These start as
weak as they can, so that one variant serves many runs, and grow by what the importer asks for.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping

from tensorkiln.driver.compiler import compile_source
from tensorkiln.driver.lru import Lru
from tensorkiln.driver.options import CompileOptions
from tensorkiln.driver.sources import GraphSource, Source
from tensorkiln.driver.variants import Variant
from tensorkiln.errors import UnsupportedError, UnsupportedSizeError
from tensorkiln.graph import Graph
from tensorkiln.graph.interface import Assumptions, Interface, Undetermined
from tensorkiln.tensor.devices import on_host
from tensorkiln.tensor.memory import Memory

MAX_VARIANTS = 16
LARGEST_DECIDING_INPUT = 4096  # elements


class Specialiser:
    """Makes and keeps the variants of one model. Two threads may at worst compile the same one.

    `shortcuts` is the caller's own table of variants, which is emptied when one is evicted.
    """

    def __init__(
        self, interface: Interface, options: CompileOptions, shortcuts: dict[Hashable, Variant]
    ) -> None:
        self._declarations = (*interface.inputs, *interface.optional)
        self._options = dataclasses.replace(options, shapes=None)  # the interface has them
        self.variants, self._shortcuts = Lru[Variant](MAX_VARIANTS), shortcuts
        self._deciding_inputs: frozenset[str] = frozenset()
        self._shapes_decide = False

    def variant_for(
        self,
        model: Source,
        arrays: Mapping[str, Memory],
        *,
        exact_shapes: bool = False,
        check_first: bool = False,
    ) -> Variant:
        """`check_first` imports for the exact shapes too, only to raise if they are invalid."""
        while True:
            assumptions = self._assumptions(arrays, exact_shapes)
            if variant := self.variants.get(assumptions.key):
                return variant
            importer = model.importer()
            assert importer is not None
            if check_first:
                trial = importer.import_with(self._assumptions(arrays, exact_shapes=True))
                if isinstance(trial, Graph):
                    trial.dismantle()
            if isinstance(graph := importer.import_with(assumptions), Graph):
                break
            self._assume_more(graph, assumptions, arrays)
        variant = compile_source(GraphSource(graph, retained=model), self._options).default
        assert variant is not None
        variant = dataclasses.replace(variant, assumptions=assumptions)
        if self.variants.put(assumptions.key, variant):
            self._shortcuts.clear()
        return variant

    def _assumptions(self, arrays: Mapping[str, Memory], exact_shapes: bool) -> Assumptions:
        deciding = self._deciding_inputs & arrays.keys()
        values = {name: on_host(arrays[name]).copy() for name in deciding}
        if exact_shapes or self._shapes_decide:
            return Assumptions(values, {name: array.shape for name, array in arrays.items()})
        given = (it for it in self._declarations if it.name in arrays)
        return Assumptions(values, {it.name: it.untied(arrays[it.name].ndim) for it in given})

    def _assume_more(
        self, needed: Undetermined, tried: Assumptions, arrays: Mapping[str, Memory]
    ) -> None:
        """From now on, specialise on what the importer needed too."""
        small = {name for name in needed.values if arrays[name].size <= LARGEST_DECIDING_INPUT}
        has_free_sizes = any(None in shape for shape in tried.shapes.values())
        if small - tried.values.keys():
            self._deciding_inputs |= small
        elif needed.shapes and has_free_sizes:
            self._shapes_decide = True
        else:
            names = ", ".join(map(repr, sorted(needed.values))) or "the inputs"
            kind = UnsupportedSizeError if needed.values - small else UnsupportedError
            raise kind(
                f"a rank or an axis depends on the elements of {names}; "
                f"only inputs of up to {LARGEST_DECIDING_INPUT} elements may decide one"
            )

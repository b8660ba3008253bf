"""What stands behind a `Program`: a model, its variants, and the one way to run them."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from tensorkiln.driver.compiler import Compilation
from tensorkiln.driver.inputs import checked_inputs, size_conflict, with_strings
from tensorkiln.driver.options import CompileOptions
from tensorkiln.driver.retention import deduplicated, spilled
from tensorkiln.driver.specialisation import Specialiser
from tensorkiln.driver.variants import Variant
from tensorkiln.errors import InputError, ShapeError
from tensorkiln.formats.container.kiln.programs import ONNX
from tensorkiln.graph import Graph
from tensorkiln.runtime.cancellation import NEVER, Cancellation
from tensorkiln.tensor.dtypes import Array, DType
from tensorkiln.tensor.memory import Memory

_MAX_CHECKED_TYPES = 512


class CompiledModel:
    """Most models only ever need their `default` variant. Others are compiled when a run does."""

    def __init__(
        self, compilation: Compilation, options: CompileOptions, file_name: str | None = None
    ) -> None:
        self.interface, self.model, self.default = compilation
        self.options, self.file_name = options, file_name
        declared = (*self.interface.inputs, *self.interface.optional)
        self._string_inputs = [it.name for it in declared if it.dtype is DType.string]
        self._checked: dict[Hashable, Variant] = {}  # by the input types that it has run on
        self._specialiser = Specialiser(self.interface, options, self._checked)

    def __setstate__(self, state: dict[str, object]) -> None:
        """The runner has copied its weights, so the model must refer to those copies."""
        vars(self).update(state)
        compiled = self.default.compiled if self.default else None
        self.model = spilled(deduplicated(self.model, compiled), compiled, self.options)

    @property
    def specialised(self) -> list[Variant]:
        """The variants other than the default, ending with the one that was used last."""
        return [variant for _, variant in self._specialiser.variants.items()]

    def run(
        self,
        inputs: Mapping[str, Any],
        cancellation: Cancellation = NEVER,
        into: Mapping[str, Array] | None = None,
        resident: bool = False,
    ) -> tuple[Variant, dict[str, Any]]:
        """Check the inputs, choose a variant and run it. Gives that variant and its outputs.

        Args:
            into: Arrays that the outputs of these names may be written to, in place of new ones.
            resident: Leaves the outputs on the device that computed them.
        """
        if self._string_inputs:
            inputs = with_strings(inputs, self._string_inputs)
        types = _input_types(inputs)
        if variant := self._checked.get(types):
            try:
                return variant, variant.run(inputs, cancellation, into, resident)
            except ShapeError:  # with other data, another variant may be the right one
                if variant is self.default and not variant.signature.guessed:
                    raise
        arrays = checked_inputs(inputs, self.interface)
        conflict = size_conflict(self.default.signature.inputs, arrays) if self.default else None
        try:
            variant = self._select(arrays, conflict)
            placed = variant.placed(arrays)
            variant, outputs = self._execute(variant, placed, cancellation, into, resident)
        except ShapeError as error:
            if conflict:
                raise InputError(f"{conflict}, and that does not work: {error}") from None
            raise
        if types is not None and all(arrays[name] is inputs[name] for name in arrays):
            self._remember(types, variant, arrays)
        return variant, outputs

    def graph_of(self, variant: Variant) -> Graph:
        """A new copy of the graph that the variant was compiled from, before any pass."""
        from tensorkiln.driver.shapes import pin_shapes  # it imports the passes

        graph: object
        if variant.assumptions and (importer := self.model.importer()):
            graph = importer.import_with(variant.assumptions)
        else:
            _, graph = pin_shapes(self.model.graph(), self.options.shapes)
        assert isinstance(graph, Graph)
        return graph

    def _select(self, arrays: Mapping[str, Memory], conflict: str | None) -> Variant:
        default = self.default
        if default and not conflict and arrays.keys() == default.signature.inputs.keys():
            return default
        if (portable := self.model.portable()) and portable.tag == ONNX:
            return self._specialiser.variant_for(self.model, arrays, check_first=bool(conflict))
        if conflict or default is None:
            raise InputError(conflict)
        return default  # the other inputs are optional ones that it does not need

    def _execute(
        self,
        variant: Variant,
        arrays: Mapping[str, Any],
        cancellation: Cancellation,
        into: Mapping[str, Array] | None,
        resident: bool,
    ) -> tuple[Variant, dict[str, Any]]:
        """A variant that guessed a branch guards that guess, and only a run can tell if it holds.

        Where it does not, the run starts again on a variant for these very shapes.
        """
        try:
            return variant, variant.run(arrays, cancellation, into, resident)
        except ShapeError:
            if not variant.signature.guessed:
                raise
        variant = self._specialiser.variant_for(self.model, arrays, exact_shapes=True)
        return variant, variant.run(arrays, cancellation, into, resident)

    def _remember(self, types: Hashable, variant: Variant, arrays: Mapping[str, Memory]) -> None:
        if len(self._checked) >= _MAX_CHECKED_TYPES:
            self._checked.clear()
        if variant.signature.inputs.keys() == arrays.keys():  # no input's value was compiled in
            self._checked[types] = variant


def _input_types(inputs: Mapping[str, Any]) -> Hashable:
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

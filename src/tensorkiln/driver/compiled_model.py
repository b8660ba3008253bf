"""What stands behind a `Program`: a model, its variants, and the one way to run them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeAlias

from tensorkiln.driver.compiler import Compilation, compile_source
from tensorkiln.driver.containers import assembled
from tensorkiln.driver.inputs import (
    checked_inputs,
    require_overwritable,
    size_conflict,
    with_strings,
)
from tensorkiln.driver.options import CompileOptions
from tensorkiln.driver.retention import deduplicated, spilled
from tensorkiln.driver.shortcuts import Shortcuts, Types, input_types
from tensorkiln.driver.sources import RetainedModel
from tensorkiln.driver.specialisation import Findings, Specialiser
from tensorkiln.driver.variants import Variant
from tensorkiln.errors import InputError, LimitError, OptionError, ShapeError, UnsupportedError
from tensorkiln.graph import Graph, guards
from tensorkiln.graph.draws import Draws
from tensorkiln.runtime.cancellation import NEVER, Cancellation, Watch
from tensorkiln.tensor.devices import on_host
from tensorkiln.tensor.dtypes import Array, DType
from tensorkiln.tensor.memory import Memory

MAX_WRONG_GUESSES = 32  # in one run


_Run: TypeAlias = Callable[[Variant, Mapping[str, Any]], dict[str, Any]]


class CompiledModel:
    """Most models only ever need their `default` variant. Others are compiled when a run does."""

    def __init__(
        self, compilation: Compilation, options: CompileOptions, file_name: str | None = None
    ) -> None:
        self.interface, self.model, self.default, self._digest = compilation
        self.options, self.file_name = options, file_name
        declared = (*self.interface.inputs, *self.interface.optional)
        self._string_inputs = [
            it.name for it in declared if it.dtype is DType.string and not it.is_container
        ]
        self._output_names = tuple(dict.fromkeys(it.name for it in self.interface.outputs))
        self._aliased = [name for _, name in options.aliases]
        if unknown := {*self._aliased} - {it.name for it in declared if not it.is_container}:
            raise OptionError(f"there is no input {min(unknown)!r} for an output to overwrite")
        self._shortcuts = Shortcuts()
        self._specialiser = Specialiser(compilation, options, self._shortcuts.variants)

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
        outputs: tuple[str, ...] | None = None,
        as_parts: bool = False,
    ) -> tuple[Variant, dict[str, Any]]:
        """Check the inputs, choose a variant and run it. Gives that variant and its outputs.

        An output of `options.aliases` is always computed, and is given in its input's own array.
        That must be dense and writable, and must not overlap another input. A run that fails may
        leave it half written; `driver.donation` keeps track of that.

        Args:
            into: Arrays that the outputs of these names may be written to, in place of new ones.
            resident: Leaves the outputs on the device that computed them.
            outputs: The names of those to compute, of the model's. The others' entries are junk.
            as_parts: Gives the graph's own tensors, in place of sequences and maps.
        """
        if self._string_inputs:
            inputs = with_strings(inputs, self._string_inputs)
        if self._aliased and not isinstance(cancellation, Watch):
            cancellation = Watch(cancellation)
        types, results = input_types(inputs), None
        if variant := self._shortcuts.variants.get(types) or self._shortcuts.resized(types, inputs):
            try:
                results = variant.run(inputs, cancellation, into, resident, outputs)
            except ShapeError as error:  # with other data, another variant may be the right one
                is_certain = variant is self.default and not variant.signature.guessed
                if cancellation.has_overwritten or (is_certain and not guards.wrong_guess(error)):
                    raise
        if variant is None or results is None:
            run = partial(
                Variant.run,
                cancellation=cancellation,
                into=into,
                resident=resident,
                outputs=outputs,
            )
            variant, results = self._check_and_run(inputs, types, run, cancellation)
        if variant.signature.outputs == self._output_names or as_parts:
            return variant, results
        return variant, assembled(outputs or self._output_names, results)

    def with_aliases(self, aliases: tuple[tuple[str, str], ...]) -> CompiledModel:
        """The same model, compiled to write these outputs over these inputs."""
        options = dataclasses.replace(self.options, aliases=aliases)
        compilation = compile_source(RetainedModel(self.model, self._digest), options)
        return CompiledModel(compilation, options, self.file_name)

    def with_copies(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        """For a caller who donates nothing: these inputs, with copies of the aliased ones."""
        if not self._aliased:
            return inputs
        arrays = checked_inputs(inputs, self.interface)
        return {
            **inputs,
            **{it: on_host(arrays[it]).copy() for it in self._aliased if it in arrays},
        }

    def _check_and_run(
        self, inputs: Mapping[str, Any], types: Types | None, run: _Run, watch: Cancellation
    ) -> tuple[Variant, dict[str, Any]]:
        arrays = checked_inputs(inputs, self.interface)
        conflict = size_conflict(self.default.signature.inputs, arrays) if self.default else None
        draws = Draws()
        try:
            variant = self._select(arrays, conflict)
            placed = variant.placed(arrays)
            require_overwritable(self._aliased, inputs, placed)
            variant, results = self._execute(variant, placed, run, draws, watch)
        except ShapeError as error:
            if conflict:
                raise InputError(f"{conflict}, and that does not work: {error}") from None
            raise
        is_as_given = all(arrays[name] is inputs.get(name) for name in arrays)
        is_general = variant.signature.inputs.keys() == arrays.keys()  # no value was compiled in
        # A shortcut would not keep the seeds.
        if types is not None and is_as_given and is_general and not draws.seeds:
            self._shortcuts.remember(types, variant, is_default=variant is self.default)
        return variant, results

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
        if self.model.can_be_specialised():
            return self._specialiser.variant_for(
                self.model, arrays, Findings(), check_first=bool(conflict)
            )
        if conflict or default is None:
            raise InputError(conflict)
        return default  # the other inputs are optional ones that it does not need

    def _execute(
        self,
        variant: Variant,
        arrays: Mapping[str, Any],
        run: _Run,
        draws: Draws,
        watch: Cancellation,
    ) -> tuple[Variant, dict[str, Any]]:
        """Only a run can tell if a variant's guesses hold. Where one fails, the run starts again.

        A wrong guess of a rank may make another guard fail before its own does. The variant for
        these very shapes has no such guards.
        """
        findings = Findings()
        for _ in range(MAX_WRONG_GUESSES + 1):
            try:
                with draws.attempt() if variant.signature.guessed else nullcontext():
                    return variant, run(variant, arrays)
            except ShapeError as error:
                if watch.has_overwritten or not self.model.can_be_specialised():
                    raise
                if wrong := guards.wrong_guess(error):
                    if wrong[0] in findings.varying:
                        message = f"{error}, and it changes as the run goes on"
                        raise UnsupportedError(message) from None
                    findings = findings.with_outcome(*wrong)
                elif variant.signature.guessed and not findings.exact_shapes:
                    findings = Findings(exact_shapes=True)  # its guesses have other names
                else:
                    raise
            variant = self._specialiser.variant_for(self.model, arrays, findings)
        raise LimitError(f"a run found over {MAX_WRONG_GUESSES} ranks or axes other than guessed")

"""The compiled forms of one model.

Most models have one. Another is imported and compiled when the inputs of a run decide a rank or
an axis, override a stored value, or differ in sizes that the file gives one name.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass

from tensorkiln.backends.cpu.runner import NativeRunner
from tensorkiln.driver.cache import Entry, is_cached
from tensorkiln.driver.inputs import disagreement
from tensorkiln.driver.options import Recipe, no_progress
from tensorkiln.driver.retention import sharing_weights, spilled
from tensorkiln.driver.sources import Model
from tensorkiln.errors import InputError, ShapeError, UnsupportedError, UnsupportedSizeError
from tensorkiln.formats.container.kiln.programs import Compiled, Signature
from tensorkiln.formats.sources import ModelSource
from tensorkiln.graph import Graph, TensorType
from tensorkiln.graph.interface import Assumptions, Interface, Template, Undetermined
from tensorkiln.runtime.cancellation import Cancellation
from tensorkiln.runtime.protocol import DeviceRunner, Progress, Runner
from tensorkiln.tensor.devices import on_host
from tensorkiln.tensor.dtypes import Array
from tensorkiln.tensor.memory import Memory, device_of

MAX_VARIANTS = 16
LARGEST_DECIDING_INPUT = 4096  # elements


@dataclass(frozen=True)
class Variant:
    """`inputs` are those that the runner takes; any others were compiled in."""

    runner: Runner
    inputs: Mapping[str, TensorType]
    outputs: tuple[str, ...]
    guessed: bool
    assumptions: Assumptions | None = None  # of its import, unless it is the default

    @staticmethod
    def build(
        graph: Graph, recipe: Recipe, progress: Progress = no_progress, use_cache: bool = True
    ) -> Variant:
        """The graph is used up. The cache knows it by its content."""
        template, interface = Template.of(graph), Interface.of(graph)
        inputs, outputs = {x.name: x.type for x in graph.inputs}, tuple(graph.output_names)
        signature = Signature(inputs, outputs, template is not None and template.guessed)
        entry = Entry.of_graph(graph, recipe) if use_cache and is_cached(recipe) else None
        if entry and (hit := entry.read()):
            graph.dismantle()
            return Variant.linked(Compiled(signature, hit.compiled.code), recipe)
        variant = Variant(recipe.build(graph, progress), *signature)
        if entry and variant.compiled:
            entry.write(interface, variant.compiled, model=None)
        return variant

    @staticmethod
    def linked(compiled: Compiled, recipe: Recipe) -> Variant:
        return Variant(NativeRunner(compiled.code, recipe.options), *compiled.signature)

    @property
    def compiled(self) -> Compiled | None:
        """What a file can hold of it."""
        if not isinstance(self.runner, NativeRunner):
            return None
        return Compiled(Signature(self.inputs, self.outputs, self.guessed), self.runner.code)

    def run(self, arrays: Mapping[str, Array], cancellation: Cancellation) -> dict[str, Array]:
        results = self.runner.run([arrays[name] for name in self.inputs], cancellation)
        return dict(zip(self.outputs, results, strict=True))

    def run_anywhere(
        self, arrays: Mapping[str, Memory], cancellation: Cancellation, resident: bool
    ) -> dict[str, Memory]:
        """Inputs may be on any device. If `resident`, outputs stay on the runner's own."""
        runner = self.runner
        if not isinstance(runner, DeviceRunner):
            return {**self.run({name: on_host(arrays[name]) for name in self.inputs}, cancellation)}
        inputs = [arrays[name] for name in self.inputs]
        near = [it if device_of(it) is runner.device else on_host(it) for it in inputs]
        results = runner.run_on_device(near, cancellation, resident)
        return dict(zip(self.outputs, results, strict=True))


class Variants:
    """The default variant, and the others that were used last.

    State is replaced, never edited, so threads and forks need no lock. At worst two threads
    compile the same variant.
    """

    def __init__(
        self,
        interface: Interface,
        model: Model | Callable[[], Model],
        recipe: Recipe,
        default: Variant | None,
    ) -> None:
        self.interface, self._model, self.recipe, self.default = interface, model, recipe, default
        self.file_name: str | None = None
        self.others: Mapping[Hashable, Variant] = {}
        self._deciding_inputs: frozenset[str] = frozenset()
        self._shapes_decide = False

    @property
    def model(self) -> Model:
        """One that lies in the cache is read when it is first needed."""
        model = self._model
        if not isinstance(model, Model):
            self._model = model = model()
        return model

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_model": self.model}

    def __setstate__(self, state: dict[str, object]) -> None:
        """The runner has copied its weights, and the model must not keep the old ones alive."""
        vars(self).update(state)
        compiled = self.default.compiled if self.default else None
        self._model = spilled(sharing_weights(self.model, compiled), compiled, self.recipe)

    def run(
        self, arrays: Mapping[str, Memory], cancellation: Cancellation
    ) -> tuple[Variant, dict[str, Array]]:
        """The outputs, and the variant that gave them."""
        variant, outputs = self.run_anywhere(arrays, cancellation, resident=False)
        return variant, {name: on_host(array) for name, array in outputs.items()}

    def run_anywhere(
        self, arrays: Mapping[str, Memory], cancellation: Cancellation, resident: bool
    ) -> tuple[Variant, dict[str, Memory]]:
        """If `resident`, the outputs stay on the device that made them."""
        default = self.default
        conflict = default and disagreement(default.inputs, arrays)
        if default and not conflict and arrays.keys() == default.inputs.keys():
            return self._run_or_pin(default, arrays, cancellation, resident)
        if not isinstance(self.model, ModelSource):
            if conflict or default is None:
                raise InputError(conflict)
            return self._run_or_pin(default, arrays, cancellation, resident)  # some are unneeded
        try:
            variant = self._specialised(arrays, doubtful=bool(conflict))
            return self._run_or_pin(variant, arrays, cancellation, resident)
        except ShapeError as error:
            if conflict:
                raise InputError(f"{conflict}, and that does not work: {error}") from None
            raise

    def _run_or_pin(
        self,
        variant: Variant,
        arrays: Mapping[str, Memory],
        cancellation: Cancellation,
        resident: bool,
    ) -> tuple[Variant, dict[str, Memory]]:
        try:
            return variant, variant.run_anywhere(arrays, cancellation, resident)
        except ShapeError:
            if not variant.guessed:
                raise
        pinned = self._specialised(arrays, pinned=True)
        return pinned, pinned.run_anywhere(arrays, cancellation, resident)

    def _specialised(
        self, arrays: Mapping[str, Memory], pinned: bool = False, doubtful: bool = False
    ) -> Variant:
        """Shapes that are `doubtful` must pass an import before a compile is spent on them."""
        assert isinstance(self.model, ModelSource)
        while True:
            assumptions = self._assumptions(arrays, pinned)
            key = assumptions.key
            if key in (others := self.others):
                return self._keep(key, others[key])
            try:
                if doubtful:
                    self.model.instantiate(self._assumptions(arrays, pinned=True)).dismantle()
                graph = self.model.instantiate(assumptions)
            except Undetermined as lack:
                self._learn(lack, assumptions, arrays)
            else:
                variant = Variant.build(graph, self.recipe)
                return self._keep(key, dataclasses.replace(variant, assumptions=assumptions))

    def _assumptions(self, arrays: Mapping[str, Memory], pinned: bool) -> Assumptions:
        deciding = self._deciding_inputs & arrays.keys()
        values = {name: on_host(arrays[name]).copy() for name in deciding}
        if pinned or self._shapes_decide:
            return Assumptions(values, {name: array.shape for name, array in arrays.items()})
        declarations = (*self.interface.inputs, *self.interface.optional)
        shapes = {
            it.name: it.untied(arrays[it.name].ndim) for it in declarations if it.name in arrays
        }
        return Assumptions(values, shapes)

    def _learn(self, lack: Undetermined, tried: Assumptions, arrays: Mapping[str, Memory]) -> None:
        """Assume more from now on, or give up."""
        small = {name for name in lack.values if arrays[name].size <= LARGEST_DECIDING_INPUT}
        free = any(None in shape for shape in tried.shapes.values())
        if small - tried.values.keys():
            self._deciding_inputs |= small
        elif lack.shapes and free:
            self._shapes_decide = True
        else:
            names = ", ".join(map(repr, sorted(lack.values))) or "the inputs"
            kind = UnsupportedSizeError if lack.values - small else UnsupportedError
            raise kind(
                f"a rank or an axis depends on the elements of {names}; "
                f"only inputs of up to {LARGEST_DECIDING_INPUT} elements may decide one"
            ) from None

    def _keep(self, key: Hashable, variant: Variant) -> Variant:
        older = [(other, kept) for other, kept in self.others.items() if other != key]
        self.others = dict([*older, (key, variant)][-MAX_VARIANTS:])
        return variant

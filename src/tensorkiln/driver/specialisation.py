"""Compiling a model again for inputs that its default variant cannot take.

That happens when inputs decide a rank or an axis, override a stored value, or differ in sizes that
the file gives one name. The model is then imported under `Assumptions` about them. These start as
weak as they can, so that one variant serves many runs, and grow by what the importer asks for.
The cache recalls those requests too, so a process that finds its variants there imports nothing.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import NamedTuple

import xxhash

from tensorkiln.driver.cache import Entry
from tensorkiln.driver.compiler import Compilation
from tensorkiln.driver.lru import Lru
from tensorkiln.driver.options import CompileOptions
from tensorkiln.driver.sources import Source
from tensorkiln.driver.variants import Variant
from tensorkiln.errors import UnsupportedError, UnsupportedSizeError
from tensorkiln.garbage import fewer_collections
from tensorkiln.graph import Graph
from tensorkiln.graph.interface import Assumptions, DeclaredShape, Interface, Undetermined
from tensorkiln.graph.parts import LAYOUT, part
from tensorkiln.tensor.devices import on_host
from tensorkiln.tensor.memory import Memory

MAX_VARIANTS = 16
LARGEST_DECIDING_INPUT = 4096  # elements


class Findings(NamedTuple):
    """What the failed attempts at one run have shown. See `Assumptions`."""

    outcomes: Mapping[str, int] = {}
    varying: frozenset[str] = frozenset()
    exact_shapes: bool = False

    def with_outcome(self, name: str, outcome: int) -> Findings:
        varying = self.varying | ({name} & self.outcomes.keys())
        return self._replace(outcomes={**self.outcomes, name: outcome}, varying=varying)


class _Specialisation(Source):
    """A model under assumptions. The cache knows it without importing it."""

    retained: Source

    def __init__(
        self, model: Source, digest: Callable[[], bytes | None], assumptions: Assumptions
    ) -> None:
        self.retained, self._model_digest, self._assumptions = model, digest, assumptions

    def digest(self) -> bytes | None:
        digest = self._model_digest()
        return digest and xxhash.xxh3_128_digest(digest + ascii(self._assumptions.key).encode())

    def imported(self) -> Graph | Undetermined:
        importer = self.retained.importer()
        assert importer is not None
        return importer.import_with(self._assumptions)

    def graph(self) -> Graph:
        graph = self.imported()
        assert isinstance(graph, Graph)
        return graph


class Specialiser:
    """Makes and keeps the variants of one model. Two threads may at worst compile the same one.

    `shortcuts` is the caller's own table of variants, which is emptied when one is evicted.
    """

    def __init__(
        self, compilation: Compilation, options: CompileOptions, shortcuts: dict[Hashable, Variant]
    ) -> None:
        interface, self._digest = compilation.interface, compilation.digest
        self._declarations = {it.name: it for it in (*interface.inputs, *interface.optional)}
        self._options = dataclasses.replace(options, shapes=None)  # the interface has them
        self.variants, self._shortcuts = Lru[Variant](MAX_VARIANTS), shortcuts
        self._deciding_inputs: frozenset[str] = frozenset()
        self._shapes_decide = False

    def variant_for(
        self,
        model: Source,
        arrays: Mapping[str, Memory],
        findings: Findings,
        *,
        check_first: bool = False,
    ) -> Variant:
        """`check_first` precedes a compile by an import for the exact shapes, which may raise."""
        specialisation = partial(_Specialisation, model, partial(self._digest_of, model))
        while True:
            assumptions = self._assumptions(arrays, findings)
            if variant := self.variants.get(assumptions.key):
                return variant
            exact = self._assumptions(arrays, findings._replace(exact_shapes=True))
            trial = specialisation(exact) if check_first else None
            if isinstance(found := self._compile(specialisation(assumptions), trial), Variant):
                break
            self._assume_more(found, assumptions, arrays)
        as_guessed = assumptions._replace(outcomes=found.signature.outcomes)
        variant = dataclasses.replace(found, assumptions=as_guessed)
        if self.variants.put(assumptions.key, variant):
            self._shortcuts.clear()
        return variant

    @fewer_collections()
    def _compile(
        self, source: _Specialisation, trial: _Specialisation | None
    ) -> Variant | Undetermined:
        entry = Entry.of(source, self._options)
        if entry and (hit := entry.read()):
            if hit.compiled:
                return Variant.linked(hit.compiled, self._options)
            if hit.needs:
                return hit.needs
        from tensorkiln.driver.pipeline import compile_graph  # a warm start does without it

        if trial and isinstance(graph := trial.imported(), Graph):
            graph.dismantle()
        if isinstance(graph := source.imported(), Undetermined):
            if entry:
                entry.write(Interface((), ()), None, None, needs=graph)
            return graph
        variant = compile_graph(graph, self._options)
        if entry:
            entry.write(Interface((), ()), variant.compiled, None)
        return variant

    def _digest_of(self, model: Source) -> bytes | None:
        self._digest = self._digest or model.digest()
        return self._digest

    def _assumptions(self, arrays: Mapping[str, Memory], findings: Findings) -> Assumptions:
        deciding = self._deciding_inputs & arrays.keys()
        values = {name: on_host(arrays[name]).copy() for name in deciding}
        example = {name: array.shape for name, array in arrays.items()}
        is_exact = findings.exact_shapes or self._shapes_decide
        shapes = {name: it if is_exact else self._untied(name, it) for name, it in example.items()}
        return Assumptions(values, shapes, findings.outcomes, findings.varying, example)

    def _untied(self, name: str, shape: tuple[int, ...]) -> DeclaredShape:
        if name in self._declarations:
            return self._declarations[name].untied(len(shape))
        is_layout = name.endswith(part("", LAYOUT))  # whose width gives the items' rank
        return (None, shape[1]) if is_layout else (None,) * len(shape)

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

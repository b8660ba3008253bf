"""Compiling a program's model once more, to watch how that goes.

A program keeps nothing of its compile, and one from the cache or a file never had one. But the
compiler is deterministic, so doing it again shows just what was done.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from tensorkiln.backends.cpu.backend import CpuBackend
from tensorkiln.backends.cpu.runner import NativeRunner
from tensorkiln.driver.build import prepared
from tensorkiln.driver.options import Recipe
from tensorkiln.driver.sources import graph_of
from tensorkiln.driver.variants import Variant, Variants
from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.sources import ModelSource
from tensorkiln.graph import Graph


class PassRun(NamedTuple):
    """One run of a pass, after which the graph and those in it had so many `nodes`."""

    number: int
    stage: str
    name: str
    edited: bool
    nodes: int

    def __str__(self) -> str:
        return f"{self.stage}/{self.name}"


def run_passes(
    graph: Graph, recipe: Recipe, after: Callable[[PassRun, Graph], None] | None = None
) -> list[PassRun]:
    """Bring a graph into the form that the recipe's back end takes."""
    runs: list[PassRun] = []
    revisions = [graph.revision]

    def note(stage: str, name: str, _: Graph) -> None:
        revisions.append(graph.revision)
        nodes = sum(map(len, graph.walk()))
        runs.append(PassRun(len(runs), stage, name, revisions[-1] != revisions[-2], nodes))
        if after:
            after(runs[-1], graph)

    _, engine = recipe.compiler()
    engine.add_callbacks(after=note)
    engine.run(graph)
    return runs


@dataclass(frozen=True)
class Replay:
    variants: Variants
    variant: Variant

    @property
    def recipe(self) -> Recipe:
        return self.variants.recipe

    def graph(self) -> Graph:
        """A new one, as it was before any pass."""
        model = self.variants.model
        if self.variant.assumptions is not None:
            assert isinstance(model, ModelSource)
            return model.instantiate(self.variant.assumptions)
        _, graph = prepared(graph_of(model), self.recipe)
        assert graph is not None
        return graph

    def finished_graph(self) -> Graph:
        graph = self.graph()
        run_passes(graph, self.recipe)
        return graph

    def cpu_backend(self, purpose: str) -> CpuBackend:
        if not isinstance(self.variant.runner, NativeRunner):
            raise UnsupportedError(
                f"{purpose} needs the cpu back end, but this program is for {self.recipe.backend}"
            )
        return CpuBackend(self.variant.runner.code.target)

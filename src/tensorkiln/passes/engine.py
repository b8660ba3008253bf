"""Named stages of passes. A pass is a function that edits a graph in place."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self, TypeAlias

from tensorkiln.errors import Error, OptionError, PassError
from tensorkiln.graph import Graph
from tensorkiln.graph.provenance import Provenance

MAX_ROUNDS = 10

Pass: TypeAlias = Callable[[Graph], None]
Callback: TypeAlias = Callable[[str, str, Graph], None]


@dataclass
class Stage:
    name: str
    repeats: bool
    passes: dict[str, Pass] = field(default_factory=dict)


class Engine:
    """Runs stages in order, and each pass on every nested graph, innermost first.

    A stage that repeats runs until a round edits nothing, or `MAX_ROUNDS` times. Such stages
    skip a pass on a graph in which it found nothing to do, until that graph is edited.
    """

    def __init__(self) -> None:
        self._stages: list[Stage] = []
        self._before: list[Callback] = []
        self._after: list[Callback] = []

    @property
    def stages(self) -> dict[str, list[str]]:
        """The names of each stage's passes."""
        return {stage.name: list(stage.passes) for stage in self._stages}

    def add_stage(self, name: str, *, after: str | None = None, repeats: bool = False) -> None:
        """Add a stage after another, or last."""
        if name in self.stages:
            raise OptionError(f"there is already a stage named {name!r}")
        position = len(self._stages) if after is None else self._position(after) + 1
        self._stages.insert(position, Stage(name, repeats))

    def remove_stage(self, name: str) -> None:
        del self._stages[self._position(name)]

    def add_pass(self, stage: str, function: Pass, name: str | None = None) -> None:
        passes = self._stages[self._position(stage)].passes
        name = name or getattr(function, "__name__", type(function).__name__)
        if name in passes:
            raise OptionError(f"stage {stage!r} already has a pass named {name!r}")
        passes[name] = function

    def pass_named(self, stage: str, name: str) -> Pass:
        return self._stages[self._position(stage)].passes[name]

    def add_callbacks(self, before: Callback | None = None, after: Callback | None = None) -> None:
        """Each is called with the stage's name, the pass's name and the outermost graph."""
        self._before += [before] if before else []
        self._after += [after] if after else []

    def copy(self) -> Self:
        clone = copy.copy(self)
        clone._stages = [Stage(it.name, it.repeats, dict(it.passes)) for it in self._stages]
        clone._before, clone._after = list(self._before), list(self._after)
        return clone

    def run(self, graph: Graph) -> None:
        for part in graph.walk():
            part.meta.set(Provenance(node.origin for node in part))
        settled: dict[tuple[int, Graph], int] = {}
        for stage in self._stages:
            idle: set[str] = set()  # passes that have run since the last edit
            for name in list(stage.passes) * (MAX_ROUNDS if stage.repeats else 1):
                if name in idle:
                    break
                edited = self._run_pass(stage, name, graph, settled if stage.repeats else {})
                idle = set() if edited else idle | {name}

    def _run_pass(
        self, stage: Stage, name: str, graph: Graph, settled: dict[tuple[int, Graph], int]
    ) -> bool:
        """`settled` maps a pass's id and a graph to the revision that the pass last started on."""
        for callback in self._before:
            callback(stage.name, name, graph)
        edited, function = False, stage.passes[name]
        for part in reversed(graph.walk()):
            edits, revision = part.edits, part.revision
            if settled.get((id(function), part)) == revision:
                continue
            try:
                function(part)
            except (Error, MemoryError):
                raise
            except Exception as error:
                message = f"pass {name!r} of stage {stage.name!r} failed: {error!r}"
                raise PassError(message) from error
            edited |= part.edits != edits
            settled[id(function), part] = revision
        for callback in self._after:
            callback(stage.name, name, graph)
        return edited

    def _position(self, name: str) -> int:
        names = list(self.stages)
        if name not in names:
            raise OptionError(f"there is no stage named {name!r}; there are {', '.join(names)}")
        return names.index(name)

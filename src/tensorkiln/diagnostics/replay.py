"""Compiling a program's model again, to show its passes, its declined fusions and its code.

A program keeps nothing of its compile, and one from the cache or a file never had one. But the
compiler is deterministic, so doing it again shows just what was done.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from numbers import Integral
from typing import NamedTuple

from tensorkiln.backends.cpu.backend import CpuBackend
from tensorkiln.backends.cpu.llvm import Module
from tensorkiln.backends.cpu.system import toolchain
from tensorkiln.driver.compiled_model import CompiledModel
from tensorkiln.driver.options import CompileOptions, no_progress
from tensorkiln.driver.pipeline import backend_and_engine
from tensorkiln.driver.variants import Variant
from tensorkiln.errors import OptionError, UnsupportedError
from tensorkiln.graph import Graph, Origin
from tensorkiln.graph.printer import printable
from tensorkiln.passes.donation import update_in_place
from tensorkiln.passes.rewriter import refusals
from tensorkiln.schedule import Schedule, schedule
from tensorkiln.schedule.kernels import Kernel, compute_steps


class Decision(NamedTuple):
    """A declined optimisation. `what` is "fusion", of a `step`, or the name of a rewrite."""

    what: str
    origin: Origin
    reason: str
    step: int | None = None

    def __str__(self) -> str:
        if self.step is None:
            return printable(f"{self.origin} is not rewritten by {self.what}: {self.reason}")
        return printable(f"step {self.step} ends with {self.origin}: {self.reason}")


class PassRun(NamedTuple):
    """One run of a pass. `nodes` counts those that it left, in sub-graphs too."""

    number: int
    stage: str
    name: str
    edited: bool
    nodes: int

    def __str__(self) -> str:
        return f"{self.stage}/{self.name}"


def run_passes(
    graph: Graph, options: CompileOptions, after: Callable[[PassRun, Graph], None] | None = None
) -> list[PassRun]:
    """Bring a graph into the form that the chosen back end takes."""
    update_in_place(graph, options.aliases)
    runs: list[PassRun] = []
    revisions = [graph.revision]

    def note(stage: str, name: str, _: Graph) -> None:
        revisions.append(graph.revision)
        nodes = sum(map(len, graph.walk()))
        runs.append(PassRun(len(runs), stage, name, revisions[-1] != revisions[-2], nodes))
        if after:
            after(runs[-1], graph)

    _, engine = backend_and_engine(options)
    engine.add_callbacks(after=note)
    engine.run(graph)
    return runs


class Replay:
    """Each method compiles the variant again, as far as it needs to."""

    def __init__(self, program: CompiledModel, variant: Variant) -> None:
        self._program, self._variant, self._options = program, variant, program.options

    def original_graph(self) -> Graph:
        return self._program.graph_of(self._variant)

    def finished_graph(self) -> Graph:
        graph = self.original_graph()
        run_passes(graph, self._options)
        return graph

    def schedule(self, finished: Graph) -> Schedule:
        compiled = self._variant.compiled
        return schedule(finished, aliases=compiled.code.executable.aliases if compiled else None)

    def cpu_backend(self, purpose: str) -> CpuBackend:
        if (compiled := self._variant.compiled) is None:
            raise UnsupportedError(
                f"{purpose} needs the cpu back end, but this program is for {self._options.backend}"
            )
        return CpuBackend(compiled.code.target)

    def passes(self) -> list[PassRun]:
        return run_passes(self.original_graph(), self._options)

    def graph(self, after: str | int | None) -> Graph:
        if after is None:
            return self.finished_graph()
        stages: dict[str, Graph] = {}

        def keep(run: PassRun, graph: Graph) -> None:
            is_meant = after in (run.number, run.stage, run.name, str(run))
            if is_meant and (not stages or run.stage in stages):
                stages[run.stage] = graph.copy()

        runs = run_passes(self.original_graph(), self._options, keep)
        if not stages:
            known = dict.fromkeys(name for run in runs for name in (run.stage, run.name))
            raise OptionError(
                f"there is no stage or pass {after!r}; there are {', '.join(known)}, "
                f"and the numbers 0 to {len(runs) - 1}"
            )
        return next(iter(stages.values()))

    def declined(self) -> list[Decision]:
        self.cpu_backend("telling why a fusion was declined")
        graph = self.finished_graph()
        rewrites = [Decision(it.rule, it.origin, it.reason) for it in refusals(graph)]
        fusions = [
            Decision("fusion", step.origins[0], step.unfused, number)
            for number, step in enumerate(compute_steps(self.schedule(graph)))
            if isinstance(step, Kernel)
        ]
        return [*fusions, *dict.fromkeys(rewrites)]

    def llvm_ir(self, step: int) -> str:
        return toolchain.optimised_ir(self._kernel(step))

    def assembly(self, step: int) -> str:
        return toolchain.assembly(self._kernel(step))

    def _kernel(self, step: int) -> Module:
        module, functions = self._code
        if not isinstance(step, Integral) or not 0 <= int(step) < len(functions):
            raise OptionError(f"there is no step {step!r}; the {len(functions)} steps count from 0")
        if (function := functions[step]) is None:
            raise OptionError(f"step {step} runs in NumPy, so it has no code of its own")
        return module.only(function)

    @cached_property
    def _code(self) -> tuple[Module, list[str | None]]:
        """All the kernels, and the name of each step's."""
        backend = self.cpu_backend("showing a kernel's code")
        plan = self.schedule(self.finished_graph())
        module, launches = backend.write_kernels(plan, no_progress)
        steps = compute_steps(plan)
        return module, [launches[it].function if isinstance(it, Kernel) else None for it in steps]

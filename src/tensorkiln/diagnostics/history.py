"""How the compiler came to a program: its passes, what it declined, and its kernels' code."""

from __future__ import annotations

from functools import cached_property
from numbers import Integral
from typing import NamedTuple

from tensorkiln.backends.cpu.llvm import Module
from tensorkiln.backends.cpu.system import toolchain
from tensorkiln.diagnostics.replay import PassRun, Replay, run_passes
from tensorkiln.driver.options import no_progress
from tensorkiln.errors import OptionError
from tensorkiln.graph import Graph, Origin
from tensorkiln.graph.printer import printable
from tensorkiln.passes.rewriter import refusals
from tensorkiln.schedule import schedule
from tensorkiln.schedule.kernels import Kernel, compute_steps


class Decision(NamedTuple):
    """What was not done to a node: "fusion", for a `step`, or the rewrite of that name."""

    what: str
    origin: Origin
    reason: str
    step: int | None = None

    def __str__(self) -> str:
        if self.step is None:
            return printable(f"{self.origin} is not rewritten by {self.what}: {self.reason}")
        return printable(f"step {self.step} ends with {self.origin}: {self.reason}")


class History:
    def __init__(self, replay: Replay) -> None:
        self._replay = replay

    def passes(self) -> list[PassRun]:
        return run_passes(self._replay.graph(), self._replay.recipe)

    def graph(self, after: str | int | None) -> Graph:
        if after is None:
            return self._replay.finished_graph()
        stages: dict[str, Graph] = {}

        def keep(run: PassRun, graph: Graph) -> None:
            is_meant = after in (run.number, run.stage, run.name, str(run))
            if is_meant and (not stages or run.stage in stages):
                stages[run.stage] = graph.copy()

        runs = run_passes(self._replay.graph(), self._replay.recipe, keep)
        if not stages:
            known = dict.fromkeys(name for run in runs for name in (run.stage, run.name))
            raise OptionError(
                f"there is no stage or pass {after!r}; there are {', '.join(known)}, "
                f"and the numbers 0 to {len(runs) - 1}"
            )
        return next(iter(stages.values()))

    def declined(self) -> list[Decision]:
        self._replay.cpu_backend("telling why a fusion was declined")
        graph = self._replay.finished_graph()
        rewrites = [Decision(it.rule, it.origin, it.reason) for it in refusals(graph)]
        fusions = [
            Decision("fusion", step.origins[0], step.unfused, number)
            for number, step in enumerate(compute_steps(schedule(graph)))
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
        backend = self._replay.cpu_backend("showing a kernel's code")
        plan = schedule(self._replay.finished_graph())
        module, launches = backend.write_kernels(plan, no_progress)
        steps = compute_steps(plan)
        return module, [launches[it].function if isinstance(it, Kernel) else None for it in steps]

"""Where a run's time goes."""

from __future__ import annotations

import html
import sys
from collections.abc import Mapping

from tensorkiln.backends.cpu.profiler import Subject, measure
from tensorkiln.diagnostics import report
from tensorkiln.diagnostics.example_inputs import run_on_example
from tensorkiln.diagnostics.replay import Replay, run_passes
from tensorkiln.diagnostics.report.kernel_graph import KernelGraph
from tensorkiln.driver.compiled_model import CompiledModel
from tensorkiln.driver.options import checked_progress, require_amount, whole_number
from tensorkiln.runtime.measurements import Measurements, TimedStep
from tensorkiln.runtime.protocol import Progress


def profile(
    program: CompiledModel,
    inputs: Mapping[str, object],
    sizes: Mapping[str, int] | None,
    seconds: float,
    progress: Progress | None,
) -> Profile:
    require_amount("seconds", seconds)
    progress = checked_progress(progress)
    progress("running", 0, 1)
    example = run_on_example(
        program.interface,
        program.model.graph,
        inputs,
        sizes,
        lambda arrays: program.run(program.with_copies(arrays)),
    )
    variant, _ = example.result
    operands = [*map(program.with_copies(example.inputs).__getitem__, variant.signature.inputs)]
    replay = Replay(program, variant)
    backend = replay.cpu_backend("timing each kernel")
    progress("compiling with probes", 0, 1)
    original = replay.original_graph()
    finished = original.copy()
    run_passes(finished, program.options)
    plan = replay.schedule(finished)
    kernel_graph = KernelGraph(original, plan, plan.sizes_for(operands))
    name = program.file_name or original.name or "model"
    original.dismantle()
    finished.dismantle()
    subject = Subject(plan, variant.runner, operands, name, example.types, example.made_up)
    return Profile(measure(subject, backend, program.options, seconds, progress), kernel_graph)


class Profile:
    """What `Program.profile` gives. It prints as a table, and a notebook shows its page."""

    def __init__(self, measured: Measurements, kernel_graph: KernelGraph) -> None:
        self._measured, self._kernel_graph = measured, kernel_graph

    @property
    def seconds(self) -> float:
        """The median time of a run of the program itself, which has no probes."""
        return self._measured.timing.median

    @property
    def kernels(self) -> tuple[TimedStep, ...]:
        """One for each step of `explain()`, in its order."""
        return self._measured.kernels

    def to_text(self, slowest: int | None = None) -> str:
        """The table, with only so many of the slowest steps."""
        return report.to_text(self._measured, whole_number("slowest", slowest, 0, sys.maxsize))

    def to_json(self) -> str:
        """All the figures, the machine's peaks and the arena among them."""
        return report.to_json(self._measured)

    def to_trace(self) -> str:
        """The fastest run in Chrome's trace event format, which Perfetto reads too."""
        return report.to_trace(self._measured)

    def to_html(self) -> str:
        """One page that needs nothing else."""
        return report.to_html(self._measured, self._kernel_graph)

    def __repr__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        style = "width: 100%; height: 720px; border: 0"
        page = html.escape(self.to_html())
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'

"""What `Program.explain` gives: the steps, and on request how the compiler chose them."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from tensorkiln.driver.compiled_model import CompiledModel
from tensorkiln.driver.variants import Variant
from tensorkiln.errors import UnsupportedError
from tensorkiln.graph import Graph
from tensorkiln.runtime.explanation import Explanation

if TYPE_CHECKING:
    from tensorkiln.diagnostics.replay import Decision, PassRun, Replay


def explained(program: CompiledModel) -> ProgramExplanation:
    variant = program.default or next(reversed(program.specialised), None)
    if variant is None:
        raise UnsupportedError(
            "this model's form depends on its inputs, so run it first (a command takes -i)"
        )
    return ProgramExplanation(**vars(variant.runner.explain()), _subject=(program, variant))


@dataclass(frozen=True, repr=False)
class ProgramExplanation(Explanation):
    """Its methods compile the model again, so they work for a stored program too."""

    _subject: tuple[CompiledModel, Variant] = field(kw_only=True, compare=False)

    def __repr__(self) -> str:
        return str(self)

    def passes(self) -> list[PassRun]:
        """Each run of a pass, in order."""
        return self._replay.passes()

    def graph(self, after: str | int | None = None) -> Graph:
        """The graph after a stage, a pass, a "stage/pass" or a run's number; by default, after all.

        Of a pass that runs several times, the last run in its first stage is meant.
        """
        return self._replay.graph(after)

    def declined(self) -> list[Decision]:
        """Why each kernel was not fused with its readers, and the rewrites that were refused."""
        return self._replay.declined()

    def llvm_ir(self, step: int) -> str:
        """Of the kernel that has this number among the steps."""
        return self._replay.llvm_ir(step)

    def assembly(self, step: int) -> str:
        return self._replay.assembly(step)

    @cached_property
    def _replay(self) -> Replay:
        from tensorkiln.diagnostics.replay import Replay  # a warm start does without the compiler

        return Replay(*self._subject)

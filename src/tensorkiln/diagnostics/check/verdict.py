"""What `Program.check` gives."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tensorkiln.diagnostics.check.culprits import Culprit
from tensorkiln.diagnostics.check.distances import Loss
from tensorkiln.diagnostics.check.nans import FirstNan
from tensorkiln.graph import TensorType
from tensorkiln.graph.printer import printable
from tensorkiln.runtime.text_format import format_table

_WEAK_ALLOWANCE = 0.05


class Comparison(NamedTuple):
    """Of one output. More than its `tolerance` is `allowed` if rounding moves it that far.

    `nan_share` is the share of its elements that are NaN in the reference.
    """

    name: str
    type: TensorType
    error: float
    tolerance: float
    allowed: float
    nan_share: float

    @property
    def ok(self) -> bool:
        return self.error <= self.allowed


class Circumstances(NamedTuple):
    """What a verdict says only in words.

    It `is_twin` if a bf16 program was compiled again in fp32 to be judged.
    `steady_error` is the largest error with each rounding to an integer taken from the reference.
    """

    subject: str
    inputs: dict[str, str]
    made_up: bool
    is_twin: bool
    steady_error: float | None
    why_no_bf16: str


@dataclass(frozen=True, repr=False)
class Verdict:
    """It is true if the program agrees with the reference.

    `failure` is the error of a program that did not finish. `bf16` is the cost of that precision
    for each output, and is empty where it has none or cannot be told.
    """

    outputs: tuple[Comparison, ...]
    failure: str | None
    culprit: Culprit | None
    nan: FirstNan | None
    bf16: tuple[Loss, ...]
    _circumstances: Circumstances

    @property
    def ok(self) -> bool:
        return self.culprit is None

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        parts = (self._inputs(), self._outputs(), self._bf16(), self._nan(), self._conclusion())
        paragraphs = ("\n".join(map(printable, lines)) for lines in parts)
        return "\n\n".join(filter(None, paragraphs))

    def _inputs(self) -> Iterator[str]:
        if inputs := self._circumstances.inputs:
            yield from format_table([("input", "type"), *inputs.items()], "<<").split("\n")

    def _outputs(self) -> Iterator[str]:
        if self.failure:
            first, *details = self.failure.split("\n  ")
            yield f"the program fails where the reference does not: {first}"
            yield from (f"  {line}" for line in details)
            return
        rows = [
            (it.name, it.type, f"{it.error:.1e}", f"{it.allowed:.1e}", "ok" if it.ok else "DIFFERS")
            for it in self.outputs
        ]
        headings = ("output", "type", "error", "allowed", "")
        yield from format_table([headings, *rows], "<<>><").split("\n")

    def _bf16(self) -> Iterator[str]:
        rows = [
            (it.name, f"{it.error:.1e}", f"{it.rms:.1e}", f"{it.cosine:.6f}", f"{it.same_top:.1%}")
            for it in self.bf16
        ]
        if rows:
            headings = ("in bf16", "error", "rms", "cosine", "same top")
            yield from format_table([headings, *rows], "<>>>>").split("\n")
        elif reason := self._circumstances.why_no_bf16:
            yield f"bf16: {reason}"

    def _nan(self) -> Iterator[str]:
        if self.nan is None:
            return
        yield from str(self.nan).split("\n")
        reached = [f"{it.name!r} ({it.nan_share:.0%})" for it in self.outputs if it.nan_share]
        yield f"  outputs with NaN: {', '.join(reached) or 'none'}"
        if self._circumstances.made_up:
            yield "  the made-up inputs may be the cause; give real ones"

    def _conclusion(self) -> Iterator[str]:
        subject = self._circumstances.subject
        if self.culprit:
            yield f"{subject} differs from the reference"
            yield from [str(self.culprit.value)] if self.culprit.value else []
            yield self.culprit.cause
            return
        yield from self._reservations()
        yield f"{subject} agrees with the reference{'' if self.nan else ', and no NaN appears'}"

    def _reservations(self) -> Iterator[str]:
        """An agreement that proves little must not look like any other."""
        if self._circumstances.is_twin:
            yield "the bf16 program is judged only if a tolerance is given; its errors are above"
        if blank := [repr(it.name) for it in self.outputs if it.nan_share == 1]:
            yield f"nothing but NaN was compared in {', '.join(blank)}"
        if all(it.error <= it.tolerance for it in self.outputs):
            return
        yield "this model magnifies rounding: the reference's own last places move it as far"
        if (error := self._circumstances.steady_error) is not None:
            yield f"with the reference's roundings to integers, the error is only {error:.1e}"
        elif weak := [repr(it.name) for it in self.outputs if it.allowed > _WEAK_ALLOWANCE]:
            yield f"a fault could hide in what is allowed for {', '.join(weak)}"

"""The result of `Program.check`, and how it prints."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tensorkiln.diagnostics.check.metrics import Loss
from tensorkiln.graph import Origin, TensorType
from tensorkiln.graph.printer import printable
from tensorkiln.runtime.text_format import format_table

_WEAK_ALLOWANCE = 0.05  # an allowed error above this could hide a real fault


class Comparison(NamedTuple):
    """The result for one output. `allowed` exceeds `tolerance` if the model amplifies rounding.

    `nan_share` is the fraction of its elements that are NaN in the reference.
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


@dataclass(frozen=True)
class WrongValue:
    """A wrong result of the node `origin`. `round` is the iteration of the enclosing loop."""

    name: str
    origin: Origin
    detail: str
    round: int = 0

    def __str__(self) -> str:
        value = f"{self.name!r}, from {self.origin}" if self.name else f"that of {self.origin}"
        when = f", in round {self.round}" if self.round else ""
        return f"the first value that differs is {value}{when}: {self.detail}"


@dataclass(frozen=True)
class Culprit:
    """The cause of a difference: a pass, or the generated code if `pass_name` is None.

    In a pass of rewrites, `rewrite` names the faulty one and `rewritten` the node that it matched.
    """

    cause: str
    value: WrongValue | None = None
    stage: str | None = None
    pass_name: str | None = None
    rewrite: str | None = None
    rewritten: Origin | None = None

    def __str__(self) -> str:
        return f"{self.value}\n{self.cause}" if self.value else self.cause


@dataclass(frozen=True)
class FirstNan:
    """The first node to produce a NaN. `round` is the iteration of the enclosing loop."""

    origin: Origin
    value: str
    index: tuple[int, ...]
    round: int
    operands: tuple[str, ...]

    def __str__(self) -> str:
        place = f"element {list(self.index)} of {self.value!r}" if self.value else "its result"
        when = f", in round {self.round}" if self.round else ""
        lines = [f"NaN first appears at {self.origin}{when}: {place}", *self.operands]
        return "\n  ".join(map(printable, lines))


class Cost(NamedTuple):
    """What each output loses in a lower precision, or else why there is nothing to report."""

    losses: tuple[Loss, ...] = ()
    why_none: str = ""


class Context(NamedTuple):
    """The facts that a verdict prints but has no attribute for.

    `pinned_error` is the largest error that remains under `Oracle.with_pinned_roundings`.
    `unjudged` is the program's own precision, if fp32 was judged in its place.
    """

    subject: str
    inputs: dict[str, str]
    made_up: bool
    unjudged: str
    pinned_error: float | None
    costs: dict[str, Cost]  # by precision


@dataclass(frozen=True, repr=False)
class Verdict:
    """True if the program agrees with the reference.

    `failure` is the error of a program that did not finish.
    """

    outputs: tuple[Comparison, ...]
    failure: str | None
    culprit: Culprit | None
    nan: FirstNan | None
    _context: Context

    @property
    def ok(self) -> bool:
        return self.culprit is None

    @property
    def bf16(self) -> tuple[Loss, ...]:
        """What each output loses in bf16. Empty if nothing is lost, or if it cannot be tried."""
        return self._context.costs.get("bf16", Cost()).losses

    @property
    def int8(self) -> tuple[Loss, ...]:
        """Like `bf16`, for `precision="int8"`."""
        return self._context.costs.get("int8", Cost()).losses

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        costs = map(self._cost, self._context.costs)
        parts = (self._inputs(), self._outputs(), *costs, self._nan(), self._conclusion())
        paragraphs = ("\n".join(map(printable, lines)) for lines in parts)
        return "\n\n".join(filter(None, paragraphs))

    def _inputs(self) -> Iterator[str]:
        if inputs := self._context.inputs:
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

    def _cost(self, precision: str) -> Iterator[str]:
        losses, why_none = self._context.costs[precision]
        rows = [
            (it.name, f"{it.error:.1e}", f"{it.rms:.1e}", f"{it.cosine:.6f}", f"{it.same_top:.1%}")
            for it in losses
        ]
        if rows:
            headings = (f"in {precision}", "error", "rms", "cosine", "same top")
            yield from format_table([headings, *rows], "<>>>>").split("\n")
        elif why_none:
            yield f"{precision}: {why_none}"

    def _nan(self) -> Iterator[str]:
        if self.nan is None:
            return
        yield from str(self.nan).split("\n")
        reached = [f"{it.name!r} ({it.nan_share:.0%})" for it in self.outputs if it.nan_share]
        yield f"  outputs with NaN: {', '.join(reached) or 'none'}"
        if self._context.made_up:
            yield "  the made-up inputs may be the cause; give real ones"

    def _conclusion(self) -> Iterator[str]:
        subject = self._context.subject
        if self.culprit:
            yield f"{subject} differs from the reference"
            yield from [str(self.culprit.value)] if self.culprit.value else []
            yield self.culprit.cause
            return
        yield from self._caveats()
        yield f"{subject} agrees with the reference{'' if self.nan else ', and no NaN appears'}"

    def _caveats(self) -> Iterator[str]:
        """The reasons why an agreement may prove less than it seems to."""
        if unjudged := self._context.unjudged:
            yield f"the {unjudged} program is judged only if a tolerance is given; see its errors"
        if blank := [repr(it.name) for it in self.outputs if it.nan_share == 1]:
            yield f"nothing but NaN was compared in {', '.join(blank)}"
        if all(it.error <= it.tolerance for it in self.outputs):
            return
        yield "this model magnifies rounding: the reference's own last places move it as far"
        if (error := self._context.pinned_error) is not None:
            yield f"with the reference's roundings to integers, the error is only {error:.1e}"
        elif weak := [repr(it.name) for it in self.outputs if it.allowed > _WEAK_ALLOWANCE]:
            yield f"a fault could hide in what is allowed for {', '.join(weak)}"

"""What made a program differ from the reference, and where that first shows."""

from __future__ import annotations

from dataclasses import dataclass

from tensorkiln.graph import Origin


@dataclass(frozen=True)
class WrongValue:
    """A result of the node `origin`, in this `round` of its loop."""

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
    """A pass, and in it perhaps a `rewrite` of the node `rewritten`; or else the generated code.

    `cause` says so in words.
    """

    cause: str
    value: WrongValue | None = None
    stage: str | None = None
    pass_name: str | None = None
    rewrite: str | None = None
    rewritten: Origin | None = None

    def __str__(self) -> str:
        return f"{self.value}\n{self.cause}" if self.value else self.cause

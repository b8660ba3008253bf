"""What the public interface asks of a back end."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, TypeAlias

from tensorkiln.graph import Graph
from tensorkiln.runtime.cancellation import Cancellation
from tensorkiln.runtime.explanation import Explanation
from tensorkiln.tensor.dtypes import Array

if TYPE_CHECKING:
    from tensorkiln.passes import Engine

Progress: TypeAlias = Callable[[str, int, int], None]  # an activity, its parts done, all its parts


@dataclass(frozen=True)
class Options:
    """`threads` is None for as many as the process may use. `seed` starts unseeded operators.

    `cpu` names the processor to compile for, if that is not this one.
    """

    threads: int | None = None
    precision: str = "fp32"
    seed: int | None = None
    cpu: str | None = None


class Runner(Protocol):
    """One compiled graph. It may be run from several threads at once, pickled, and forked."""

    def run(self, inputs: Sequence[Array], cancellation: Cancellation) -> list[Array]:
        """New arrays for the graph's outputs.

        The inputs are in the graph's order, dense, aligned and native, and their types and
        shapes have been held against the graph's. Between steps, and on each round of a loop,
        the runner calls `cancellation.check()`.
        """

    def explain(self) -> Explanation: ...


class Backend(Protocol):
    def add_stages(self, engine: Engine, options: Options) -> None:
        """Make the standard engine bring a graph into the form that `build` takes."""

    def build(self, graph: Graph, options: Options, progress: Progress) -> Runner:
        """The graph is the back end's to keep or to take apart."""

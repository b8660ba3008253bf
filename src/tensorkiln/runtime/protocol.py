"""The interface between the driver and a back end."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol, TypeAlias

from tensorkiln.graph import Graph
from tensorkiln.runtime.cancellation import NEVER, Cancellation
from tensorkiln.runtime.explanation import Explanation
from tensorkiln.tensor.devices import Device, on_host
from tensorkiln.tensor.dtypes import Array
from tensorkiln.tensor.memory import Memory

if TYPE_CHECKING:
    from tensorkiln.passes import Engine

Progress: TypeAlias = Callable[[str, int, int], None]  # the activity, steps done, steps in all
Destinations: TypeAlias = Sequence[Array | None]  # one for each output, or empty


@dataclass(frozen=True)
class Options:
    """`threads` is None for all usable cores. `seed` is for random operators without one.

    `cpu` names the processor to compile for, if that is not this one.

    `aliases` pairs the name of an output with that of an input of the same type, in whose memory
    it is written. A back end may leave that to the driver, which then copies the output there.
    """

    threads: int | None = None
    precision: str = "fp32"
    seed: int | None = None
    cpu: str | None = None
    aliases: tuple[tuple[str, str], ...] = field(default=(), kw_only=True)


class Runner(Protocol):
    """One compiled graph. It may be run from several threads at once, pickled, and forked."""

    def run(
        self, inputs: Sequence[Array], cancellation: Cancellation, into: Destinations = ()
    ) -> list[Array]:
        """The graph's outputs, each in a new array, in its own array of `into`, or in its alias.

        The inputs are in the graph's order, dense, aligned and native, and their types and
        shapes have been checked against the graph's. The runner polls `cancellation` between
        steps and in each iteration of a loop. An aliased input is writable, and overlaps no other.

        The arrays of `into` must overlap neither the inputs nor each other. They are only an
        offer: a runner ignores one whose shape, type or layout does not fit, and may ignore any.
        A run that fails may leave them partly written.
        """

    def explain(self) -> Explanation: ...


class DeviceRunner(ABC):
    """A runner that can also take and return tensors in its device's memory."""

    device: Device

    @abstractmethod
    def run_on_device(
        self, inputs: Sequence[Memory], cancellation: Cancellation, resident: bool
    ) -> list[Memory]:
        """Inputs are on the host or on this device. If `resident`, the outputs stay on it."""

    def run(
        self, inputs: Sequence[Array], cancellation: Cancellation = NEVER, into: Destinations = ()
    ) -> list[Array]:
        return list(map(on_host, self.run_on_device(inputs, cancellation, resident=False)))


class Backend(Protocol):
    def add_stages(self, engine: Engine, options: Options) -> None:
        """Extend the standard engine with the passes that prepare a graph for `build`."""

    def build(self, graph: Graph, options: Options, progress: Progress) -> Runner:
        """Takes ownership of the graph, and may dismantle it."""

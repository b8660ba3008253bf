"""A schedule: a flat list of kernels, with the checks, jumps and copies between them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorkiln.graph import Origin, Size, Symbol, TensorType, sizes
from tensorkiln.graph.guards import Guard
from tensorkiln.operators import Op
from tensorkiln.schedule.buffers import Buffer
from tensorkiln.schedule.interning import Vocabulary
from tensorkiln.tensor.dtypes import Array


class Tensor(NamedTuple):
    """A buffer, viewed as a dense row-major tensor of this type. Of strings, it holds handles."""

    buffer: Buffer
    type: TensorType


@dataclass(eq=False)
class Step:
    depth: int = field(default=0, kw_only=True)  # how many loops and branches it is nested in
    needed_by: tuple[int, ...] | None = field(default=None, kw_only=True)  # outputs; None for all

    @property
    def reads(self) -> list[Buffer]:
        return []

    @property
    def writes(self) -> list[Buffer]:
        """The buffers that must have memory before this step runs."""
        return []

    @property
    def produces(self) -> list[Buffer]:
        """`writes`, and the buffers that the step allocates itself."""
        return self.writes

    @property
    def may_overwrite(self) -> list[Buffer]:
        """The input buffers whose memory may be reused for the output."""
        return []


@dataclass(eq=False)
class Check(Step):
    guard: Guard
    origin: Origin


@dataclass(eq=False)
class Assign(Step):
    """Assigns values to symbols, all at once."""

    values: dict[Symbol, Size]


@dataclass(eq=False)
class Read(Step):
    """Loads symbols from the first elements of a buffer of int64 or bool."""

    symbols: tuple[Symbol, ...]
    source: Buffer

    @property
    def reads(self) -> list[Buffer]:
        return [self.source]


@dataclass(eq=False)
class Draw(Step):
    """Has the host give a symbol the next key of a random stream."""

    symbol: Symbol
    stream: str
    seed: int | None


@dataclass(eq=False)
class Transfer(Step):
    source: Buffer
    target: Buffer
    nbytes: Size
    start: Size = 0  # in the target, in bytes

    @property
    def reads(self) -> list[Buffer]:
        return [self.source]

    @property
    def writes(self) -> list[Buffer]:
        return [self.target]


class Label(Step):
    """A place to jump to."""


@dataclass(eq=False)
class Jump(Step):
    """Jumps to a label, unless `margin` is negative."""

    target: Label
    margin: Size = 0


@dataclass(eq=False)
class NumpyStep(Step):
    """An operator that has no kernel. NumPy runs it, and allocates its results."""

    op: Op
    origin: Origin
    inputs: list[Tensor]
    results: list[Tensor]

    @property
    def reads(self) -> list[Buffer]:
        return [tensor.buffer for tensor in self.inputs]

    @property
    def produces(self) -> list[Buffer]:
        return [tensor.buffer for tensor in self.results]


@dataclass(eq=False)
class Schedule:
    """`aliases` has the number of an input for each output that ends up in its memory.

    `homes` has such an input for each buffer that is stored straight over it.
    """

    inputs: list[Buffer]
    outputs: list[Tensor]
    steps: list[Step]
    vocabulary: Vocabulary | None = None
    aliases: dict[int, int] = field(default_factory=dict)
    homes: dict[Buffer, Buffer] = field(default_factory=dict)

    @property
    def input_symbols(self) -> dict[Symbol, tuple[int, int]]:
        """The symbols that the inputs' shapes define, each with its input's number and axis."""
        return {
            size: (number, axis)
            for number, buffer in enumerate(self.inputs)
            for axis, size in enumerate(buffer.type.shape)
            if isinstance(size, Symbol)
        }

    def sizes_for(self, inputs: Sequence[Array]) -> dict[Symbol, int]:
        return {it: inputs[number].shape[axis] for it, (number, axis) in self.input_symbols.items()}

    @property
    def preallocated_outputs(self) -> list[Buffer]:
        """The outputs whose sizes follow from the inputs', so kernels can write them directly."""
        known = self.input_symbols.keys()
        new = (it for port, it in enumerate(self.outputs) if port not in self.aliases)
        return [it.buffer for it in new if sizes.symbols_in(it.type.shape) <= known]

    @property
    def late_outputs(self) -> set[Buffer]:
        """The new outputs whose sizes depend on data, and that no loop or branch writes."""
        nested = {buffer for step in self.steps if step.depth for buffer in step.produces}
        new = {it.buffer for it in self.outputs} - {*self.preallocated_outputs, *self.inputs}
        return new - nested

    @property
    def donated(self) -> set[Buffer]:
        """The buffers that are in the memory of aliased inputs."""
        return {*self.homes, *(self.inputs[number] for number in self.aliases.values())}

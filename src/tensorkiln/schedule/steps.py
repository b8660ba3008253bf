"""A schedule: one flat list of kernels and of the small steps that steer them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorkiln.graph import Origin, Size, Symbol, TensorType, sizes
from tensorkiln.graph.guards import Guard
from tensorkiln.operators import Op
from tensorkiln.schedule.buffers import Buffer
from tensorkiln.tensor.dtypes import Array


class Tensor(NamedTuple):
    """A buffer, read as a tensor of this type in the natural order."""

    buffer: Buffer
    type: TensorType


@dataclass(eq=False)
class Step:
    depth: int = field(default=0, kw_only=True)  # the loops and branches around it

    @property
    def reads(self) -> list[Buffer]:
        return []

    @property
    def writes(self) -> list[Buffer]:
        """The buffers that must have memory before this step runs."""
        return []

    @property
    def produces(self) -> list[Buffer]:
        """Those that it writes, and those that it gets memory for itself."""
        return self.writes

    @property
    def may_overwrite(self) -> list[Buffer]:
        """The buffers read whose memory could also take what is written."""
        return []


@dataclass(eq=False)
class Check(Step):
    guard: Guard
    origin: Origin


@dataclass(eq=False)
class Assign(Step):
    """Gives symbols new values, all at once."""

    values: dict[Symbol, Size]


@dataclass(eq=False)
class Read(Step):
    """Gives symbols the first elements of a buffer of int64 or bool."""

    symbols: tuple[Symbol, ...]
    source: Buffer

    @property
    def reads(self) -> list[Buffer]:
        return [self.source]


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
    """Goes on at a label, unless the margin is negative."""

    target: Label
    margin: Size = 0


@dataclass(eq=False)
class NumpyStep(Step):
    """An operator that NumPy runs. Its results stay in the arrays that it makes."""

    op: Op
    origin: Origin
    inputs: list[Tensor]
    results: list[Buffer]

    @property
    def reads(self) -> list[Buffer]:
        return [tensor.buffer for tensor in self.inputs]

    @property
    def produces(self) -> list[Buffer]:
        return self.results


@dataclass(eq=False)
class Schedule:
    inputs: list[Buffer]
    outputs: list[Tensor]
    steps: list[Step]

    @property
    def input_symbols(self) -> dict[Symbol, tuple[int, int]]:
        """The sizes that are known before the run: each with an input and an axis that show it."""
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
        """Those whose sizes follow from the inputs', so that they can go straight into arrays."""
        known = self.input_symbols.keys()
        return [it.buffer for it in self.outputs if sizes.symbols_in(it.type.shape) <= known]

"""A compiled program as plain data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from tensorkiln.graph import Origin, Symbol
from tensorkiln.runtime.explanation import Step
from tensorkiln.tensor.dtypes import Array, DType

if TYPE_CHECKING:
    from tensorkiln.operators import Op


class Located(NamedTuple):
    """A tensor, by the registers that hold its address and its sizes."""

    address: int
    dtype: DType
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Done:
    """Ends the prologue, which depends on the inputs' shapes alone, or ends the run."""


class Violation(NamedTuple):
    """A guard has failed. The sizes that are `shown` fill in its message."""

    message: str
    origin: Origin
    shown: tuple[int, ...]


class Growth(NamedTuple):
    """A block of memory is smaller than `needed`."""

    needed: int
    address: int
    capacity: int
    keeps_contents: bool


class ForeignCall(NamedTuple):
    op: Op
    origin: Origin
    inputs: tuple[Located, ...]
    results: tuple[tuple[int, DType], ...]
    symbols: dict[Symbol, int]


Request: TypeAlias = Done | Violation | Growth | ForeignCall


class Output(NamedTuple):
    """`handle` takes an array that the run writes. Without one, the result is copied at the end."""

    tensor: Located
    handle: int | None


class Call(NamedTuple):
    """What one CALL instruction is for."""

    step: int
    lookups: tuple[Origin, ...]


@dataclass(frozen=True)
class Executable:
    """The keys of `kernels`, `weights` and `free_sizes` are registers; those of `calls`, words.

    The register of an input, and an output's `handle`, are given the address of a NumPy array
    object, from which the program itself reads where the elements are.
    """

    code: Array
    registers: Array
    requests: tuple[Request, ...]
    body: int  # the first word after the prologue
    inputs: tuple[int, ...]
    free_sizes: dict[int, tuple[int, int]]
    outputs: tuple[Output, ...]
    arena_bytes: int
    kernels: dict[int, str]
    weights: dict[int, Array]
    calls: dict[int, Call]  # by the word that follows the instruction
    steps: tuple[Step, ...]

    @property
    def weight_bytes(self) -> int:
        return sum(array.nbytes for array in self.weights.values())

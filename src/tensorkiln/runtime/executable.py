"""A compiled program as plain data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from tensorkiln.errors import Error
from tensorkiln.graph import Origin, Symbol
from tensorkiln.graph.guards import error_for
from tensorkiln.runtime.explanation import Explanation, Step
from tensorkiln.runtime.target import Target
from tensorkiln.tensor.dtypes import Array, DType

if TYPE_CHECKING:
    from tensorkiln.operators import Op
    from tensorkiln.operators.evaluator import Evaluator

Registers: TypeAlias = list[int] | memoryview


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

    def error(self, registers: Registers) -> Error:
        sizes = (registers[register] for register in self.shown)
        return error_for(self.message.format(*sizes)).at(str(self.origin))


class Growth(NamedTuple):
    """A block of memory is smaller than `needed`."""

    needed: int
    address: int
    capacity: int
    keeps_contents: bool


class ForeignCall(NamedTuple):
    """An operator for NumPy to run. `results` and `symbols` give the register of each."""

    op: Op
    origin: Origin
    inputs: tuple[Located, ...]
    results: tuple[tuple[int, DType], ...]
    symbols: dict[Symbol, int]

    def run(
        self, evaluator: Evaluator, inputs: Sequence[Array], registers: Registers
    ) -> list[tuple[int, Array]]:
        """Gives each result with its register, and sets the sizes that the operator defines."""
        defined = self.op.defines
        sizes = {it: registers[at] for it, at in self.symbols.items() if it not in defined}
        dtypes = [dtype for _, dtype in self.results]
        arrays = evaluator.run_op(self.op, self.origin, inputs, dtypes, sizes)
        for symbol in defined:
            registers[self.symbols[symbol]] = sizes[symbol]
        return [(at, array) for (at, _), array in zip(self.results, arrays, strict=True)]


Request: TypeAlias = Done | Violation | Growth | ForeignCall


class Output(NamedTuple):
    """`handle` takes an array that the run writes. Without one, the result is copied at the end."""

    tensor: Located
    handle: int | None


class CallSite(NamedTuple):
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
    calls: dict[int, CallSite]  # by the word that follows the instruction
    steps: tuple[Step, ...]

    @property
    def weight_bytes(self) -> int:
        return sum(array.nbytes for array in self.weights.values())


class MachineCode(NamedTuple):
    """An executable, with the object code of its kernels and of the interpreter that runs it."""

    executable: Executable
    kernels: bytes
    interpreter: bytes
    target: Target

    def explain(self, arena_bytes: int | None = None) -> Explanation:
        steps, weight_bytes = self.executable.steps, self.executable.weight_bytes
        return Explanation("cpu", str(self.target), steps, weight_bytes, arena_bytes)


# The classes that a stored executable is made of.
RECORDS = (Executable, Located, Done, Violation, Growth, ForeignCall, Output, CallSite, Step)

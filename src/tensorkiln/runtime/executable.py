"""A compiled program as plain data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, get_args

from tensorkiln.errors import Error
from tensorkiln.graph import Origin, Symbol
from tensorkiln.graph.guards import error_for
from tensorkiln.runtime.explanation import Explanation, Step
from tensorkiln.runtime.storage import WeightStore
from tensorkiln.runtime.target import Target
from tensorkiln.tensor.dtypes import Array, DType

if TYPE_CHECKING:
    from tensorkiln.operators import Op
    from tensorkiln.operators.evaluator import Evaluator

Registers: TypeAlias = list[int] | memoryview


class TensorRegisters(NamedTuple):
    """A tensor, by the registers that hold its address and its sizes."""

    address: int
    dtype: DType
    shape: tuple[int, ...]


class GuardFailure(NamedTuple):
    """A request to fail the run. The values of the `shown` registers fill in the message."""

    message: str
    origin: Origin
    shown: tuple[int, ...]

    def error(self, registers: Registers) -> Error:
        sizes = (registers[register] for register in self.shown)
        return error_for(self.message.format(*sizes)).at(str(self.origin))


class Allocation(NamedTuple):
    """A request to grow a block of memory. The first three fields are registers.

    The host stores the new block's `address` and its `capacity`, which is at least `needed` bytes.
    A block that is `per_thread` holds that capacity once for each thread.
    """

    needed: int
    address: int
    capacity: int
    keeps_contents: bool = False
    per_thread: bool = False


class KeyRequest(NamedTuple):
    """A request to store the next key of a random stream, which may have a seed of its own."""

    register: int
    stream: str
    seed: int | None


class NumpyCall(NamedTuple):
    """A request to run an operator in NumPy. `results` and `symbols` give the register of each."""

    op: Op
    origin: Origin
    inputs: tuple[TensorRegisters, ...]
    results: tuple[tuple[int, DType], ...]
    symbols: dict[Symbol, int]

    def run(
        self, evaluator: Evaluator, inputs: Sequence[Array], registers: Registers
    ) -> list[tuple[int, Array]]:
        """Returns each result with its register, and sets the sizes that the operator defines."""
        defined = self.op.defines
        sizes = {it: registers[at] for it, at in self.symbols.items() if it not in defined}
        dtypes = [dtype for _, dtype in self.results]
        arrays = evaluator.run_op(self.op, self.origin, inputs, dtypes, sizes)
        for symbol in defined:
            registers[self.symbols[symbol]] = sizes[symbol]
        return [(at, array) for (at, _), array in zip(self.results, arrays, strict=True)]


Request: TypeAlias = GuardFailure | Allocation | KeyRequest | NumpyCall


class Output(NamedTuple):
    """The host provides the memory of a `preallocated` output, whose shape the prologue computes.

    Any other, unless it is aliased, is in the run's own memory, and the host copies it out. If it
    `has_own_block`, the host may give that block away instead, and set its capacity back to 0.
    """

    tensor: TensorRegisters
    preallocated: bool
    has_own_block: bool


class Executable(NamedTuple):
    """Bytecode, and the tables that a host needs to run it. `runtime.host` says how."""

    code: Array  # the prologue, and then the body
    body: int  # the first word of the body
    registers: Array  # initial values
    requests: tuple[Request, ...]
    inputs: tuple[int, ...]  # the register of each input's address
    free_sizes: dict[int, tuple[int, int]]  # by register: the input and the axis that give it
    outputs: tuple[Output, ...]
    aliases: dict[int, int]  # by output: the input in whose memory the program leaves it
    arena_bytes: int  # a register
    kernels: dict[int, str]  # by register: the function whose address it takes
    weights: dict[int, Array]  # likewise
    index_checks: dict[int, tuple[Origin, ...]]  # of each CALL, by the word that follows it
    steps: tuple[Step, ...]
    switches: dict[int, tuple[int, ...]]  # by register: the outputs whose steps a 0 in it skips
    strings: tuple[str, ...] | None  # its own, by handle; None if it handles no strings at all
    string_inputs: tuple[int, ...]
    string_outputs: tuple[int, ...]

    @property
    def arguments(self) -> tuple[int, ...]:
        """The address registers that the host sets for each run: inputs, preallocated outputs."""
        return *self.inputs, *(it.tensor.address for it in self.outputs if it.preallocated)

    @property
    def weight_bytes(self) -> int:
        return sum(array.nbytes for array in self.weights.values())


class MachineCode(NamedTuple):
    """An executable, with the object code of its kernels and of the interpreter that runs it."""

    executable: Executable
    kernels: bytes
    interpreter: bytes
    target: Target

    def with_copied_weights(self, chosen: Callable[[Array], bool] = lambda _: True) -> MachineCode:
        """The copies are aligned, and belong to the program alone."""
        store, weights = WeightStore(), self.executable.weights
        weights = {at: store.copy(it) if chosen(it) else it for at, it in weights.items()}
        return self._replace(executable=self.executable._replace(weights=weights))

    def explain(self, arena_bytes: int | None = None) -> Explanation:
        steps, weight_bytes = self.executable.steps, self.executable.weight_bytes
        return Explanation("cpu", str(self.target), steps, weight_bytes, arena_bytes)


# The classes that a stored executable is made of.
RECORDS = (Executable, TensorRegisters, *get_args(Request), Output, Step)

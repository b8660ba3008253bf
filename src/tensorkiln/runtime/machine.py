"""Writing instructions: registers, jumps, and the arithmetic of sizes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import reduce

from tensorkiln.errors import GraphError
from tensorkiln.graph import Size, Symbol
from tensorkiln.graph.sizes import Call, Expr
from tensorkiln.runtime.executable import Request
from tensorkiln.runtime.instructions import HEADER_WORDS, Opcode, Register

THREADS = Symbol("#threads", 2**15)

_LOWEST, _HIGHEST = -(2**63), 2**63 - 1


class Section:
    """Words of code. Its jumps count from its own start until it is placed."""

    def __init__(self) -> None:
        self.words: list[int] = []
        self._targets: list[int] = []

    def emit(self, opcode: Opcode, *operands: int) -> None:
        self.words += [opcode, HEADER_WORDS + len(operands), *operands]

    def jump(self, small: int, large: int, target: int = 0) -> int:
        """Gives the word that holds the target, for `land` to fill in."""
        self.emit(Opcode.JUMP, small, large, target)
        self._targets.append(len(self.words) - 1)
        return self._targets[-1]

    def land(self, jump: int) -> None:
        self.words[jump] = len(self.words)

    @contextmanager
    def unless_at_most(self, small: int, large: int) -> Iterator[None]:
        jump = self.jump(small, large)
        yield
        self.land(jump)

    def placed_at(self, start: int) -> list[int]:
        words = list(self.words)
        for word in self._targets:
            words[word] += start
        return words


class Machine:
    """Sizes that follow from the inputs' shapes are worked out once, in the prologue."""

    def __init__(self, early: Iterable[Symbol]) -> None:
        self.registers = [0] * len(Register)
        self.requests: list[Request] = []
        self.prologue, self.body = Section(), Section()
        self._symbols = {symbol: self.register() for symbol in early}
        self._symbols[THREADS] = Register.THREADS
        self._early = frozenset(self._symbols)
        self._lasting: dict[Size, int] = {}
        self._passing: dict[Size, int] = {}

    def register(self, initial: int = 0) -> int:
        self.registers.append(initial)
        return len(self.registers) - 1

    def request(self, section: Section, request: Request) -> None:
        section.emit(Opcode.YIELD, len(self.requests))
        self.requests.append(request)

    def is_early(self, symbols: frozenset[Symbol]) -> bool:
        return symbols <= self._early

    def define(self, symbol: Symbol) -> int:
        """The register of a symbol that is about to get a new value."""
        self.forget_sizes()
        if symbol not in self._symbols:
            self._symbols[symbol] = self.register()
        return self._symbols[symbol]

    def forget_sizes(self) -> None:
        self._passing.clear()

    def compute(self, section: Section, opcode: Opcode, a: int, b: int) -> int:
        result = self.register()
        section.emit(opcode, result, a, b)
        return result

    def size(self, size: Size) -> int:
        if isinstance(size, Symbol):
            if size not in self._symbols:
                raise GraphError(f"nothing gives the size {size} a value")
            return self._symbols[size]
        is_early = not isinstance(size, Expr) or self.is_early(size.symbols)
        known, section = (self._lasting, self.prologue) if is_early else (self._passing, self.body)
        if size not in known:
            known[size] = self._evaluated(size, section)
        return known[size]

    def _evaluated(self, size: Size, section: Section) -> int:
        def combined(opcode: Opcode, registers: Iterable[int]) -> int:
            return reduce(lambda a, b: self.compute(section, opcode, a, b), registers)

        if not isinstance(size, Expr):
            return self.register(min(max(size, _LOWEST), _HIGHEST))
        if isinstance(size, Call):
            return combined(Opcode[size.function.upper()], map(self.size, size.operands))
        terms: list[list[Size]] = [
            [*atoms] if atoms and scale == 1 else [*atoms, scale] for atoms, scale in size.terms
        ]
        return combined(Opcode.ADD, (combined(Opcode.MULTIPLY, map(self.size, it)) for it in terms))

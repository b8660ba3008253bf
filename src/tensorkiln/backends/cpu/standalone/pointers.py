"""Typed addresses, and scanning memory for the elements that pass a test."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tensorkiln.backends.cpu.casts import memory_type
from tensorkiln.backends.cpu.llvm import I1, I32, I64, Function, Operand, Type, Val, Variable
from tensorkiln.backends.cpu.routine import Routine
from tensorkiln.schedule.kernels import OperatorKernel

_WORD = 64  # elements whose tests make one integer


@dataclass(frozen=True)
class Pointer:
    """As in C, offsets count elements. Storing a vector writes that many elements."""

    address: Val
    element: Type

    @property
    def f(self) -> Function:
        return self.address.function

    def __add__(self, offset: Operand) -> Pointer:
        return Pointer(self.address.offset(self.element, offset), self.element)

    def __getitem__(self, offset: Operand) -> Val:
        return self.load(offset, 1)

    def __setitem__(self, offset: Operand, value: Val) -> None:
        self.store(offset, value)

    def load(self, offset: Operand, lanes: int, mask: Val | None = None) -> Val:
        return self.f.load(self.element.times(lanes), (self + offset).address, mask)

    def store(self, offset: Operand, value: Val, mask: Val | None = None) -> None:
        self.f.store(value, (self + offset).address, mask)

    def viewed(self, element: Type) -> Pointer:
        return Pointer(self.address, element)


def operands(routine: Routine, kernel: OperatorKernel) -> list[Pointer]:
    """The inputs, and then the result."""
    tensors = (*kernel.inputs, kernel.result)
    return [Pointer(routine.address(it.buffer), memory_type(it.type.dtype)) for it in tensors]


def lanes_of(f: Function, element: Type) -> int:
    return f.target.vector_bytes // element.nbytes


def first_lanes(count: Val, lanes: int) -> Val:
    """A mask. The count may exceed the lanes."""
    return count.function.numbers(I32, range(lanes)) < count.min(lanes).resized(I32)


def increment(counter: Variable, amount: Operand = 1) -> Val:
    """Returns the value before."""
    before = counter.get()
    counter.set(before + amount)
    return before


def positions_where(data: Pointer, length: Val, test: Callable[[Val], Val]) -> Iterator[Val]:
    """Loop over the positions whose elements pass. `test` takes vectors as well as scalars."""
    f = data.f
    for start, hits in _tested_words(data, length, test):
        with f.repeat() as leave_if:
            leave_if((left := hits.get()).equals(0))
            hits.set(left & (left - 1))
            yield start + f.call("llvm.cttz.i64", I64, left, f.constant(I1, 1))


def count_where(data: Pointer, length: Val, test: Callable[[Val], Val]) -> Val:
    total = Variable(data.f.integer(0))
    for _, hits in _tested_words(data, length, test):
        increment(total, hits.get().intrinsic("ctpop"))
    return total.get()


def _tested_words(
    data: Pointer, length: Val, test: Callable[[Val], Val]
) -> Iterator[tuple[Val, Variable]]:
    """Loop over runs of elements, as their start and a bit for each one's test."""
    f = data.f
    with f.loop(0, length, _WORD) as start:
        hits, left = Variable(f.integer(0)), length - start
        with f.when(left >= _WORD):
            hits.set(test(data.load(start, _WORD)).viewed(I64))
        with f.when(left < _WORD), f.loop(0, left) as bit:
            hits.set(hits.get() | test(data[start + bit]).resized(I64, signed=False) << bit)
        yield start, hits

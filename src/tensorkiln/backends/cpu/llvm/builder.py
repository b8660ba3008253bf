"""The IR builder: values, functions and modules, written as LLVM's text format.

Arithmetic on values emits instructions, and a scalar is splatted to meet a vector. A pure
instruction is hoisted out of every loop that it does not depend on, and is emitted only once. So
kernel writers get loop-invariant code motion and common subexpression elimination for free.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import reduce
from typing import TypeAlias

import numpy as np

from tensorkiln.backends.cpu.llvm.module import Definition, Input, Module
from tensorkiln.backends.cpu.llvm.types import F32, I1, I8, I32, I64, PTR, Type

Operand: TypeAlias = "Val | int | float"

_MAX_UNROLLED = 8  # iterations


class Val:
    """`depth` counts the loops and branches around the instruction. Integers are signed."""

    __slots__ = ("depth", "function", "lanes", "name", "text", "type")

    def __init__(self, function: Function, type: Type, name: str, depth: int = 0) -> None:
        self.function, self.type, self.name, self.depth = function, type, name, depth
        self.lanes, self.text = type.lanes, f"{type.text} {name}"

    def __str__(self) -> str:
        return self.text

    def __bool__(self) -> bool:
        raise TypeError("a value is known only when the kernel runs")

    def like(self, operand: Operand) -> Val:
        return operand if isinstance(operand, Val) else self.function.constant(self.type, operand)

    def alike(self, *others: Operand) -> list[Val]:
        """This value and the others, splatted to the same number of lanes."""
        values, lanes = [self, *map(self.like, others)], self.lanes
        for value in values:
            if value.lanes != lanes:
                lanes = max(it.lanes for it in values)
                return [it.splat(lanes) for it in values]
        return values

    # Arithmetic

    def binary(self, instruction: str, other: Operand) -> Val:
        a, b = self.alike(other)
        return self.function.pure(a.type, f"{instruction} {a.text}, {b.name}", a, b)

    def _arithmetic(self, instruction: str, other: Operand) -> Val:
        return self.binary(f"f{instruction}" if self.type.is_float else instruction, other)

    def __add__(self, other: Operand) -> Val:
        if self.type.element == "ptr":
            return self.offset(I8, other)
        return self if other == 0 and not self.type.is_float else self._arithmetic("add", other)

    def __sub__(self, other: Operand) -> Val:
        return self._arithmetic("sub", other)

    def __rsub__(self, other: Operand) -> Val:
        return self.like(other) - self

    def __mul__(self, other: Operand) -> Val:
        return self if other == 1 else self._arithmetic("mul", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __truediv__(self, other: Operand) -> Val:
        return self.binary("fdiv", other)

    def __floordiv__(self, other: Operand) -> Val:
        """The dividend must not be negative, and the divisor must be positive."""
        return self.binary("udiv", other)

    def __mod__(self, other: Operand) -> Val:
        return self - self // other * other

    def __neg__(self) -> Val:
        if not self.type.is_float:
            return 0 - self
        return self.function.pure(self.type, f"fneg {self}", self)

    def __abs__(self) -> Val:
        return self.intrinsic("fabs") if self.type.is_float else self.max(-self)

    def __and__(self, other: Operand) -> Val:
        return self.binary("and", other)

    def __or__(self, other: Operand) -> Val:
        return self.binary("or", other)

    def __xor__(self, other: Operand) -> Val:
        return self.binary("xor", other)

    def __invert__(self) -> Val:
        return self ^ -1

    def __lshift__(self, other: Operand) -> Val:
        return self.binary("shl", other)

    def __rshift__(self, other: Operand) -> Val:
        """A logical shift."""
        return self.binary("lshr", other)

    def intrinsic(self, name: str, *others: Operand) -> Val:
        """Call an LLVM intrinsic whose operands and result all have the same type."""
        operands = self.alike(*others)
        type = operands[0].type
        return self.function.call(f"llvm.{name}.{type.suffix}", type, *operands, pure=True)

    def multiply_add(self, factor: Operand, addend: Operand) -> Val:
        if self.type.is_float:
            return self.intrinsic("fmuladd", factor, addend)
        return self * factor + addend

    def min(self, other: Operand) -> Val:
        """If either float is NaN, this gives `self`, and so does `max`."""
        return (self > other).select(self.like(other), self)

    def max(self, other: Operand) -> Val:
        return (self < other).select(self.like(other), self)

    # Comparisons; those of floats are false for NaN

    def compare(self, predicate: str, other: Operand) -> Val:
        a, b = self.alike(other)
        text = f"{'fcmp' if a.type.is_float else 'icmp'} {predicate} {a.text}, {b.name}"
        return self.function.pure(I1.times(a.lanes), text, a, b)

    def _ordered(self, predicate: str, other: Operand) -> Val:
        return self.compare(f"{'o' if self.type.is_float else 's'}{predicate}", other)

    def __lt__(self, other: Operand) -> Val:
        return self._ordered("lt", other)

    def __le__(self, other: Operand) -> Val:
        return self._ordered("le", other)

    def __gt__(self, other: Operand) -> Val:
        return self._ordered("gt", other)

    def __ge__(self, other: Operand) -> Val:
        return self._ordered("ge", other)

    def equals(self, other: Operand) -> Val:
        return self.compare("oeq" if self.type.is_float else "eq", other)

    def is_nan(self) -> Val:
        return self.compare("uno", self)

    def select(self, if_true: Operand, if_false: Operand) -> Val:
        """Two plain numbers are taken as int64."""
        typed = next((it for it in (if_true, if_false) if isinstance(it, Val)), None)
        model = self.function.constant(I64, 0) if typed is None else typed
        a, b = model.like(if_true).alike(if_false)
        if self.lanes > 1:
            a, b = a.splat(self.lanes), b.splat(self.lanes)
        return self.function.pure(a.type, f"select {self.text}, {a.text}, {b.text}", self, a, b)

    # Types and lanes

    def convert(self, instruction: str, element: Type) -> Val:
        type = element.times(self.lanes)
        if type == self.type:
            return self
        return self.function.pure(type, f"{instruction} {self} to {type}", self)

    def resized(self, element: Type, signed: bool = True) -> Val:
        """An integer, truncated or extended to another width."""
        widening = "sext" if signed else "zext"
        return self.convert("trunc" if element.bits < self.type.bits else widening, element)

    def viewed(self, element: Type) -> Val:
        """A bitcast to elements of another type."""
        type = element.times(self.type.bits * self.lanes // element.bits)
        if type == self.type:
            return self
        return self.function.pure(type, f"bitcast {self} to {type}", self)

    def splat(self, lanes: int) -> Val:
        if self.lanes == lanes:
            return self
        type = self.type.times(lanes)
        if not self.name.startswith("%"):
            return Val(self.function, type, f"splat ({self})")
        first = self.function.pure(type, f"insertelement {type} poison, {self}, i32 0", self)
        text = f"shufflevector {first}, {type} poison, {I32.times(lanes)} zeroinitializer"
        return self.function.pure(type, text, first)

    def shuffle(self, other: Val, picks: Sequence[int]) -> Val:
        """`picks` index the lanes of the two vectors concatenated."""
        text = f"shufflevector {self}, {other}, {self.function.numbers(I32, picks)}"
        return self.function.pure(self.type.times(len(picks)), text, self, other)

    def pieces(self, lanes: int) -> list[Val]:
        if self.lanes == lanes:
            return [self]
        starts = range(0, self.lanes, lanes)
        return [self.shuffle(self, range(start, start + lanes)) for start in starts]

    def followed_by(self, other: Val) -> Val:
        """Concatenate two vectors. The other must be no longer than this one."""
        widened = other.shuffle(other, [min(n, other.lanes - 1) for n in range(self.lanes)])
        return self.shuffle(widened, range(self.lanes + other.lanes))

    def lane(self, number: Operand) -> Val:
        if self.lanes == 1:
            return self
        place = self.function.integer(number)
        return self.function.pure(self.type.scalar, f"extractelement {self}, {place}", self, place)

    def with_lane(self, number: Operand, value: Val) -> Val:
        if self.lanes == 1:
            return value
        place = self.function.integer(number)
        text = f"insertelement {self}, {value}, {place}"
        return self.function.pure(self.type, text, self, value, place)

    def fenced(self) -> Val:
        """The same vector, across which LLVM will not reorder additions."""
        return self.viewed(F32).intrinsic("arithmetic.fence").viewed(self.type.scalar)

    def reduced(self, operation: str) -> Val:
        """Combine a vector's integers by one of LLVM's reductions, such as "add" or "smax"."""
        name = f"llvm.vector.reduce.{operation}.{self.type.suffix}"
        return self.function.call(name, self.type.scalar, self)

    def any(self) -> Val:
        return self if self.lanes == 1 else self.viewed(Type(f"i{self.lanes}")).compare("ne", 0)

    def offset(self, element: Type, count: Operand) -> Val:
        """This pointer plus `count` elements. A vector of counts gives a vector of pointers."""
        if count == 0:
            return self
        steps = self.function.integer(count)
        text = f"getelementptr {element.text}, {self.text}, {steps.text}"
        return self.function.pure(PTR.times(steps.lanes), text, self, steps)


def interleaved(vectors: Sequence[Val]) -> Val:
    """The first lane of each vector, then the second of each, and so on."""
    if len(vectors) == 1:
        return vectors[0]
    joined, lanes = reduce(Val.followed_by, vectors), vectors[0].lanes
    order = [number * lanes + lane for lane in range(lanes) for number in range(len(vectors))]
    return joined.shuffle(joined, order)


def part_of(number: Val, count: Val, parts: Val) -> tuple[Val, Val]:
    """The start and end of part `number`, when `range(count)` is split evenly."""
    return number * count // parts, (number + 1) * count // parts


@dataclass
class _Region:
    """The body of a function, loop or branch. Nothing is hoisted out of a branch."""

    is_loop: bool
    lines: list[str] = field(default_factory=list)
    known: dict[str, Val] = field(default_factory=dict)


class Variable:
    """A mutable value: a stack slot, which LLVM promotes to a register."""

    def __init__(self, initial: Val) -> None:
        self._function, self._type = initial.function, initial.type
        self._address = self._function.stack(initial.type)
        self.set(initial)

    def get(self) -> Val:
        return self._function.effect(self._type, f"load {self._type.text}, {self._address.text}")

    def set(self, value: Val) -> None:
        self._function.do(f"store {value.splat(self._type.lanes).text}, {self._address.text}")


class Function:
    def __init__(self, module: Module, parameters: Sequence[Type], result: Type | None = None):
        self.module, self.target, self._result = module, module.target, result
        self.parameters = [Val(self, type, f"%p{n}") for n, type in enumerate(parameters)]
        self._regions = [_Region(is_loop=False)]
        self._frame: list[str] = []
        self._count = 0
        self._callees: dict[str, str] = {}
        self._inputs: list[Input] = []
        self._literals: dict[tuple[Type, float], Val] = {}

    def definition(self) -> Definition:
        head = f"define {self._result or 'void'} @$({', '.join(map(str, self.parameters))}) #0 {{"
        last = "unreachable" if self._result else "ret void"
        body = "\n".join([*self._frame, *self._regions[0].lines, last, "}"])
        return Definition(head, self._inputs, body, self._callees)

    # Constants

    def constant(self, type: Type, number: float) -> Val:
        if type.is_float:
            exact = np.float32(number) if type.scalar == F32 else number
            return Val(self, type.scalar, "0x" + struct.pack(">d", exact).hex()).splat(type.lanes)
        if (type, number) not in self._literals:
            half = 2 ** (type.bits - 1)
            text = str((int(number) + half) % (2 * half) - half)
            self._literals[type, number] = Val(self, type.scalar, text).splat(type.lanes)
        return self._literals[type, number]

    def input(self, words: Val, places: Val, number: int, value: Hashable) -> Val:
        """`words[places[number]]`, in which this caller has `value`. See `Module.merge`."""
        name = f"%in{number}"
        load = (
            f"{name}.at = getelementptr i64, {places.text}, i64 {number}\n"
            f"{name}.place = load i64, ptr {name}.at\n"
            f"{name}.address = getelementptr i64, {words.text}, i64 {name}.place\n"
            f"{name} = load i64, ptr {name}.address"
        )
        self._inputs.append(Input(name, load, (value,)))
        return Val(self, I64, name)

    def integer(self, operand: Operand) -> Val:
        return operand if isinstance(operand, Val) else self.constant(I64, operand)

    def numbers(self, element: Type, numbers: Sequence[float]) -> Val:
        spelled = (self.constant(element, it).name if element.is_float else it for it in numbers)
        listed = ", ".join(f"{element} {number}" for number in spelled)
        return Val(self, element.times(len(numbers)), f"<{listed}>")

    # Instructions

    def do(self, text: str) -> None:
        self._regions[-1].lines.append(text)

    def effect(self, type: Type, text: str) -> Val:
        """An instruction that is neither hoisted nor deduplicated."""
        return self._named(type, text, len(self._regions) - 1)

    def pure(self, type: Type, text: str, *operands: Val) -> Val:
        for region in self._regions:
            if text in region.known:
                return region.known[text]
        depth = self._outermost_depth(operands)
        value = self._regions[depth].known[text] = self._named(type, text, depth)
        return value

    def call(self, name: str, result: Type, *arguments: Val, pure: bool = False) -> Val:
        text = self._call_text(name, result, arguments)
        return self.pure(result, text, *arguments) if pure else self.effect(result, text)

    def invoke(self, name: str, *arguments: Val) -> None:
        """Call a function that has no result."""
        self.do(self._call_text(name, None, arguments))

    def _call_text(self, name: str, result: Type | None, arguments: Sequence[Val]) -> str:
        if name not in self._callees:
            self._declare(name, result, [argument.type for argument in arguments])
        return f"call {result or 'void'} @{name}({', '.join([it.text for it in arguments])})"

    def _declare(self, name: str, result: Type | None, parameters: Sequence[Type]) -> None:
        listed = ", ".join(map(str, parameters))
        self._callees[name] = f"declare {result or 'void'} @{name}({listed})"

    def _named(self, type: Type, text: str, depth: int) -> Val:
        self._count += 1
        name = f"%v{self._count}"
        self._regions[depth].lines.append(f"{name} = {text}")
        return Val(self, type, name, depth)

    def _fresh(self, stem: str) -> str:
        self._count += 1
        return f"{stem}{self._count}"

    def _outermost_depth(self, operands: Sequence[Val]) -> int:
        needed, regions = 0, self._regions
        for operand in operands:
            if operand.depth > needed:
                needed = operand.depth
        depth = len(regions) - 1
        while depth > needed and regions[depth].is_loop:
            depth -= 1
        return depth

    # Memory. A vector of addresses gathers or scatters; lanes outside a mask are not touched.

    def stack(self, type: Type, count: int = 1) -> Val:
        name = f"%{self._fresh('s')}"
        self._frame.append(f"{name} = alloca {type}, i32 {count}")
        return Val(self, PTR, name)

    def load(self, type: Type, address: Val, mask: Val | None = None, fixed: bool = False) -> Val:
        """`fixed` promises that the function never changes the memory, so the load is pure."""
        operands, aligned = [address], f"align {type.bits // 8}"
        if mask is None and address.lanes == 1:
            text = f"load {type}, {address}, {aligned}"
        else:
            operands.append(self.constant(I1.times(type.lanes), 1) if mask is None else mask)
            kind = "load" if address.lanes == 1 else "gather"
            name = f"llvm.masked.{kind}.{type.suffix}.{address.type.suffix}"
            self._declare(name, type, [address.type, operands[1].type, type])
            pointer = f"{address.type} {aligned} {address.name}"
            text = f"call {type} @{name}({pointer}, {operands[1]}, {type} zeroinitializer)"
        return self.pure(type, text, *operands) if fixed else self.effect(type, text)

    def store(self, value: Val, address: Val, mask: Val | None = None) -> None:
        aligned = f"align {value.type.bits // 8}"
        if mask is None and address.lanes == 1:
            self.do(f"store {value}, {address}, {aligned}")
            return
        mask = self.constant(I1.times(value.lanes), 1) if mask is None else mask
        kind = "store" if address.lanes == 1 else "scatter"
        name = f"llvm.masked.{kind}.{value.type.suffix}.{address.type.suffix}"
        self._declare(name, None, [value.type, address.type, mask.type])
        self.do(f"call void @{name}({value}, {address.type} {aligned} {address.name}, {mask})")

    def prefetch(self, address: Val, level: int) -> None:
        """Into the L1 or L2 cache. Any address is safe."""
        hints = (self.constant(I32, number) for number in (0, 4 - level, 1))
        self.invoke("llvm.prefetch.p0", address, *hints)

    def clear(self, address: Val, nbytes: Val) -> None:
        zero, plain = self.constant(I8, 0), self.constant(I1, 0)
        self.invoke("llvm.memset.p0.i64", address, zero, nbytes, plain)

    # Control

    @contextmanager
    def loop(
        self, start: Operand, stop: Operand, step: Operand = 1, nonempty: bool = False
    ) -> Iterator[Val]:
        """Over `range(start, stop, step)`, where the step is positive."""
        counter = Variable(self.integer(start))
        body, after = self._labels(2)
        if nonempty:
            self.do(f"br label %{body}")
        else:
            self._branch(self.integer(start) < stop, body, after)
        with self._region(body, is_loop=True):
            index = counter.get()
            yield index
            following = index + step
            counter.set(following)
            self._branch(following < stop, body, after)
        self.do(f"{after}:")

    def unrolled(self, stop: int, step: int = 1) -> Iterator[Operand]:
        """Like `loop` from 0, but a few iterations are written out, which LLVM would not do."""
        if stop <= _MAX_UNROLLED * step:
            yield from range(0, stop, step)
            return
        with self.loop(0, stop, step) as index:
            yield index

    @contextmanager
    def repeat(self) -> Iterator[Callable[[Val], None]]:
        """An endless loop. Yields a function that breaks out of it if a condition holds."""
        body, after = self._labels(2)

        def leave_if(condition: Val) -> None:
            (onward,) = self._labels(1)
            self._branch(condition, after, onward)
            self.do(f"{onward}:")

        self.do(f"br label %{body}")
        with self._region(body, is_loop=True):
            yield leave_if
            self.do(f"br label %{body}")
        self.do(f"{after}:")

    @contextmanager
    def when(self, condition: Val) -> Iterator[None]:
        body, after = self._labels(2)
        self._branch(condition, body, after)
        with self._region(body, is_loop=False):
            yield
            self.do(f"br label %{after}")
        self.do(f"{after}:")

    def cases(self, value: Val, numbers: Sequence[int]) -> Iterator[int]:
        """A switch. The code that the caller emits for each yielded number is that case."""
        *bodies, after = self._labels(len(numbers) + 1)
        table = " ".join(f"i64 {n:d}, label %{it}" for n, it in zip(numbers, bodies, strict=True))
        self.do(f"switch {value}, label %{after} [{table}]")
        with self._region(bodies[0], is_loop=False):
            for number, following in zip(numbers, [*bodies[1:], after], strict=True):
                yield number
                self.do(f"br label %{after}\n{following}:")
                self._regions[-1].known.clear()

    def ret(self, value: Val | None = None) -> None:
        self.do(f"ret {'void' if value is None else value}\n{self._fresh('b')}:")

    @contextmanager
    def as_early_as(self, *operands: Val) -> Iterator[None]:
        """Emit code outside the loops that these values do not depend on."""
        with self._outside(self._outermost_depth(operands)):
            yield

    @contextmanager
    def at_entry(self) -> Iterator[None]:
        with self._outside(0):
            yield

    @contextmanager
    def _outside(self, depth: int) -> Iterator[None]:
        inner = self._regions[depth + 1 :]
        del self._regions[depth + 1 :]
        yield
        self._regions += inner

    @contextmanager
    def _region(self, label: str, is_loop: bool) -> Iterator[None]:
        """Its lines are appended to the outer region on exit, after those hoisted out of it."""
        entry = self._regions[-1].lines.pop()  # the instruction that leads here
        self._regions.append(_Region(is_loop, [entry, f"{label}:"]))
        yield
        lines = self._regions.pop().lines
        self._regions[-1].lines += lines

    def _labels(self, count: int) -> list[str]:
        return [self._fresh("b") for _ in range(count)]

    def _branch(self, condition: Val, if_true: str, if_false: str) -> None:
        self.do(f"br {condition}, label %{if_true}, label %{if_false}")

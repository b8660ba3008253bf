"""Functions and modules, written as text.

An instruction without effects is placed outside all the loops that it does not depend on, and
is written only once. So generators need not think about either.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from tensorkiln.backends.cpu.llvm.values import F32, I1, I32, I64, PTR, Operand, Type, Val
from tensorkiln.runtime.target import Target


@dataclass
class _Region:
    """The body of a function, loop or branch. Nothing is moved out of a branch."""

    is_loop: bool
    lines: list[str] = field(default_factory=list)
    known: dict[str, Val] = field(default_factory=dict)


class Module:
    def __init__(self, target: Target) -> None:
        self.target = target
        self._declarations: dict[str, str] = {}
        self._names: dict[str, str] = {}  # of functions, by their text
        self._helpers: set[str] = set()

    def __str__(self) -> str:
        defined = set(self._names.values())
        lines = [f'target triple = "{self.target.triple}"']
        lines += [text for name, text in self._declarations.items() if name not in defined]
        lines += [text.replace("@$", f"@{name}", 1) for text, name in self._names.items()]
        lines.append(f'attributes #0 = {{ nounwind "tune-cpu"="{self.target.cpu}" }}')
        return "\n".join(lines)

    def only(self, name: str) -> Module:
        """One function, and those that it calls."""
        texts = {it: text for text, it in self._names.items()}
        part, pending = Module(self.target), [name]
        for callee in pending:
            if callee not in texts:
                part._declarations[callee] = self._declarations[callee]
            elif texts[callee] not in part._names:
                part._names[texts[callee]] = callee
                pending += re.findall(r"@([\w.]+)\(", texts[callee])
        return part

    def declare(self, name: str, result: Type | None, parameters: Sequence[Type]) -> None:
        listed = ", ".join(map(str, parameters))
        self._declarations[name] = f"declare {result or 'void'} @{name}({listed})"

    def define(self, function: Function, name: str) -> str:
        """Gives the name of an earlier function with the same text, if there is one."""
        return self._names.setdefault(str(function), name)

    def define_numbered(self, function: Function, stem: str) -> str:
        return self.define(function, f"{stem}{len(self._names)}")

    def helper(self, name: str, write: Callable[[], Function]) -> str:
        """The name of a function that is written when it is first wanted."""
        if name not in self._helpers:
            self._helpers.add(name)
            self._names[f"; {name}\n{write()}"] = name
        return name


class Variable:
    """A value that changes. LLVM keeps it in a register."""

    def __init__(self, initial: Val) -> None:
        self._function, self._type = initial.function, initial.type
        self._address = self._function.stack(initial.type)
        self.set(initial)

    def get(self) -> Val:
        return self._function.effect(self._type, f"load {self._type}, {self._address}")

    def set(self, value: Val) -> None:
        self._function.do(f"store {value.splat(self._type.lanes)}, {self._address}")


class Function:
    def __init__(self, module: Module, parameters: Sequence[Type], result: Type | None = None):
        self.module, self.target, self._result = module, module.target, result
        self.parameters = [Val(self, type, f"%p{n}") for n, type in enumerate(parameters)]
        self._regions = [_Region(is_loop=False)]
        self._frame: list[str] = []
        self._count = 0

    def __str__(self) -> str:
        head = f"define {self._result or 'void'} @$({', '.join(map(str, self.parameters))}) #0 {{"
        last = "unreachable" if self._result else "ret void"
        return "\n".join([head, *self._frame, *self._regions[0].lines, last, "}"])

    # Constants

    def constant(self, type: Type, number: float) -> Val:
        if type.is_float:
            exact = np.float32(number) if type.scalar == F32 else number
            text = "0x" + struct.pack(">d", exact).hex()
        else:
            half = 2 ** (type.bits - 1)
            text = str((int(number) + half) % (2 * half) - half)
        return Val(self, type.scalar, text).splat(type.lanes)

    def integer(self, operand: Operand) -> Val:
        return operand if isinstance(operand, Val) else self.constant(I64, operand)

    def numbers(self, element: Type, numbers: Sequence[int]) -> Val:
        listed = ", ".join(f"{element} {number}" for number in numbers)
        return Val(self, element.times(len(numbers)), f"<{listed}>")

    # Instructions

    def do(self, text: str) -> None:
        self._regions[-1].lines.append(text)

    def effect(self, type: Type, text: str) -> Val:
        """An instruction that stays where it is written."""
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
        self.module.declare(name, result, [argument.type for argument in arguments])
        return f"call {result or 'void'} @{name}({', '.join(map(str, arguments))})"

    def _named(self, type: Type, text: str, depth: int) -> Val:
        name = f"%{self._fresh('v')}"
        self._regions[depth].lines.append(f"{name} = {text}")
        return Val(self, type, name, depth)

    def _fresh(self, stem: str) -> str:
        self._count += 1
        return f"{stem}{self._count}"

    def _outermost_depth(self, operands: Sequence[Val]) -> int:
        needed = max((it.depth for it in operands), default=0)
        depth = len(self._regions) - 1
        while depth > needed and self._regions[depth].is_loop:
            depth -= 1
        return depth

    # Memory. A vector of addresses gathers or scatters; lanes outside a mask are not touched.

    def stack(self, type: Type, count: int = 1) -> Val:
        name = f"%{self._fresh('s')}"
        self._frame.append(f"{name} = alloca {type}, i32 {count}")
        return Val(self, PTR, name)

    def load(self, type: Type, address: Val, mask: Val | None = None, fixed: bool = False) -> Val:
        """Memory that is `fixed` does not change while the function runs."""
        operands, aligned = [address], f"align {type.bits // 8}"
        if mask is None and address.lanes == 1:
            text = f"load {type}, {address}, {aligned}"
        else:
            operands.append(self.constant(I1.times(type.lanes), 1) if mask is None else mask)
            kind = "load" if address.lanes == 1 else "gather"
            name = f"llvm.masked.{kind}.{type.suffix}.{address.type.suffix}"
            self.module.declare(name, type, [address.type, operands[1].type, type])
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
        self.module.declare(name, None, [value.type, address.type, mask.type])
        self.do(f"call void @{name}({value}, {address.type} {aligned} {address.name}, {mask})")

    def prefetch(self, address: Val, level: int) -> None:
        """Into the first or the second level of cache. Any address is safe."""
        hints = (self.constant(I32, number) for number in (0, 4 - level, 1))
        self.invoke("llvm.prefetch.p0", address, *hints)

    def clear(self, address: Val, nbytes: Val) -> None:
        zero, plain = self.constant(Type("i8"), 0), self.constant(I1, 0)
        self.invoke("llvm.memset.p0.i64", address, zero, nbytes, plain)

    # Control

    @contextmanager
    def loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Val]:
        """Over `range(start, stop, step)`, where the step is positive."""
        counter = Variable(self.integer(start))
        body, after = self._labels(2)
        self._branch(self.integer(start) < stop, body, after)
        with self._region(body, is_loop=True):
            index = counter.get()
            yield index
            counter.set(index + step)
            self._branch(index + step < stop, body, after)
        self.do(f"{after}:")

    @contextmanager
    def repeat(self) -> Iterator[Callable[[Val], None]]:
        """A loop without end. Gives a function that leaves it if a condition holds."""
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
        """What the caller writes for each number runs when the value is that number."""
        *bodies, after = self._labels(len(numbers) + 1)
        table = " ".join(f"i64 {n:d}, label %{it}" for n, it in zip(numbers, bodies, strict=True))
        self.do(f"switch {value}, label %{after} [{table}]")
        with self._region(bodies[0], is_loop=False):
            for number, following in zip(numbers, [*bodies[1:], after], strict=True):
                yield number
                self.do(f"br label %{after}\n{following}:")
                self._regions[-1].known.clear()

    def give(self, value: Val | None = None) -> None:
        self.do(f"ret {'void' if value is None else value}\n{self._fresh('b')}:")

    @contextmanager
    def as_early_as(self, *operands: Val) -> Iterator[None]:
        """Write outside the loops that these values do not depend on."""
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
        """Its lines join the outer region's at the end, after all that was moved out of it."""
        entry = self._regions[-1].lines.pop()  # the instruction that leads here
        self._regions.append(_Region(is_loop, [entry, f"{label}:"]))
        yield
        lines = self._regions.pop().lines
        self._regions[-1].lines += lines

    def _labels(self, count: int) -> list[str]:
        return [self._fresh("b") for _ in range(count)]

    def _branch(self, condition: Val, if_true: str, if_false: str) -> None:
        self.do(f"br {condition}, label %{if_true}, label %{if_false}")

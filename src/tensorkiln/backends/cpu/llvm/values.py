"""Types and values. Arithmetic on values writes instructions; a scalar meets a vector by splat."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

if TYPE_CHECKING:
    from tensorkiln.backends.cpu.llvm.functions import Function

_FLOAT_BITS = {"half": 16, "bfloat": 16, "float": 32, "double": 64}


class Type(NamedTuple):
    element: str
    lanes: int = 1

    def __str__(self) -> str:
        return self.element if self.lanes == 1 else f"<{self.lanes} x {self.element}>"

    @property
    def is_float(self) -> bool:
        return self.element in _FLOAT_BITS

    @property
    def bits(self) -> int:
        """The width of one element."""
        if self.element == "ptr":
            return 64
        return _FLOAT_BITS.get(self.element) or int(self.element.removeprefix("i"))

    @property
    def nbytes(self) -> int:
        return self.bits * self.lanes // 8

    @property
    def scalar(self) -> Type:
        return Type(self.element)

    @property
    def suffix(self) -> str:
        """As in the names of intrinsics."""
        element = "p0" if self.element == "ptr" else f"{'f' if self.is_float else 'i'}{self.bits}"
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    def times(self, lanes: int) -> Type:
        return Type(self.element, lanes)


I1, I8, I16, I32, I64 = (Type(f"i{bits}") for bits in (1, 8, 16, 32, 64))
F32, F64, PTR = Type("float"), Type("double"), Type("ptr")

Operand: TypeAlias = "Val | int | float"


@dataclass(frozen=True, slots=True, eq=False)
class Val:
    """`depth` counts the loops and branches around the instruction. Integers are signed."""

    function: Function
    type: Type
    name: str
    depth: int = 0

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a value is known only when the kernel runs")

    @property
    def lanes(self) -> int:
        return self.type.lanes

    def like(self, operand: Operand) -> Val:
        return operand if isinstance(operand, Val) else self.function.constant(self.type, operand)

    def alike(self, *others: Operand) -> list[Val]:
        """This value and the others, with one number of lanes."""
        values = [self, *map(self.like, others)]
        lanes = max(value.lanes for value in values)
        return [value.splat(lanes) for value in values]

    # Arithmetic

    def binary(self, instruction: str, other: Operand) -> Val:
        a, b = self.alike(other)
        return self.function.pure(a.type, f"{instruction} {a}, {b.name}", a, b)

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
        """Shifts zeros in."""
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
        text = f"{'fcmp' if a.type.is_float else 'icmp'} {predicate} {a}, {b.name}"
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
        return self.function.pure(a.type, f"select {self}, {a}, {b}", self, a, b)

    # Types and lanes

    def convert(self, instruction: str, element: Type) -> Val:
        type = element.times(self.lanes)
        if type == self.type:
            return self
        return self.function.pure(type, f"{instruction} {self} to {type}", self)

    def resized(self, element: Type, signed: bool = True) -> Val:
        """An integer of another width."""
        widening = "sext" if signed else "zext"
        return self.convert("trunc" if element.bits < self.type.bits else widening, element)

    def viewed(self, element: Type) -> Val:
        """The same bits, as elements of another type."""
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
        return first.shuffle(first, [0] * lanes)

    def shuffle(self, other: Val, picks: Sequence[int]) -> Val:
        """Lanes of this vector and then the other, by number."""
        text = f"shufflevector {self}, {other}, {self.function.numbers(I32, picks)}"
        return self.function.pure(self.type.times(len(picks)), text, self, other)

    def pieces(self, lanes: int) -> list[Val]:
        if self.lanes == lanes:
            return [self]
        starts = range(0, self.lanes, lanes)
        return [self.shuffle(self, range(start, start + lanes)) for start in starts]

    def followed_by(self, other: Val) -> Val:
        """The two vectors end to end. The other must be no longer than this one."""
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

    def any(self) -> Val:
        return self if self.lanes == 1 else self.viewed(Type(f"i{self.lanes}")).compare("ne", 0)

    def offset(self, element: Type, count: Operand) -> Val:
        """This pointer, so many elements on. A vector of counts gives a vector of pointers."""
        if count == 0:
            return self
        steps = self.function.integer(count)
        text = f"getelementptr {element}, {self}, {steps}"
        return self.function.pure(PTR.times(steps.lanes), text, self, steps)


def part_of(number: Val, count: Val, parts: Val) -> tuple[Val, Val]:
    """One of the nearly equal parts of `range(count)`."""
    return number * count // parts, (number + 1) * count // parts

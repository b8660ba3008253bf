"""LLVM's scalar and vector types."""

from __future__ import annotations

from typing import Any

_FLOAT_BITS = {"half": 16, "bfloat": 16, "float": 32, "double": 64}
_OTHER_BITS = {"ptr": 64, "{i64, i1}": 128}

_interned: dict[tuple[str, int], Type] = {}


class Type:
    """Interned, and with its properties worked out once, since every instruction asks for them."""

    element: str
    lanes: int
    text: str
    is_float: bool
    bits: int  # of one element
    nbytes: int
    suffix: str  # how the names of overloaded intrinsics spell it

    def __new__(cls, element: str, lanes: int = 1) -> Type:
        if known := _interned.get((element, lanes)):
            return known
        self = super().__new__(cls)
        self.element, self.lanes = element, lanes
        self.text = element if lanes == 1 else f"<{lanes} x {element}>"
        self.is_float = element in _FLOAT_BITS
        self.bits = (_FLOAT_BITS | _OTHER_BITS).get(element) or int(element.removeprefix("i"))
        self.nbytes = self.bits * lanes // 8
        short = "p0" if element == "ptr" else f"{'f' if self.is_float else 'i'}{self.bits}"
        self.suffix = short if lanes == 1 else f"v{lanes}{short}"
        return _interned.setdefault((element, lanes), self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Type, (self.element, self.lanes)

    def __repr__(self) -> str:
        return self.text

    @property
    def scalar(self) -> Type:
        return Type(self.element)

    def times(self, lanes: int) -> Type:
        return self if lanes == self.lanes else Type(self.element, lanes)


I1, I8, I16, I32, I64 = (Type(f"i{bits}") for bits in (1, 8, 16, 32, 64))
F32, F64, PTR = Type("float"), Type("double"), Type("ptr")

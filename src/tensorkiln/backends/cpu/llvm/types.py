"""LLVM's scalar and vector types."""

from __future__ import annotations

from typing import NamedTuple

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
        """How the names of overloaded intrinsics spell this type."""
        element = "p0" if self.element == "ptr" else f"{'f' if self.is_float else 'i'}{self.bits}"
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    def times(self, lanes: int) -> Type:
        return Type(self.element, lanes)


I1, I8, I16, I32, I64 = (Type(f"i{bits}") for bits in (1, 8, 16, 32, 64))
F32, F64, PTR = Type("float"), Type("double"), Type("ptr")

"""Arithmetic with a constant attribute, for graphs that are made by `tk.Builder`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import ClassVar

from tensorkiln.errors import DTypeError
from tensorkiln.graph import TensorType
from tensorkiln.operators.base import Op, Sample, operator
from tensorkiln.operators.elementwise import Add, Binary, Mul, Sub
from tensorkiln.operators.terms import Term
from tensorkiln.tensor.dtypes import NUMBERS, Array


@dataclass(frozen=True)
class WithConstant(Op):
    constant: float
    accepts = NUMBERS
    combine: ClassVar[Binary]
    samples: ClassVar[Sequence[Sample]] = (Sample((3, 37), constant=3),)

    def infer(self, x: TensorType) -> TensorType:
        constant, dtype = self.constant, x.dtype
        if not isinstance(constant, Real):
            raise DTypeError(f"the constant must be a number, not {constant!r}")
        if dtype.is_integer and not (
            constant % 1 == 0 and dtype.lowest <= constant <= dtype.highest
        ):
            raise DTypeError(f"{dtype} cannot hold the constant {constant}")
        return x

    def reference(self, x: Array) -> Array:
        return self.combine.reference(x, x.dtype.type(self.constant))

    def decompose(self, x: Term) -> Term:
        return self.combine(x, x.writer.constant(self.constant, x.dtype))


@operator
class AddC(WithConstant):
    combine = Add()


@operator
class SubC(WithConstant):
    combine = Sub()


@operator
class MulC(WithConstant):
    combine = Mul()

"""Operators that the ranks of an MPI communicator run together."""

from __future__ import annotations

from typing import Literal, Protocol, TypeAlias, get_args

from tensorkiln.errors import GraphError, RunError
from tensorkiln.graph import TensorType
from tensorkiln.operators.base import Op, operator
from tensorkiln.tensor.dtypes import Array

Combination: TypeAlias = Literal["sum", "prod", "max", "min"]


class Ranks(Protocol):
    def all_reduce(self, x: Array, combine: Combination, label: str) -> Array: ...


# A graph is plain data, so it refers to a communicator by its key in this table.
GROUPS: dict[int, Ranks] = {}


@operator
class AllReduce(Op):
    """An elementwise reduction over a group's ranks, whose result every rank receives.

    The ranks must agree on `label`, which distinguishes arrays of the same type.
    """

    group: int
    combine: Combination = "sum"
    label: str = ""
    pure = False

    def infer(self, x: TensorType) -> TensorType:
        if self.combine not in get_args(Combination):
            ways = ", ".join(get_args(Combination))
            raise GraphError(f"ranks cannot combine by {self.combine!r}; they may by {ways}")
        return x

    def reference(self, x: Array) -> Array:
        if self.group not in GROUPS:
            raise RunError("its communicator is not in this process; trace the function again here")
        return GROUPS[self.group].all_reduce(x, self.combine, self.label)

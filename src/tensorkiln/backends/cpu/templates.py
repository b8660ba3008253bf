"""Writing each distinct kernel once. A model's layers repeat, and differ only in their operands.

A kernel's `Signature` holds all that its code depends on, with numbers in place of its buffers,
weights and origins. A `Template` is a launch in terms of those numbers.

So a writer's code must not depend on a buffer's `data`, an `Offset`'s size, or an origin. It may
depend on the values of `Weights` only through `Derived` data and the signature's `choices`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from tensorkiln.backends.cpu.routine import Derived, Routine, argument_of
from tensorkiln.graph import Origin, Size
from tensorkiln.operators import Op
from tensorkiln.runtime.assembler import Launch
from tensorkiln.schedule.buffers import Buffer, Offset
from tensorkiln.schedule.formulas import Formula, postorder
from tensorkiln.schedule.kernels import Contraction, Kernel, Weights
from tensorkiln.tensor.dtypes import Array

_SMALL_ARRAY = 2**12  # bytes; a larger one in a kernel's fields is told apart by its identity


class Signature:
    """`choices` gives what a contraction's writer will decide from the values of its weights."""

    def __init__(self, kernel: Kernel, choices: Callable[[Contraction], Hashable]) -> None:
        self._choices = choices
        self.operands: list[Any] = []
        self._numbers: dict[Hashable, int] = {}
        self._formulas: dict[Formula, int] = {}
        self._nodes: list[Hashable] = []
        self.key = (self._record(kernel), *self._nodes)

    def number_of(self, operand: Buffer | Offset | Origin | Array) -> int | None:
        return self._numbers.get(_identity(operand))

    def _describe(self, item: Any) -> Hashable:
        if isinstance(item, int | str | Op):
            return item
        if isinstance(item, Formula):
            return self._formula(item)
        if isinstance(item, Buffer):
            return self._number(item), item.type, item.data is None
        if isinstance(item, Origin | Offset):
            return self._number(item)
        if isinstance(item, Weights):
            return self._weights(item)
        if isinstance(item, tuple | list):
            return tuple(map(self._describe, item))
        if isinstance(item, np.ndarray):
            content = item.tobytes() if item.nbytes <= _SMALL_ARRAY else id(item)
            return item.dtype, item.shape, content
        if isinstance(item, float):
            return item.hex()
        return self._record(item) if dataclasses.is_dataclass(item) else item

    def _record(self, item: Any) -> Hashable:
        kind: type = type(item)
        values = [self._describe(getattr(item, name)) for name in _field_names(kind)]
        return kind, *values, isinstance(item, Contraction) and self._choices(item)

    def _formula(self, root: Formula) -> int:
        """A flat list of nodes, since a formula may be deep, and may share its parts."""
        if root not in self._formulas:
            for node in postorder([root]):
                if node not in self._formulas:
                    described = self._record(node)
                    self._formulas[node] = len(self._nodes)
                    self._nodes.append(described)
        return self._formulas[root]

    def _weights(self, weights: Weights) -> Hashable:
        array, matrix, blocks = weights
        arrays = (array, *(blocks.parameters if blocks else ()))
        types = tuple((self._number(it), it.dtype, it.shape) for it in arrays)
        return types, matrix, self._describe(blocks and blocks._replace(parameters=()))

    def _number(self, operand: Buffer | Offset | Origin | Array) -> int:
        number = self._numbers.setdefault(_identity(operand), len(self.operands))
        if number == len(self.operands):
            self.operands.append(operand)
        return number


def _identity(operand: Buffer | Offset | Origin | Array) -> Hashable:
    return id(operand) if isinstance(operand, np.ndarray) else operand


@cache
def _field_names(kind: type) -> list[str]:
    """Without those that all kernels have, which say where one stands and not what it does."""
    common = dataclasses.fields(Kernel) if issubclass(kind, Kernel) else ()
    return [it.name for it in dataclasses.fields(kind) if it not in common]


class _Operand(NamedTuple):
    number: int
    derive: Callable[[Array], Buffer] | None = None

    def among(self, operands: list[Any]) -> Any:
        operand = operands[self.number]
        return self.derive(operand) if self.derive else argument_of(operand)


class Template(NamedTuple):
    launch: Launch
    arguments: list[Size | _Operand]
    lookups: list[_Operand]

    @staticmethod
    def of(launch: Launch, routine: Routine, signature: Signature) -> Template | None:
        """None if the writer has brought in something that the signature does not account for."""
        items: list[Any] = [*routine.arguments, *launch.lookups]
        for place, item in enumerate(items):
            source, derive = (item.source, item.derive) if type(item) is Derived else (item, None)
            if isinstance(source, Buffer | Offset | Origin | np.ndarray):
                if (number := signature.number_of(source)) is None:
                    return None
                items[place] = _Operand(number, derive)
        count = len(routine.arguments)
        return Template(launch, items[:count], items[count:])

    def launch_for(self, signature: Signature) -> Launch:
        given = signature.operands
        arguments = (it.among(given) if isinstance(it, _Operand) else it for it in self.arguments)
        lookups = tuple(it.among(given) for it in self.lookups)
        return dataclasses.replace(self.launch, arguments=tuple(arguments), lookups=lookups)

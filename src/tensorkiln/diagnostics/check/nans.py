"""Finding where a NaN first appears in a reference run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.diagnostics.check.observers import Watcher
from tensorkiln.graph import Node, Origin, Value
from tensorkiln.graph.printer import describe_source, printable
from tensorkiln.tensor.dtypes import Array


@dataclass(frozen=True)
class FirstNan:
    """The first node to give a NaN, in this `round` of its loop, and what its `operands` held."""

    origin: Origin
    value: str
    index: tuple[int, ...]
    round: int
    operands: tuple[str, ...]

    def __str__(self) -> str:
        place = f"element {list(self.index)} of {self.value!r}" if self.value else "its result"
        when = f", in round {self.round}" if self.round else ""
        lines = [f"NaN first appears at {self.origin}{when}: {place}", *self.operands]
        return "\n  ".join(map(printable, lines))


class NanFinder(Watcher):
    def __init__(self) -> None:
        super().__init__()
        self.first: FirstNan | None = None
        self._infinities: dict[Value, Origin] = {}  # the node at which a value's arose

    def see(self, node: Node, inputs: Sequence[Array], results: list[Array]) -> None:
        for value, result in zip(node.outputs, results, strict=True):
            if self.first or not value.dtype.is_float or np.isfinite(result).all():
                continue
            earlier = (self._infinities[it] for it in node.inputs if it in self._infinities)
            self._infinities[value] = next(earlier, node.origin)
            if (is_nan := np.isnan(result)).any():
                index = tuple(map(int, np.unravel_index(is_nan.argmax(), result.shape)))
                operands = tuple(map(self._describe, range(len(inputs)), node.inputs, inputs))
                self.first = FirstNan(node.origin, value.name, index, self.rounds[node], operands)

    def _describe(self, port: int, value: Value, array: Array) -> str:
        numbers = array.astype(np.float64)
        if np.isnan(numbers).any():
            held = "holds NaN already"
        elif array.size:
            held = f"lies in [{numbers.min():.4g}, {numbers.max():.4g}]"
        else:
            held = "is empty"
        if value in self._infinities:
            held += f"; the infinity arose at {self._infinities[value]}"
        return f"operand {port}, {describe_source(value)}, {held}"

"""How graphs and operators, which know nothing of tracing, can be called in a traced function."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any


class Traced:
    """The base of a traced function's values. A call that is given one is handed over to it."""

    __slots__ = ()

    def call_graph(self, graph: Any, arguments: Sequence[Any], named: Mapping[str, Any]) -> Any:
        raise NotImplementedError

    def call_operator(self, op: Any, operands: Sequence[Any]) -> list[Any]:
        raise NotImplementedError

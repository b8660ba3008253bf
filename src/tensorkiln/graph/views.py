"""Read-only structural types for the IR, which let `Graph` import its printer and its drawing."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

from tensorkiln.graph.guards import Guard
from tensorkiln.graph.provenance import Origin
from tensorkiln.graph.types import TensorType
from tensorkiln.tensor.dtypes import Array


class OperatorView(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def attributes(self) -> Mapping[str, object]: ...
    @property
    def graphs(self) -> Sequence[GraphView]: ...


class ValueView(Protocol):
    name: str
    type: TensorType
    known: Array | None

    @property
    def is_constant(self) -> bool: ...
    @property
    def source(self) -> str: ...


class NodeView(Protocol):
    @property
    def op(self) -> OperatorView: ...
    @property
    def origin(self) -> Origin: ...
    @property
    def inputs(self) -> Sequence[ValueView]: ...
    @property
    def outputs(self) -> Sequence[ValueView]: ...


class GraphView(Protocol):
    name: str
    output_names: list[str]

    @property
    def inputs(self) -> Sequence[ValueView]: ...
    @property
    def outputs(self) -> Sequence[ValueView]: ...
    @property
    def guards(self) -> Mapping[Guard, Origin]: ...

    def __iter__(self) -> Iterator[NodeView]: ...

"""The rows of NNC's four tables. An id counts from 0; a ref is an id plus 1, or 0 for none."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple, NewType, TypeAlias

from tensorkiln.formats.nnc.codes import CPU_MEMORY, NHWC, command_name, padded
from tensorkiln.formats.nnc.database import as_text
from tensorkiln.tensor.dtypes import Array

Ints: TypeAlias = tuple[int, ...]
Name = NewType("Name", bytes)
Address: TypeAlias = tuple[int, int]  # a graph's number, and an id in it

NO_TENSOR, OWN_COUNTER = -1, -2
STARTS_AS_ZEROS, STARTS_AS_ONES, _DEAD_TENSOR = 1, 2, 0x80000000
_DEAD_EXEC, WHILE, CASE_OF = 1, 0x10, 0x20
_MAX_NAME_BYTES = 63


class GraphRow(NamedTuple):
    graph: int
    tensor_symbol_size: int = 0
    exec_symbol_size: int = 0
    sources: Ints = ()
    destinations: Ints = ()
    sub_graphs: Ints = ()
    pair: int = -1
    p: int = -1
    p_idx: int = 0
    exec_idx: int = 0
    breakpoint_size: int = 0
    breakpoints: Ints = ()
    backward_tensor_symbol_size: int = 0
    backward_tensor_symbol_idx: Ints = ()
    backward_exec_symbol_size: int = 0
    backward_exec_symbol_idx: Ints = ()
    parallel_count: int = 0
    parallel_tensor_symbol_size: int = 0
    parallel_tensor_symbol_idx: Ints = ()
    parallel_exec_symbol_size: int = 0
    parallel_exec_symbol_idx: Ints = ()

    def __str__(self) -> str:
        return f"table graph, row {self.graph}"


class TensorRow(NamedTuple):
    id: int
    graph: int
    assign_ref: int = 0
    r_assign_ref: int = 0
    bypass_ref: int = 0
    r_bypass_ref: int = 0
    p_ref: int = 0
    alias_ref: int = 0
    pair_ref: int = 0
    flags: int = 0
    ofs: Ints = padded(())
    stride: Ints = padded(())
    s_ref: Ints = ()
    name: Name | None = None
    type: int = CPU_MEMORY
    format: int = NHWC
    datatype: int = 0
    dim: Ints = padded(())

    def __str__(self) -> str:
        return _describe("tensor_symbol", self.id, self.graph, self.name)

    @property
    def is_dead(self) -> bool:
        return bool(self.flags & _DEAD_TENSOR)

    @property
    def is_auto(self) -> bool:
        """Whether its type is inferred from the command that writes it."""
        return not (self.dim and self.dim[0])

    @property
    def base(self) -> int:
        """The id of the tensor that it is an alias of, or its own."""
        return self.alias_ref - 1 if self.alias_ref else self.id


class ExecRow(NamedTuple):
    id: int
    graph: int
    input_size: int = 0
    output_size: int = 0
    graph_ref_size: int = 0
    flags: int = 0
    pair_ref: int = 0
    inputs: Ints = ()
    outputs: Ints = ()
    outgoings: Ints = ()
    name: Name | None = None
    cmd_cmd: int = 0
    cmd_backend: int = 0
    cmd_algorithm: int = -1
    cmd_info: bytes | None = None
    hint: bytes | None = None
    graph_ref: Ints = ()
    case_of_expr: int | None = None
    case_of_flags: int | None = None
    case_of_argument_offset: int | None = None
    case_of_argument_size: int | None = None
    p_while_expr: int | None = None
    p_while_input_size: int | None = None
    p_while_inputs: Ints = ()

    def __str__(self) -> str:
        return _describe("graph_exec_symbol", self.id, self.graph, self.name)

    @property
    def is_dead(self) -> bool:
        return bool(self.flags & _DEAD_EXEC)

    @property
    def command(self) -> str:
        """A loop is WHILE and a branch CASE_OF, though NNC has one command for both."""
        name = command_name(self.cmd_cmd)
        if name == "GRAPH" and self.flags & (WHILE | CASE_OF):
            return "WHILE" if self.flags & WHILE else "CASE_OF"
        return name


class BindRow(NamedTuple):
    """A bind without `data` only marks its tensor. `padding` follows the elements in the blob."""

    id: int
    graph: int
    type: int
    format: int
    datatype: int
    dim: Ints
    data: Array | None = None
    padding: bytes = b""

    def __str__(self) -> str:
        return _describe("tensor_bind", self.id, self.graph, None)


@dataclass
class SymbolicGraph:
    """One graph's tensor symbols and exec symbols (its nodes), each indexed by id."""

    row: GraphRow
    tensors: list[TensorRow] = field(default_factory=list)
    execs: list[ExecRow] = field(default_factory=list)

    def bases(self, ids: Ints) -> list[int]:
        """The tensors behind these slots, without empty slots, counters and dead tensors."""
        return [self.tensors[id].base for id in ids if id >= 0 and not self.tensors[id].is_dead]


class Tables(NamedTuple):
    """A whole file: its graphs by number, with parents before children, and its binds in order."""

    graphs: dict[int, SymbolicGraph]
    binds: list[BindRow]


def counter_level(slot: int) -> int | None:
    """For a slot that names a loop's counter, how many graphs further out that loop is."""
    level, rest = divmod(OWN_COUNTER - slot, 16)
    return level if level >= 0 and not rest else None


def short_name(text: str) -> Name | None:
    """The name, truncated to NNC's limit at a character boundary."""
    kept = text.encode(errors="replace")[:_MAX_NAME_BYTES]
    return Name(kept.decode(errors="ignore").encode()) or None


def _describe(table: str, id: int, graph: int, name: bytes | None) -> str:
    named = f" ({as_text(name)!r})" if name else ""
    return f"table {table}, id {id} of graph {graph}{named}"

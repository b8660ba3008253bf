"""A whole graph as NNC's rows."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tensorkiln.formats.nnc import codes
from tensorkiln.formats.nnc.codes import COMMANDS
from tensorkiln.formats.nnc.exporter import control
from tensorkiln.formats.nnc.exporter.builders import Book, Cell, Held, Holdings, Sheet, dims_of
from tensorkiln.formats.nnc.exporter.nodes import write_node
from tensorkiln.formats.nnc.exporter.rules.arithmetic import WhereLess
from tensorkiln.formats.nnc.rows import Name, Tables, short_name
from tensorkiln.graph import Graph, Node, Origin, Value
from tensorkiln.operators import Op, op_of
from tensorkiln.operators.control import Loop, Switch
from tensorkiln.operators.elementwise import Less, LessOrEqual, Where

_ROOM_FOR_A_NUMBER = 52  # bytes of a name


class Export(NamedTuple):
    """ccv can run the `tables` if there are no `obstacles`."""

    tables: Tables
    obstacles: dict[Origin, str]


def export_graph(graph: Graph) -> Export:
    """The binds start with the inputs and then the outputs, which have no data."""
    book = Book()
    root = book.root
    names = _distinct([*(x.name for x in graph.inputs), *graph.output_names])
    book.reserved.update(names)
    marked = []
    for value in graph.inputs:
        format = codes.NCHW if value.type.rank == 4 else codes.NHWC
        marked.append(root.declare(value.type, format=format))
        if fault := codes.misfit(value.type):
            book.obstacles[Origin("input", value.name)] = fault
    results = write_graph(root, graph, root.holding(marked, graph.inputs), graph.outputs)
    taken = set(marked)
    for name, held in zip(graph.output_names, results, strict=True):
        marked.append(_own_tensor(root, held, taken))
        taken.add(marked[-1])
        if fault := codes.misfit(held.type):
            book.obstacles[Origin("output", name)] = fault
    for id, short in zip(marked, names, strict=True):
        root.edit(id, name=short)
    book.binds[:0] = map(book.bind, marked)
    return Export(book.tables(), book.obstacles)


def export_nothing(fault: str) -> Export:
    """One custom command, for a model that is no graph."""
    book = Book()
    book.root.add(COMMANDS["CUSTOM"], "", (), ())
    return Export(book.tables(), {Origin("the model"): fault})


def _distinct(names: Iterable[str]) -> list[Name | None]:
    """Those that are the same once they are cut to length are told apart by their places."""
    chosen: dict[Name | None, None] = {}
    for place, name in enumerate(names):
        short = short_name(name)
        while short is None or short in chosen:
            stem = (short or b"")[:_ROOM_FOR_A_NUMBER].decode(errors="ignore")
            short, place = short_name(f"{stem}~{place}"), place + 1
        chosen[short] = None
    return list(chosen)


def _own_tensor(root: Sheet, held: Held, taken: set[int]) -> int:
    """An output is copied unless it is a whole tensor that a command wrote for it alone."""
    if isinstance(held.place, Cell) and held.place.id not in taken:
        row = root.tensors[held.place.id]
        if row.is_auto or row.dim == dims_of(held.type):
            return row.id
    target = root.declare(held.type)
    root.copy(held, target)
    return target


def write_graph(
    sheet: Sheet, graph: Graph, arguments: Sequence[Held], wanted: Sequence[Value]
) -> list[Held]:
    """Write the nodes that the wanted values need, and give where those values are held."""
    needed, steps = set(wanted), []
    for node in reversed(graph):
        if not needed.isdisjoint(node.outputs):
            op, operands = _step(node)
            steps.append((node, op, operands))
            needed.update(operands)
    held = Holdings(zip(graph.inputs, arguments, strict=True))
    for node, op, operands in reversed(steps):
        given = held.of(operands)
        if isinstance(op, Loop) and control.has_sub_graphs(node):
            results = control.write_loop(sheet, node, op, given, write_graph)
        elif isinstance(op, Switch) and control.has_sub_graphs(node):
            results = control.write_switch(sheet, node, op, given, write_graph)
        else:
            results = write_node(sheet, node, op, given)
        held.update(zip(node.outputs, results, strict=True))
    return held.of(wanted)


def _step(node: Node) -> tuple[Op, Sequence[Value]]:
    """NNC has no bools. Predicates take the place of conditions, and masks that of comparisons."""
    op, inputs = op_of(node), node.inputs
    if control.has_sub_graphs(node):
        deciding = control.deciding_values(inputs[0]) if isinstance(op, Switch) else []
        return op, [*deciding, *inputs[1:]]
    comparison = inputs[0].producer if isinstance(op, Where) else None
    if comparison and isinstance(comparison.op, Less | LessOrEqual):
        or_equal = isinstance(comparison.op, LessOrEqual)
        return WhereLess(or_equal), [*comparison.inputs, *inputs[1:]]
    return op, inputs

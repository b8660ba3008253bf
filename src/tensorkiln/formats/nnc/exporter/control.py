"""Loops and branches as NNC's sub-graphs. Whoever runs them in ccv attaches their predicates."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tensorkiln.formats.nnc import codes, rows
from tensorkiln.formats.nnc.codes import COMMANDS
from tensorkiln.formats.nnc.exporter.builders import Held, Sheet
from tensorkiln.graph import Graph, Node, Value
from tensorkiln.operators.control import Loop, Switch

WriteGraph: TypeAlias = Callable[[Sheet, Graph, Sequence[Held], Sequence[Value]], list[Held]]

_PREDICATE = "NNC's tables hold no predicates"


def has_sub_graphs(node: Node) -> bool:
    """Whether NNC can express a node as a loop or a branch."""
    if not isinstance(node.op, Loop | Switch) or node.op.defines or not node.outputs:
        return False
    return not any(codes.misfit(value.type) for value in (*node.inputs[1:], *node.outputs))


def deciding_values(index: Value) -> list[Value]:
    """What a branch's predicate is given: the inputs and floats that its index follows from."""
    pending, seen, found = [index], {index}, []
    for value in pending:
        if value.producer and not value.dtype.is_float:
            pending += [it for it in dict.fromkeys(value.producer.inputs) if it not in seen]
            seen.update(value.producer.inputs)
        elif not value.is_constant:
            found.append(value)
    return found


def write_loop(
    sheet: Sheet, node: Node, op: Loop, operands: Sequence[Held], write_graph: WriteGraph
) -> list[Held]:
    """The predicate comes first in each round, and is given the counter and the state."""
    starts = []
    for held in operands[: op.carried]:
        starts.append(sheet.declare(held.type))
        sheet.copy(held, starts[-1])
    body = Sheet(sheet.book, sheet)
    pause = body.add(COMMANDS["NOOP"], "", (), ())
    body.row = body.row._replace(breakpoint_size=1, breakpoints=(pause,))
    state = [sheet.held(id, held.type) for id, held in zip(starts, operands, strict=False)]
    destinations = list(map(body.base, state))
    results = write_graph(body, op.body, [*state, *operands[op.carried :]], op.body.outputs[1:])
    outputs = [sheet.declare(value.type, value.name) for value in node.outputs]
    for destination, held, output in zip(destinations, results, outputs, strict=True):
        source = body.link(output)
        body.copy(held, source)
        body.edit(destination, assign_ref=source + 1)
        body.edit(source, r_assign_ref=destination + 1)
    arguments = (rows.OWN_COUNTER, *destinations)
    columns = {"p_while_expr": 0, "p_while_input_size": len(arguments), "p_while_inputs": arguments}
    return _write_owner(sheet, node, [body], [], outputs, flags=rows.WHILE, **columns)


def write_switch(
    sheet: Sheet, node: Node, op: Switch, operands: Sequence[Held], write_graph: WriteGraph
) -> list[Held]:
    """The operands are the deciding values, and then the branches' arguments."""
    deciding = len(operands) - len(node.inputs[1:])
    defaults, outputs, branches = [], [], []
    for value in node.outputs:
        defaults.append(sheet.declare(value.type))
        outputs.append(sheet.declare(value.type, value.name))
        sheet.add(COMMANDS["SET"], "", (), (defaults[-1],))
        sheet.edit(defaults[-1], r_bypass_ref=outputs[-1] + 1)
        sheet.edit(outputs[-1], bypass_ref=defaults[-1] + 1)
    for graph in op.branches:
        branches.append(branch := Sheet(sheet.book, sheet))
        results = write_graph(branch, graph, operands[deciding:], graph.outputs)
        for held, output in zip(results, outputs, strict=True):
            branch.copy(held, branch.link(output))
    leading = [*defaults, *map(sheet.symbol, operands[:deciding])]
    columns = {
        "case_of_expr": 0,
        "case_of_flags": 0,
        "case_of_argument_offset": len(defaults),
        "case_of_argument_size": deciding,
    }
    return _write_owner(sheet, node, branches, leading, outputs, flags=rows.CASE_OF, **columns)


def _write_owner(
    sheet: Sheet,
    node: Node,
    children: list[Sheet],
    leading: list[int],
    outputs: list[int],
    **columns: Any,
) -> list[Held]:
    sheet.book.obstacles.setdefault(node.origin, _PREDICATE)
    shared = dict.fromkeys(id for child in children for id in child.shared if id not in leading)
    refs = tuple(child.row.p_idx for child in children)
    columns |= {"graph_ref": refs, "graph_ref_size": len(refs)}
    owner = sheet.add(
        COMMANDS["GRAPH"], node.origin.name, (*leading, *shared), tuple(outputs), **columns
    )
    for child in children:
        child.row = child.row._replace(exec_idx=owner + 1)
    return sheet.holding(outputs, node.outputs)

"""Exporting a graph node by node: as commands, as sub-graphs, or else as custom commands."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tensorkiln.errors import RunError
from tensorkiln.formats.nnc import codes, rows
from tensorkiln.formats.nnc.codes import COMMANDS
from tensorkiln.formats.nnc.exporter.builders import (
    FileBuilder,
    GraphBuilder,
    TensorRef,
    TensorRefs,
    TensorSymbol,
    dims_of,
)
from tensorkiln.formats.nnc.exporter.lowering import Inexpressible, lower
from tensorkiln.formats.nnc.exporter.rules.arithmetic import WhereLess  # registers all rules
from tensorkiln.formats.nnc.opaque import ANY_FORMAT, EMPTY_SLOT, Opaque
from tensorkiln.formats.nnc.rows import NO_TENSOR, Name, Tables, short_name
from tensorkiln.graph import Graph, Node, Origin, Value, sizes
from tensorkiln.operators import Op, op_of
from tensorkiln.operators.control import Loop, Switch
from tensorkiln.operators.elementwise import Less, LessOrEqual, Where
from tensorkiln.operators.inference import compute
from tensorkiln.operators.movement import Concat, Reshape, Slice
from tensorkiln.tensor.dtypes import Array

_MAX_FOLDED_BYTES = 2**20
_MAX_STEM_BYTES = 52  # leaves room in a name for a suffix


class Export(NamedTuple):
    """`unsupported` has the reason for each node of the `tables` that ccv cannot run."""

    tables: Tables
    unsupported: dict[Origin, str]


def export_graph(graph: Graph) -> Export:
    """The binds start with the inputs and then the outputs, which have no data."""
    file = FileBuilder()
    root = file.root
    names = _unique_names([*(x.name for x in graph.inputs), *graph.output_names])
    file.reserved.update(names)
    interface = []
    for value in graph.inputs:
        format = codes.NCHW if value.type.rank == 4 else codes.NHWC
        interface.append(root.declare(value.type, format=format))
        if reason := codes.why_unsupported(value.type):
            file.unsupported[Origin("input", value.name)] = reason
    results = _write_graph(root, graph, root.refs(interface, graph.inputs), graph.outputs)
    taken = set(interface)
    for name, ref in zip(graph.output_names, results, strict=True):
        interface.append(_output_symbol(root, ref, taken))
        taken.add(interface[-1])
        if reason := codes.why_unsupported(ref.type):
            file.unsupported[Origin("output", name)] = reason
    for id, short in zip(interface, names, strict=True):
        root.edit(id, name=short)
    file.binds[:0] = map(file.bind, interface)
    return Export(file.tables(), file.unsupported)


def export_nothing(reason: str) -> Export:
    """A single custom command, for a model that cannot be stored as a graph."""
    file = FileBuilder()
    file.root.add_exec(COMMANDS["CUSTOM"], "", (), ())
    return Export(file.tables(), {Origin("the model"): reason})


def _unique_names(names: Iterable[str]) -> list[Name | None]:
    """Names that collide after truncation get their position as a suffix."""
    chosen: dict[Name | None, None] = {}
    for position, name in enumerate(names):
        short = short_name(name)
        while short is None or short in chosen:
            stem = (short or b"")[:_MAX_STEM_BYTES].decode(errors="ignore")
            short, position = short_name(f"{stem}~{position}"), position + 1
        chosen[short] = None
    return list(chosen)


def _output_symbol(root: GraphBuilder, ref: TensorRef, taken: set[int]) -> int:
    """Each output needs a whole tensor symbol of its own, so it is copied if it has none."""
    if isinstance(ref.storage, TensorSymbol) and ref.storage.id not in taken:
        row = root.tensors[ref.storage.id]
        if row.is_auto or row.dim == dims_of(ref.type):
            return row.id
    target = root.declare(ref.type)
    root.copy(ref, target)
    return target


def _write_graph(
    builder: GraphBuilder, graph: Graph, arguments: Sequence[TensorRef], wanted: Sequence[Value]
) -> list[TensorRef]:
    """Write the nodes that the wanted values depend on, and return references to those values."""
    needed, steps = set(wanted), []
    for node in reversed(graph):
        if not needed.isdisjoint(node.outputs):
            op, operands = _operator_and_operands(node)
            steps.append((node, op, operands))
            needed.update(operands)
    refs = TensorRefs(zip(graph.inputs, arguments, strict=True))
    for node, op, operands in reversed(steps):
        given = refs.of(operands)
        if isinstance(op, Loop) and _has_sub_graphs(node):
            results = _write_loop(builder, node, op, given)
        elif isinstance(op, Switch) and _has_sub_graphs(node):
            results = _write_switch(builder, node, op, given)
        else:
            results = _write_node(builder, node, op, given)
        refs.update(zip(node.outputs, results, strict=True))
    return refs.of(wanted)


def _operator_and_operands(node: Node) -> tuple[Op, Sequence[Value]]:
    """NNC has no bools, so predicates replace conditions, and masks replace comparisons."""
    op, inputs = op_of(node), node.inputs
    if _has_sub_graphs(node):
        predicate_inputs = _predicate_inputs(inputs[0]) if isinstance(op, Switch) else []
        return op, [*predicate_inputs, *inputs[1:]]
    comparison = inputs[0].producer if isinstance(op, Where) else None
    if comparison and isinstance(comparison.op, Less | LessOrEqual):
        or_equal = isinstance(comparison.op, LessOrEqual)
        return WhereLess(or_equal), [*comparison.inputs, *inputs[1:]]
    return op, inputs


def _write_node(
    builder: GraphBuilder, node: Node, op: Op, operands: Sequence[TensorRef]
) -> list[TensorRef]:
    types = (*(it.type for it in operands), *(value.type for value in node.outputs))
    reason = next(filter(None, map(codes.why_unsupported, types)), None)
    if not reason and op.symbols:
        reason = codes.NO_FREE_SIZES
    if not reason:
        try:
            return _write_lowered(builder, node, op, operands)
        except Inexpressible as error:
            reason = str(error)
    return _folded(node, op, operands) or _write_custom(builder, node, operands, reason)


def _write_custom(
    builder: GraphBuilder, node: Node, operands: Sequence[TensorRef], reason: str
) -> list[TensorRef]:
    """A placeholder for a node that only tensorkiln's own tables describe."""
    builder.file.unsupported.setdefault(node.origin, reason)
    inputs = tuple(map(builder.base, operands))
    outputs = tuple(builder.declare(value.type, value.name) for value in node.outputs)
    builder.add_exec(COMMANDS["CUSTOM"], node.origin.name or node.origin.operator, inputs, outputs)
    return builder.refs(outputs, node.outputs)


def _array_in(ref: TensorRef) -> Array | None:
    if isinstance(ref.storage, TensorSymbol):
        return None
    return ref.storage.array.reshape(sizes.fixed(ref.type.shape))


def _folded(node: Node, op: Op, operands: Sequence[TensorRef]) -> list[TensorRef]:
    """The results as constants, if the operands are constants and the results are small."""
    arrays = [array for it in operands if (array := _array_in(it)) is not None]
    if len(arrays) < len(operands) or not op.is_foldable or op.symbols:
        return []
    if not sizes.at_most(sizes.total(x.type.nbytes for x in node.outputs), _MAX_FOLDED_BYTES):
        return []
    try:
        return list(map(TensorRef.constant, compute(op, arrays, [x.dtype for x in node.outputs])))
    except RunError:
        return []


def _write_lowered(
    builder: GraphBuilder, node: Node, op: Op, operands: Sequence[TensorRef]
) -> list[TensorRef]:
    inputs = [Value(it.type, "", _array_in(it)) for it in operands]
    graph = lower(op, inputs)
    refs = TensorRefs(zip(inputs, operands, strict=True))
    for inner, outer in zip(graph.outputs, node.outputs, strict=True):
        inner.name = outer.name
    for step in graph:
        if isinstance(step.op, Reshape):
            refs[step.output] = refs[step.inputs[0]]._replace(type=step.output.type)
        elif any(value.array is None for value in step.outputs):
            ids = _write_step(builder, step, refs.of(step.inputs), node.origin)
            refs.update(zip(step.outputs, builder.refs(ids, step.outputs), strict=True))
    return refs.of(graph.outputs)


def _write_step(
    builder: GraphBuilder, step: Node, operands: list[TensorRef], origin: Origin
) -> list[int]:
    op = op_of(step)
    if isinstance(op, Opaque):
        return _write_command(builder, op, operands, step, origin.name)
    assert isinstance(op, Slice | Concat)
    result = builder.ref(builder.declare(step.output.type, step.output.name), step.output.type)

    def slice_alias(whole: TensorRef, start: int, count: int, stride: int = 1) -> int:
        shape, axis = sizes.fixed(whole.type.shape), whole.type.axis(op.axis)
        outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
        strides = (shape[axis] * inner, stride * inner, 1)
        offsets = (0, start // stride, start % stride * inner)
        return builder.alias(builder.base(whole), (outer, count, inner), strides, offsets)

    if isinstance(op, Slice):
        start, count, stride = sizes.fixed((op.start, op.count, op.step))
        taken = slice_alias(operands[0], start, count, stride if count > 1 else 1)
        copies = [(taken, slice_alias(result, 0, count))]
    else:
        copies, start = [], 0
        for piece in operands:
            (count,) = sizes.fixed([piece.type.shape[op.axis]])
            copies.append((slice_alias(piece, 0, count), slice_alias(result, start, count)))
            start += count
    for source, target in copies:
        builder.add_exec(COMMANDS["FORMAT_TRANSFORM"], origin.name, (source,), (target,))
    return [builder.base(result)]


def _write_command(
    builder: GraphBuilder, op: Opaque, operands: list[TensorRef], step: Node, name: str
) -> list[int]:
    """A slot of ANY_FORMAT takes the format of the first input that is not a constant."""
    symbols = (it.storage for it in operands if isinstance(it.storage, TensorSymbol))
    default = next((it.builder.tensors[it.id].format for it in symbols), ANY_FORMAT) or codes.NHWC
    reading = iter(operands)
    inputs = tuple(
        NO_TENSOR if format == EMPTY_SLOT else builder.symbol(next(reading), format or default)
        for format in op.reads
    )
    outputs = [NO_TENSOR] * len(op.writes)
    filled = [slot for slot, format in enumerate(op.writes) if format != EMPTY_SLOT]
    for slot, value in zip(filled, step.outputs, strict=True):
        outputs[slot] = builder.declare(value.type, value.name, op.writes[slot] or default)
    blocks = {"cmd_info": bytes.fromhex(op.info), "hint": bytes.fromhex(op.hint)}
    builder.add_exec(op.code, name, inputs, tuple(outputs), **blocks)
    return [outputs[slot] for slot in filled]


def _has_sub_graphs(node: Node) -> bool:
    """Whether NNC can express a node as a loop or a branch."""
    if not isinstance(node.op, Loop | Switch) or node.op.defines or not node.outputs:
        return False
    return not any(codes.why_unsupported(value.type) for value in (*node.inputs[1:], *node.outputs))


def _predicate_inputs(index: Value) -> list[Value]:
    """What a branch's predicate is given: the inputs and floats that its index is computed from."""
    pending, seen, found = [index], {index}, []
    for value in pending:
        if value.producer and not value.dtype.is_float:
            pending += [it for it in dict.fromkeys(value.producer.inputs) if it not in seen]
            seen.update(value.producer.inputs)
        elif not value.is_constant:
            found.append(value)
    return found


def _write_loop(
    builder: GraphBuilder, node: Node, op: Loop, operands: Sequence[TensorRef]
) -> list[TensorRef]:
    """The breakpoint opens each iteration. The predicate is given the counter and the state."""
    starts = []
    for ref in operands[: op.carried]:
        starts.append(builder.declare(ref.type))
        builder.copy(ref, starts[-1])
    body = GraphBuilder(builder.file, builder)
    breakpoint_id = body.add_exec(COMMANDS["NOOP"], "", (), ())
    body.row = body.row._replace(breakpoint_size=1, breakpoints=(breakpoint_id,))
    state = [builder.ref(id, ref.type) for id, ref in zip(starts, operands, strict=False)]
    destinations = list(map(body.base, state))
    results = _write_graph(body, op.body, [*state, *operands[op.carried :]], op.body.outputs[1:])
    outputs = [builder.declare(value.type, value.name) for value in node.outputs]
    for destination, ref, output in zip(destinations, results, outputs, strict=True):
        source = body.link(output)
        body.copy(ref, source)
        body.edit(destination, assign_ref=source + 1)
        body.edit(source, r_assign_ref=destination + 1)
    arguments = (rows.OWN_COUNTER, *destinations)
    columns = {"p_while_expr": 0, "p_while_input_size": len(arguments), "p_while_inputs": arguments}
    return _write_graph_command(builder, node, [body], [], outputs, flags=rows.WHILE, **columns)


def _write_switch(
    builder: GraphBuilder, node: Node, op: Switch, operands: Sequence[TensorRef]
) -> list[TensorRef]:
    """The operands are the predicate's inputs, and then the branches' arguments."""
    count = len(operands) - len(node.inputs[1:])
    defaults, outputs, branches = [], [], []
    for value in node.outputs:
        defaults.append(builder.declare(value.type))
        outputs.append(builder.declare(value.type, value.name))
        builder.add_exec(COMMANDS["SET"], "", (), (defaults[-1],))
        builder.edit(defaults[-1], r_bypass_ref=outputs[-1] + 1)
        builder.edit(outputs[-1], bypass_ref=defaults[-1] + 1)
    for graph in op.branches:
        branches.append(branch := GraphBuilder(builder.file, builder))
        results = _write_graph(branch, graph, operands[count:], graph.outputs)
        for ref, output in zip(results, outputs, strict=True):
            branch.copy(ref, branch.link(output))
    leading = [*defaults, *map(builder.symbol, operands[:count])]
    columns = {
        "case_of_expr": 0,
        "case_of_flags": 0,
        "case_of_argument_offset": len(defaults),
        "case_of_argument_size": count,
    }
    return _write_graph_command(
        builder, node, branches, leading, outputs, flags=rows.CASE_OF, **columns
    )


def _write_graph_command(
    builder: GraphBuilder,
    node: Node,
    children: list[GraphBuilder],
    leading: list[int],
    outputs: list[int],
    **columns: Any,
) -> list[TensorRef]:
    builder.file.unsupported.setdefault(node.origin, codes.NO_PREDICATES)
    shared = dict.fromkeys(id for child in children for id in child.shared if id not in leading)
    refs = tuple(child.row.p_idx for child in children)
    columns |= {"graph_ref": refs, "graph_ref_size": len(refs)}
    owner = builder.add_exec(
        COMMANDS["GRAPH"], node.origin.name, (*leading, *shared), tuple(outputs), **columns
    )
    for child in children:
        child.row = child.row._replace(exec_idx=owner + 1)
    return builder.refs(outputs, node.outputs)

"""The rows for one node: NNC's commands, or a custom one where they cannot express it."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tensorkiln.errors import RunError
from tensorkiln.formats.nnc import codes
from tensorkiln.formats.nnc.codes import COMMANDS
from tensorkiln.formats.nnc.exporter.builders import Cell, Held, Holdings, Sheet
from tensorkiln.formats.nnc.exporter.lowering import Inexpressible, spelled
from tensorkiln.formats.nnc.opaque import ANY_FORMAT, EMPTY_SLOT, Opaque
from tensorkiln.formats.nnc.rows import NO_TENSOR
from tensorkiln.graph import Node, Origin, Value, sizes
from tensorkiln.operators import Op, op_of
from tensorkiln.operators.inference import compute
from tensorkiln.operators.movement import Concat, Reshape, Slice
from tensorkiln.tensor.dtypes import Array

_LARGEST_FOLDED = 2**20  # bytes


def write_node(sheet: Sheet, node: Node, op: Op, operands: Sequence[Held]) -> list[Held]:
    types = (*(it.type for it in operands), *(value.type for value in node.outputs))
    fault = next(filter(None, map(codes.misfit, types)), None)
    if not fault and op.symbols:
        fault = codes.NO_FREE_SIZES
    if not fault:
        try:
            return _write_spelled(sheet, node, op, operands)
        except Inexpressible as lack:
            fault = str(lack)
    return _folded(node, op, operands) or _write_custom(sheet, node, operands, fault)


def _write_custom(sheet: Sheet, node: Node, operands: Sequence[Held], fault: str) -> list[Held]:
    """It stands for a node that only the extra tables describe."""
    sheet.book.obstacles.setdefault(node.origin, fault)
    inputs = tuple(map(sheet.base, operands))
    outputs = tuple(sheet.declare(value.type, value.name) for value in node.outputs)
    sheet.add(COMMANDS["CUSTOM"], node.origin.name or node.origin.operator, inputs, outputs)
    return sheet.holding(outputs, node.outputs)


def _array_in(held: Held) -> Array | None:
    if isinstance(held.place, Cell):
        return None
    return held.place.array.reshape(sizes.fixed(held.type.shape))


def _folded(node: Node, op: Op, operands: Sequence[Held]) -> list[Held]:
    """The results as constants, if they are small and follow from constants."""
    if any(isinstance(it.place, Cell) for it in operands) or not op.is_foldable or op.symbols:
        return []
    arrays = [array for it in operands if (array := _array_in(it)) is not None]
    if not sizes.at_most(sizes.total(x.type.nbytes for x in node.outputs), _LARGEST_FOLDED):
        return []
    try:
        return list(map(Held.constant, compute(op, arrays, [x.dtype for x in node.outputs])))
    except RunError:
        return []


def _write_spelled(sheet: Sheet, node: Node, op: Op, operands: Sequence[Held]) -> list[Held]:
    inputs = [Value(it.type, "", _array_in(it)) for it in operands]
    graph = spelled(op, inputs)
    held = Holdings(zip(inputs, operands, strict=True))
    for inner, outer in zip(graph.outputs, node.outputs, strict=True):
        inner.name = outer.name
    for step in graph:
        if isinstance(step.op, Reshape):
            held[step.output] = held[step.inputs[0]]._replace(type=step.output.type)
        elif any(value.array is None for value in step.outputs):
            ids = _write_step(sheet, step, held.of(step.inputs), node.origin)
            held.update(zip(step.outputs, sheet.holding(ids, step.outputs), strict=True))
    return held.of(graph.outputs)


def _write_step(sheet: Sheet, step: Node, operands: list[Held], origin: Origin) -> list[int]:
    op = op_of(step)
    if isinstance(op, Opaque):
        return _write_command(sheet, op, operands, step.outputs, origin.name)
    assert isinstance(op, Slice | Concat)
    result = sheet.held(sheet.declare(step.output.type, step.output.name), step.output.type)

    def stretch(whole: Held, start: int, count: int, stride: int = 1) -> int:
        shape, axis = sizes.fixed(whole.type.shape), whole.type.axis(op.axis)
        outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
        strides = (shape[axis] * inner, stride * inner, 1)
        offsets = (0, start // stride, start % stride * inner)
        return sheet.alias(sheet.base(whole), (outer, count, inner), strides, offsets)

    if isinstance(op, Slice):
        start, count, stride = sizes.fixed((op.start, op.count, op.step))
        taken = stretch(operands[0], start, count, stride if count > 1 else 1)
        copies = [(taken, stretch(result, 0, count))]
    else:
        copies, start = [], 0
        for piece in operands:
            (count,) = sizes.fixed([piece.type.shape[op.axis]])
            copies.append((stretch(piece, 0, count), stretch(result, start, count)))
            start += count
    for source, target in copies:
        sheet.add(COMMANDS["FORMAT_TRANSFORM"], origin.name, (source,), (target,))
    return [sheet.base(result)]


def _write_command(
    sheet: Sheet, op: Opaque, operands: list[Held], results: Sequence[Value], name: str
) -> list[int]:
    """Tensors that may have any format take that of the first input that is no constant."""
    cells = (it.place for it in operands if isinstance(it.place, Cell))
    usual = next((cell.sheet.tensors[cell.id].format for cell in cells), ANY_FORMAT) or codes.NHWC
    reading = iter(operands)
    inputs = tuple(
        NO_TENSOR if format == EMPTY_SLOT else sheet.symbol(next(reading), format or usual)
        for format in op.reads
    )
    outputs = [NO_TENSOR] * len(op.writes)
    filled = [slot for slot, format in enumerate(op.writes) if format != EMPTY_SLOT]
    for slot, value in zip(filled, results, strict=True):
        outputs[slot] = sheet.declare(value.type, value.name, op.writes[slot] or usual)
    blocks = {"cmd_info": bytes.fromhex(op.info), "hint": bytes.fromhex(op.hint)}
    sheet.add(op.code, name, inputs, tuple(outputs), **blocks)
    return [outputs[slot] for slot in filled]

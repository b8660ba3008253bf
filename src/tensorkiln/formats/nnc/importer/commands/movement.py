"""Commands that fill, copy, convert or rearrange tensors, on one device or among several."""

from __future__ import annotations

from functools import reduce

from tensorkiln.errors import FormatError, UnsupportedError
from tensorkiln.formats.nnc.codes import AXIS_ORDERS
from tensorkiln.formats.nnc.importer.context import CommandContext, converts, converts_backward
from tensorkiln.operators import Term
from tensorkiln.operators.elementwise import Add, Bitcast
from tensorkiln.operators.indexing import Put
from tensorkiln.tensor.dtypes import DType

_FLOAT16_OVERFLOW = 2.0**16


def reformatted(x: Term, source: int, target: int) -> Term:
    """An image of rank 3 has no axis for the batch."""
    if source == target or x.rank == 1:
        return x
    if not {source, target} <= AXIS_ORDERS.keys():
        raise FormatError(f"one of the formats {source} and {target} is not NNC's")
    if x.rank not in (3, 4):
        raise UnsupportedError(f"a tensor of rank {x.rank} has no axis for its channels")
    absent = "N" if x.rank == 3 else ""
    old, new = (AXIS_ORDERS[format].replace(absent, "") for format in (source, target))
    return x if old == new else x.transpose(*map(old.index, new))


def converted(x: Term, dtype: DType) -> Term:
    """NNC rounds toward zero when it narrows to float16."""
    if dtype is not DType.float16 or x.dtype is dtype:
        return x.astype(dtype)
    single = x.astype(DType.float32)
    nearest, size = single.astype(dtype), abs(single)
    too_far = (abs(nearest.astype(DType.float32)) > size) & (size < _FLOAT16_OVERFLOW)
    return Bitcast(dtype)(Bitcast(DType.int16)(nearest) - too_far.astype(DType.int16))


@converts("NOOP")
def nothing(cmd: CommandContext) -> list[Term | None]:
    outputs = enumerate(cmd.row.outputs)
    return [cmd.scope.prior_contents(id) if cmd.has_output(slot) else None for slot, id in outputs]


@converts("SET", "SET_BACKWARD")
def fill(cmd: CommandContext) -> list[Term | None]:
    number = cmd["a0"] if cmd.row.command == "SET" else 0
    scalar = cmd.scope.writer.constant(number, DType.float32)
    slots = range(len(cmd.row.outputs))
    types = [cmd.output_type(slot) if cmd.has_output(slot) else None for slot in slots]
    return [converted(scalar, it.dtype).expand(it.shape) if it else None for it in types]


def _pairs(cmd: CommandContext) -> list[tuple[int, Term | None]]:
    """Each output slot, with the input of the same slot, or None if the output is unused."""
    slots = range(len(cmd.row.outputs))
    return [(slot, cmd.input(slot) if cmd.has_output(slot) else None) for slot in slots]


@converts("DATA_TRANSFER", "DATA_TRANSFER_BACKWARD")
def transfer(cmd: CommandContext) -> list[Term | None]:
    return [x for _, x in _pairs(cmd)]


@converts("DATATYPE_CONVERSION", "DATATYPE_CONVERSION_BACKWARD")
def convert(cmd: CommandContext) -> list[Term | None]:
    return [x and converted(x, cmd.output_type(slot, slot).dtype) for slot, x in _pairs(cmd)]


@converts("FORMAT_TRANSFORM", "FORMAT_TRANSFORM_BACKWARD")
def reformat(cmd: CommandContext) -> list[Term | None]:
    return [
        x and reformatted(x, cmd.input_format(slot), cmd.output_format(slot))
        for slot, x in _pairs(cmd)
    ]


@converts("TRANSPOSE", "TRANSPOSE_BACKWARD")
def transpose(cmd: CommandContext) -> list[Term | None]:
    def swapped(x: Term) -> Term:
        first, second = map(x.type.axis, cmd["axes"])
        swaps = {first: second, second: first}
        return x.transpose(*(swaps.get(axis, axis) for axis in range(x.rank)))

    return [x and swapped(x) for _, x in _pairs(cmd)]


@converts("INDEX_SELECT")
def select(cmd: CommandContext) -> Term:
    if cmd.input(1).dtype.is_float:
        raise UnsupportedError("indices that are floats, which blend two rows, are not supported")
    return cmd.input(0).gather(cmd.input(1))


@converts_backward("INDEX_SELECT")
def select_gradient(cmd: CommandContext, slot: int) -> Term:
    zeros = cmd.zero_gradient(slot, 1 + slot)
    return zeros if slot else Put("add")(zeros, cmd.input(0), cmd.input(2))


@converts("COMM_BROADCAST", "COMM_REDUCE_BACKWARD")
def broadcast(cmd: CommandContext) -> list[Term]:
    return [cmd.input(0)] * len(cmd.row.outputs)


@converts("COMM_REDUCE", "COMM_ALLREDUCE")
def total(cmd: CommandContext) -> list[Term]:
    """COMM_REDUCE promises the sum only in its first output."""
    return [reduce(Add(), cmd.inputs())] * len(cmd.row.outputs)


@converts("COMM_ALLREDUCE_BACKWARD")
def total_gradient(cmd: CommandContext) -> list[Term]:
    devices = len(cmd.row.outputs)
    return [reduce(Add(), cmd.inputs(0, devices))] * devices


@converts("COMM_BROADCAST_BACKWARD")
def broadcast_gradient(cmd: CommandContext) -> Term:
    return reduce(Add(), cmd.inputs(0, len(cmd.row.inputs) // 2))

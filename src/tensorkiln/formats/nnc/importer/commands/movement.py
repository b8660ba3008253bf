"""Commands that fill, copy, convert or rearrange tensors, on one device or among several."""

from __future__ import annotations

from functools import reduce

from tensorkiln.errors import FormatError, UnsupportedError
from tensorkiln.formats.nnc.codes import AXIS_ORDERS
from tensorkiln.formats.nnc.importer.context import Call, command, gradient, zeros_for
from tensorkiln.operators import Term
from tensorkiln.operators.elementwise import Add, Bitcast
from tensorkiln.operators.indexing import Put
from tensorkiln.tensor.dtypes import DType

_BEYOND_FLOAT16 = 2.0**16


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
    too_far = (abs(nearest.astype(DType.float32)) > size) & (size < _BEYOND_FLOAT16)
    return Bitcast(dtype)(Bitcast(DType.int16)(nearest) - too_far.astype(DType.int16))


@command("NOOP")
def nothing(call: Call) -> list[Term | None]:
    outputs = enumerate(call.row.outputs)
    return [call.scope.background(id) if call.wants(slot) else None for slot, id in outputs]


@command("SET", "SET_BACKWARD")
def fill(call: Call) -> list[Term | None]:
    number = call["a0"] if call.row.command == "SET" else 0
    scalar = call.scope.writer.constant(number, DType.float32)
    slots = range(len(call.row.outputs))
    types = [call.output_type(slot) if call.wants(slot) else None for slot in slots]
    return [converted(scalar, it.dtype).expand(it.shape) if it else None for it in types]


def _pairs(call: Call) -> list[tuple[int, Term | None]]:
    """Each output's slot, with the input in the same one if it is wanted."""
    slots = range(len(call.row.outputs))
    return [(slot, call.input(slot) if call.wants(slot) else None) for slot in slots]


@command("DATA_TRANSFER", "DATA_TRANSFER_BACKWARD")
def transfer(call: Call) -> list[Term | None]:
    return [x for _, x in _pairs(call)]


@command("DATATYPE_CONVERSION", "DATATYPE_CONVERSION_BACKWARD")
def convert(call: Call) -> list[Term | None]:
    return [x and converted(x, call.output_type(slot, slot).dtype) for slot, x in _pairs(call)]


@command("FORMAT_TRANSFORM", "FORMAT_TRANSFORM_BACKWARD")
def reformat(call: Call) -> list[Term | None]:
    return [
        x and reformatted(x, call.input_format(slot), call.output_format(slot))
        for slot, x in _pairs(call)
    ]


@command("TRANSPOSE", "TRANSPOSE_BACKWARD")
def transpose(call: Call) -> list[Term | None]:
    def swapped(x: Term) -> Term:
        first, second = map(x.type.axis, call["axes"])
        swaps = {first: second, second: first}
        return x.transpose(*(swaps.get(axis, axis) for axis in range(x.rank)))

    return [x and swapped(x) for _, x in _pairs(call)]


@command("INDEX_SELECT")
def select(call: Call) -> Term:
    if call.input(1).dtype.is_float:
        raise UnsupportedError("indices that are floats, which blend two rows, are not supported")
    return call.input(0).gather(call.input(1))


@gradient("INDEX_SELECT")
def select_gradient(call: Call, slot: int) -> Term:
    zeros = zeros_for(call, slot, 1 + slot)
    return zeros if slot else Put("add")(zeros, call.input(0), call.input(2))


@command("COMM_BROADCAST", "COMM_REDUCE_BACKWARD")
def broadcast(call: Call) -> list[Term]:
    return [call.input(0)] * len(call.row.outputs)


@command("COMM_REDUCE", "COMM_ALLREDUCE")
def total(call: Call) -> list[Term]:
    """COMM_REDUCE promises the sum only in its first output."""
    return [reduce(Add(), call.inputs())] * len(call.row.outputs)


@command("COMM_ALLREDUCE_BACKWARD")
def total_gradient(call: Call) -> list[Term]:
    devices = len(call.row.outputs)
    return [reduce(Add(), call.inputs(0, devices))] * devices


@command("COMM_BROADCAST_BACKWARD")
def broadcast_gradient(call: Call) -> Term:
    return reduce(Add(), call.inputs(0, len(call.row.inputs) // 2))

"""ONNX's integers of 4 and 2 bits, and its 8-bit floats, which a graph holds as bytes.

The integers are stored packed, and computed with one to a byte. Nothing in a value's type tells any
of these from int8 or uint8, so the import records what it is, and lets it reach only the operators
that are known to treat it rightly.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.onnx.context import NodeContext
from tensorkiln.formats.onnx.protos import SparseTensorProto, TensorProto
from tensorkiln.formats.onnx.registry import MICROSOFT
from tensorkiln.formats.onnx.scopes import Scope
from tensorkiln.formats.onnx.source import as_text
from tensorkiln.formats.onnx.tensors import NARROW_TYPES
from tensorkiln.formats.onnx.values import OnnxValue
from tensorkiln.graph import Origin, Value
from tensorkiln.operators import Writer
from tensorkiln.operators.packed_codes import Unpack

# These pass their first input's elements on, and so its type.
_MOVERS = {
    ("", name) for name in ("Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
}

# The inputs of each operator that may be of such a type.
_PORTS = {
    **dict.fromkeys([*_MOVERS, ("", "Cast"), ("", "Shape"), ("", "Size")], (0,)),
    **{(domain, "QuantizeLinear"): (2,) for domain in ("", MICROSOFT)},
    **{(domain, "DequantizeLinear"): (0, 2) for domain in ("", MICROSOFT)},
    (MICROSOFT, "GatherBlockQuantized"): (0, 3),
}


def stored_value(scope: Scope, tensor: TensorProto | SparseTensorProto, name: str = "") -> Value:
    """A constant, or else the codes that are unpacked from one."""
    reader, name = scope.model.tensors, as_text(name)
    if isinstance(tensor, SparseTensorProto) or tensor.data_type not in NARROW_TYPES:
        writer = Writer(scope.graph, origin=Origin("Constant", name))
        value = writer.constant(reader.read(tensor)).value
        value.name = name
        return value
    data, shape = reader.read_as_stored(tensor), tuple(tensor.dims)
    type = NARROW_TYPES[tensor.data_type]
    bits = type.bits
    if shape and shape[-1] * bits % 8 == 0:
        data, count = data.reshape(*shape[:-1], shape[-1] * bits // 8), shape[-1]
    else:  # rows share bytes
        count = math.prod(shape)
    writer = Writer(scope.graph, origin=Origin("Constant", name or as_text(tensor.name)))
    stored = writer.term(Value.constant(data, name))
    codes = (stored if type.float8 else Unpack(bits, count)(stored)).reshape(shape).value
    scope.model.record_type(codes, type)
    return codes


def check_inputs(ctx: NodeContext) -> None:
    for port, value in enumerate(ctx.inputs):
        if port not in _PORTS.get((ctx.domain, ctx.op_type), ()):
            require_whole_bytes(ctx.scope, value, f"input {port}")


def require_whole_bytes(scope: Scope, value: OnnxValue, role: str) -> None:
    if isinstance(value, Value) and (type := scope.model.code_type(value)).bits:
        raise UnsupportedError(f"{role}: element type {type} is not supported")


def pass_on_bits(ctx: NodeContext, results: Sequence[OnnxValue]) -> None:
    if (ctx.domain, ctx.op_type) in _MOVERS:
        source, result = ctx.inputs[0], results[0]
        if isinstance(source, Value) and isinstance(result, Value):
            ctx.scope.model.record_type(result, ctx.scope.model.code_type(source))

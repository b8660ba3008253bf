"""ONNX's integers of 4 and 2 bits. A graph stores them packed, and computes with one to a byte.

Nothing in a value's type tells it from int8 or uint8, so the import records its bits, and lets it
reach only the operators that are known to treat it rightly.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx

from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.onnx.context import NodeContext
from tensorkiln.formats.onnx.registry import MICROSOFT
from tensorkiln.formats.onnx.schemas import OnnxValue
from tensorkiln.formats.onnx.scopes import Scope
from tensorkiln.formats.onnx.source import as_text
from tensorkiln.formats.onnx.tensors import SUB_BYTE_TYPES
from tensorkiln.graph import Origin, Value
from tensorkiln.operators import Writer
from tensorkiln.operators.quantization import Unpack

# These pass their first input's elements on, and so its bits.
_MOVERS = {
    ("", name) for name in ("Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
}

# The inputs of each operator that may be narrower than a byte.
_PORTS = {
    **dict.fromkeys([*_MOVERS, ("", "Cast"), ("", "Shape"), ("", "Size")], (0,)),
    **{(domain, "QuantizeLinear"): (2,) for domain in ("", MICROSOFT)},
    **{(domain, "DequantizeLinear"): (0, 2) for domain in ("", MICROSOFT)},
    (MICROSOFT, "GatherBlockQuantized"): (0, 3),
}


def stored_value(
    scope: Scope, tensor: onnx.TensorProto | onnx.SparseTensorProto, name: str = ""
) -> Value:
    """A constant, or else the codes that are unpacked from one."""
    reader, name = scope.model.tensors, as_text(name)
    if isinstance(tensor, onnx.SparseTensorProto) or tensor.data_type not in SUB_BYTE_TYPES:
        writer = Writer(scope.graph, origin=Origin("Constant", name))
        value = writer.constant(reader.read(tensor)).value
        value.name = name
        return value
    data, shape = reader.read_as_stored(tensor), tuple(tensor.dims)
    bits = SUB_BYTE_TYPES[tensor.data_type].bits
    if shape and shape[-1] * bits % 8 == 0:
        data, count = data.reshape(*shape[:-1], shape[-1] * bits // 8), shape[-1]
    else:  # rows share bytes
        count = math.prod(shape)
    writer = Writer(scope.graph, origin=Origin("Constant", name or as_text(tensor.name)))
    codes = Unpack(bits, count)(writer.term(Value.constant(data, name))).reshape(shape).value
    scope.model.record_bits(codes, bits)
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
            ctx.scope.model.record_bits(result, ctx.scope.model.code_type(source).bits)

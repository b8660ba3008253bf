"""Constant folding, of tensors and of shape code."""

from __future__ import annotations

from dataclasses import dataclass

from tensorkiln.errors import RunError
from tensorkiln.graph import Graph, Node, Value, sizes
from tensorkiln.operators import Writer, op_of
from tensorkiln.operators.control import Loop, Switch
from tensorkiln.operators.elementwise import Cast
from tensorkiln.operators.inference import compute, is_small
from tensorkiln.operators.movement import Expand, Reshape, Slice, Transpose
from tensorkiln.operators.packed_codes import Unpack
from tensorkiln.operators.quantization import Affine, Dequantize, Quantize, RepeatBlocks
from tensorkiln.operators.size_ops import Sizes
from tensorkiln.tensor.dtypes import Array, DType

ALWAYS_FOLDED_BYTES = 2**18
MAX_GROWTH = 16

_DECODING = (Cast, Dequantize, Quantize, RepeatBlocks, Reshape, Slice, Transpose, Unpack)
_MAX_LISTED = 16  # sizes
_MAX_CHAIN = 8  # nodes between a weight and its stored form


@dataclass(frozen=True)
class _FoldedFrom:
    """Metadata: the size of the largest stored constant behind a folded one."""

    nbytes: int


def fold_constants(graph: Graph, decode: bool = False) -> None:
    """Narrow weights are widened only if `decode` is set, once products have taken theirs."""
    for node in graph:
        if isinstance(node.op, Switch | Loop):
            _propagate_constants(node)
        elif _may_fold(node) and (decode or not _widens_weights(node)):
            values = _from_contents(node) or _computed(node)
            if values:
                graph.replace(node, values)


def _may_fold(node: Node) -> bool:
    if not node.outputs:
        return False
    reads_data = node.inputs and node.inputs[0].known is None and node.outputs[0].known is None
    return (not reads_data or isinstance(node.op, Affine)) and op_of(node).is_foldable


def _widens_weights(node: Node) -> bool:
    result = node.outputs[0].type
    if isinstance(node.op, Cast):
        is_widening = node.inputs[0].dtype.is_half and result.dtype is DType.float32
        return is_widening and result.rank > 1 and not is_small(result)
    return isinstance(node.op, Dequantize | Unpack | RepeatBlocks) and result.rank > 1


def _from_contents(node: Node) -> list[Value] | None:
    """Shape code becomes a constant, or a list of sizes."""
    known = node.outputs[0].known
    if known is None or len(node.outputs) > 1:
        return None
    if known.dtype != object:
        return [Value.constant(known)]
    if known.size > _MAX_LISTED and node.inputs and all(it.known is not None for it in node.inputs):
        return None  # a kernel would have code for each element
    source = node.inputs[0].producer if isinstance(node.op, Cast) else node
    if source is not None and isinstance(source.op, Sizes):
        return None
    return [Writer.replacing(node).sizes(known.flat, known.shape).astype(node.output.dtype).value]


def _computed(node: Node) -> list[Value] | None:
    """The size budget follows the stored constants, so a small file cannot fold into a huge one."""
    sources = [_before_repeating(it) if isinstance(node.op, Affine) else it for it in node.inputs]
    if not all(it.is_constant for it in sources) or node.op.symbols or isinstance(node.op, Expand):
        return None
    if any(value.dtype is DType.string for value in node.outputs):
        return None
    stored = max(map(_stored_bytes, sources), default=0)
    result_bytes = sizes.total(value.type.nbytes for value in node.outputs)
    if not sizes.at_most(result_bytes, max(ALWAYS_FOLDED_BYTES, MAX_GROWTH * stored)):
        return None
    try:
        arrays = [array for array in map(constant_behind, node.inputs) if array is not None]
        results = compute(op_of(node), arrays, [value.dtype for value in node.outputs])
    except RunError:
        return None  # it is an error only if the node runs
    values = list(map(Value.constant, results))
    for value in values:
        value.meta.set(_FoldedFrom(stored))
    return values


def _before_repeating(parameter: Value) -> Value:
    """Repeated scales outgrow their own budget, so they are folded along with their weights."""
    node = parameter.producer
    if node is None or not isinstance(node.op, RepeatBlocks) or node.op.symbols:
        return parameter
    return node.inputs[0]


def constant_behind(value: Value, depth: int = _MAX_CHAIN) -> Array | None:
    """The elements of a constant, also of one that folding has left narrow."""
    node = value.producer
    if value.array is not None or node is None:
        return value.array
    if depth == 0 or not isinstance(node.op, _DECODING) or node.op.symbols:
        return None
    inputs = []
    for operand in node.inputs:
        if (array := constant_behind(operand, depth - 1)) is None:
            return None
        inputs.append(array)
    return compute(op_of(node), inputs, [value.dtype])[0]


def _stored_bytes(constant: Value) -> int:
    folded = constant.meta.get(_FoldedFrom)
    return folded.nbytes if folded else sizes.evaluate(constant.type.nbytes, {})


def _propagate_constants(node: Node) -> None:
    """Propagate constant arguments into nested graphs, so that weights can be packed there."""
    first = node.op.carried if isinstance(node.op, Loop) else 0
    for nested in node.op.graphs:
        for argument, parameter in list(zip(node.inputs[1:], nested.inputs, strict=True))[first:]:
            if argument.is_constant:
                constant = Value(argument.type, argument.name, argument.known)
                constant.meta.update(argument.meta)
                for reader, port in list(parameter.uses):
                    nested.relink(reader, port, constant)
                    assert node.graph is not None
                    node.graph.edits += 1

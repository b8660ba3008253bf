"""Finding the block size of a model in ONNX Runtime's NCHWc layout.

It is the vector width of the machine that saved the model, 8 or 16. The order of the weights
depends on it, yet the file does not state it. It shows only where channels were padded.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence

from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

from tensorkiln.errors import FormatError, Notice
from tensorkiln.formats.onnx.graphs import topological_order
from tensorkiln.formats.onnx.protos import GraphProto, ModelProto, TensorProto
from tensorkiln.formats.onnx.registry import NCHWC
from tensorkiln.formats.onnx.tensors import TensorReader

_BLOCK_SIZES = (8, 16)
LOCAL_BLOCK = 8 if __cpu_features__["SSE2"] and not __cpu_features__["AVX512F"] else 16


def channel_block(model: ModelProto, tensors: TensorReader) -> int:
    """The size that the model shows, or else the one that ONNX Runtime assumes on this machine."""
    functions = [GraphProto(node=function.node) for function in model.functions]
    graphs = [it for graph in (model.graph, *functions) for it in _with_nested(graph)]
    operators = {node.op_type for graph in graphs for node in graph.node if node.domain == NCHWC}
    if not operators:
        return LOCAL_BLOCK
    possible = [size for size in _BLOCK_SIZES if _could_have_block(graphs, tensors, size)]
    if not possible:
        raise FormatError("the model's NCHWc channels fit neither blocks of 8 nor blocks of 16")
    if len(possible) == 1:
        return possible[0]
    if "Conv" in operators:
        message = (
            "this model's weights are ordered for the processor that saved it, and it does not "
            f"show which. Blocks of {LOCAL_BLOCK} channels are assumed, as ONNX Runtime assumes "
            "here; results are wrong if it came from a processor with other vectors. "
            "A model that is saved at ORT_ENABLE_EXTENDED runs anywhere"
        )
        warnings.warn(message, Notice, stacklevel=1)
    return LOCAL_BLOCK


def _with_nested(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _with_nested(attribute.g)


def _could_have_block(graphs: Sequence[GraphProto], tensors: TensorReader, block: int) -> bool:
    visible: dict[str, TensorProto] = {}
    for graph in graphs:
        visible |= {tensor.name: tensor for tensor in graph.initializer}
        padded: dict[str, int] = {}  # the channels of each blocked value, or 0 if they are unknown
        for node in topological_order(graph.node):
            source, second, *_ = *node.input, "", ""
            channels, stored = padded.get(source), visible.get(second, TensorProto())
            numbers = {attribute.name: attribute.i for attribute in node.attribute}
            if node.domain != NCHWC:
                if channels is None:
                    continue
                splits_blocks = node.op_type == "Reshape" and stored.dims == [5]
                if splits_blocks and tensors.read(stored)[-1] != block:
                    return False
                channels = 0 if node.op_type == "Concat" else channels
            elif node.op_type == "ReorderOutput":
                if channels and channels - numbers.get("channels", 0) >= block:
                    return False
                continue
            elif node.op_type == "Conv":
                shape, group = stored.dims, numbers.get("group", 1)
                if len(shape) == 4 and not _filters_fit(shape, group, channels is not None, block):
                    return False
                channels = next(iter(shape), 0)
            padded.update(dict.fromkeys(node.output[:1], channels or 0))
    return True


def _filters_fit(shape: Sequence[int], group: int, reads_blocks: bool, block: int) -> bool:
    """An input with less than one block of channels is read as it is, in NCHW."""
    filters, depth, *_ = shape
    if group > 1:
        return (
            filters % block == 0 if depth == 1 else depth % block == filters // group % block == 0
        )
    if reads_blocks or depth >= max(_BLOCK_SIZES):
        return filters % block == depth % block == 0
    return filters % block == 0 and depth < block

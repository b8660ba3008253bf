"""The ONNX model of an onnxruntime-genai folder, as the graph of one sequence's step."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from onnx import GraphProto, ModelProto, NodeProto

from tensorkiln.errors import FormatError, UnsupportedError
from tensorkiln.formats.external_weights import ExternalWeights
from tensorkiln.formats.input_files import InputFile
from tensorkiln.formats.onnx.importer import OnnxModel
from tensorkiln.formats.onnx.signature import read_interface
from tensorkiln.formats.onnx.skeleton import split_weights
from tensorkiln.formats.onnx.source import parse
from tensorkiln.formats.onnx.tensors import TensorReader
from tensorkiln.graph import Graph, Symbol
from tensorkiln.graph.interface import Assumptions, Declaration, DeclaredShape
from tensorkiln.language.config import Config
from tensorkiln.operators import Term, Writer
from tensorkiln.operators.caches import with_rows
from tensorkiln.operators.elementwise import Elementwise
from tensorkiln.operators.inliner import inline
from tensorkiln.operators.linalg import MatMul
from tensorkiln.operators.quantization import RoundToBytes
from tensorkiln.operators.size_ops import ReadSizes
from tensorkiln.operators.terms import stack
from tensorkiln.tensor.dtypes import DType

_TOKENS, _START, _END, _CAPACITY = map(Symbol, ("tokens", "start", "end", "capacity"))
_SHARING_BUFFERS = ("GroupQueryAttention", "SparseAttention")
_ROTATING = (*_SHARING_BUFFERS, "RotaryEmbedding")
_TABLE_OFFSET = re.compile(r'(?i)multi_?rotary_?cache_?concat_?offset": "(\d{1,10})"')
_MAX_HEAD = 16  # nodes


class _Cache(NamedTuple):
    """One layer's keys or values. Unless `is_shared`, the past has only the rows in use."""

    past: str
    present: str
    heads: int
    width: int
    is_shared: bool

    @property
    def shape(self) -> DeclaredShape:
        return 1, self.heads, str(_CAPACITY if self.is_shared else _START), self.width


def step_graph(file: InputFile, external: ExternalWeights, config: Config) -> tuple[Graph, int]:
    """The graph, as `tracing.step_graph` gives it, and how many tokens it can attend to."""
    proto, decoder = parse(file.read(), file.name), config.section("decoder")
    _keep_whole_caches(proto.graph)
    interface, named = read_interface(proto), decoder.section("inputs")
    inputs = {it.name: it for it in interface.inputs}
    caches = _caches(proto, decoder, inputs)
    ids, mask, positions = (
        named.text(it, it) for it in ("input_ids", "attention_mask", "position_ids")
    )
    logits = decoder.section("outputs").text("logits", "logits")
    shapes: dict[str, DeclaredShape] = {it.past: it.shape for it in caches}
    shapes |= {ids: (1, str(_TOKENS)), mask: (1, str(_END)), positions: (1, str(_TOKENS))}
    _check_inputs(inputs, shapes)
    if ids not in inputs or not caches or logits not in (it.name for it in interface.outputs):
        raise UnsupportedError(f"it must take {ids!r} and a KV cache, and give {logits!r}")
    assumptions = Assumptions(shapes={name: shapes[name] for name in inputs})
    skeleton = OnnxModel(*split_weights(proto, file, external))
    model = skeleton.import_with(assumptions)
    if not isinstance(model, Graph):
        raise UnsupportedError("its ranks or axes depend on its inputs")
    # With other tables, all the keys in the cache would be wrong.
    switches = _switches_of_rotations(proto.graph, TensorReader(skeleton))
    context = min([config.count("context_length"), *switches, *_providers_switches(decoder)])
    return _wrapped(model, (ids, mask, positions), logits, caches), context


def _caches(proto: ModelProto, decoder: Config, inputs: Mapping[str, Declaration]) -> list[_Cache]:
    """A layer that reads another's cache has none of its own."""
    producers, caches = _producers(proto.graph), []
    outputs = {info.name for info in proto.graph.output}
    for layer in range(min(decoder.count("num_hidden_layers"), len(proto.graph.node))):
        for part in ("key", "value"):
            past = decoder.section("inputs").text(
                f"past_{part}_names", f"past_key_values.%d.{part}"
            )
            present = decoder.section("outputs").text(f"present_{part}_names", f"present.%d.{part}")
            past, present = (it.replace("%d", str(layer)) for it in (past, present))
            if past not in inputs:
                continue
            if present not in outputs:
                raise FormatError(f"it takes {past!r}, but has no output {present!r}")
            is_shared = present in producers and producers[present].op_type in _SHARING_BUFFERS
            caches.append(_Cache(past, present, *_row_sizes(inputs[past], decoder), is_shared))
    return list(dict.fromkeys(caches))


def _row_sizes(past: Declaration, decoder: Config) -> tuple[int, int]:
    """The heads and their width. A cache of uint8 has two codes to a byte."""
    _, heads, _, width = past.shape if past.shape and len(past.shape) == 4 else (None,) * 4
    if not isinstance(width, int):
        width = decoder.count("head_size") // (2 if past.dtype is DType.uint8 else 1)
    return heads if isinstance(heads, int) else decoder.count("num_key_value_heads"), width


def _check_inputs(inputs: Mapping[str, Declaration], shapes: Mapping[str, DeclaredShape]) -> None:
    for name, declared in inputs.items():
        if name not in shapes:
            known = "only token ids, a mask, positions and a KV cache are"
            raise UnsupportedError(f"its input {name!r} is not supported; {known}")
        pairs = zip(declared.shape or (), shapes[name], strict=False)
        clashes = any(isinstance(size, int) and size != wanted for size, wanted in pairs)
        if clashes or declared.is_container or not declared.admits([None] * len(shapes[name])):
            given = Declaration(name, declared.dtype, shapes[name])
            raise UnsupportedError(f"its input {name!r} is {declared}, and cannot take {given}")


def _producers(graph: GraphProto) -> dict[str, NodeProto]:
    return {name: node for node in graph.node for name in node.output}


def _keep_whole_caches(graph: GraphProto) -> None:
    """A sliding cache drops old tokens, which `rewind` would need again."""
    for node in graph.node:
        for attribute in node.attribute:
            if node.op_type in _SHARING_BUFFERS and attribute.name == "sliding_window_cache":
                attribute.i = 0


def _switches_of_rotations(graph: GraphProto, reader: TensorReader) -> Iterator[int]:
    """The lengths beyond which the model takes other rotary tables, as Phi's long contexts do."""
    producers = _producers(graph)
    stored = {it.name: it for it in graph.initializer}
    for name, node in producers.items():
        if node.op_type == "Constant" and node.attribute[0].HasField("t"):
            stored[name] = node.attribute[0].t
    tables = {name for node in graph.node if node.op_type in _ROTATING for name in node.input}
    for branch in (it for it in graph.node if it.op_type == "If" and tables & {*it.output}):
        test = producers.get(branch.input[0])
        if test and test.op_type == "Greater" and test.input[1] in stored:
            yield int(reader.read(stored[test.input[1]]).min())


def _providers_switches(decoder: Config) -> Iterator[int]:
    """For some GPUs, the long table follows the short one, and the provider chooses."""
    options = json.dumps(decoder.section("session_options").get("provider_options"))
    return map(int, _TABLE_OFFSET.findall(options))


def _wrapped(model: Graph, names: tuple[str, str, str], logits: str, caches: list[_Cache]) -> Graph:
    """The mask and the positions are made inside, so a token's inputs keep their shapes."""
    writer, dtypes = Writer(Graph("step")), {it.name: it.dtype for it in model.inputs}
    ids, start = writer.input("ids", DType.int64, [_TOKENS]), writer.input("start", DType.int64, [])
    ReadSizes((_START, _END)).results(stack([start, start + _TOKENS], 0))
    rows = ids, start.coerce(1).expand([_END]), start + writer.iota(_TOKENS)
    arguments = {name: row.unsqueeze(0) for name, row in zip(names, rows, strict=True)}
    buffers = [
        writer.input(f"cache {number}", dtypes[it.past], (1, it.heads, _CAPACITY, it.width))
        for number, it in enumerate(caches)
    ]
    for cache, buffer in zip(caches, buffers, strict=True):
        arguments[cache.past] = buffer if cache.is_shared else buffer.slice(2, 0, _START)
    given = [arguments[it.name].astype(it.dtype) for it in model.inputs]
    results = dict(zip(model.output_names, inline(model, writer, given), strict=True))
    model.dismantle()
    writer.graph.add_output("logits", _last_logits(results[logits]).value)
    for number, (cache, buffer) in enumerate(zip(caches, buffers, strict=True)):
        present = results[cache.present]
        if not cache.is_shared:
            present = with_rows(buffer, present.slice(2, _START, _TOKENS), _START)
        writer.graph.add_output(f"new cache {number}", present.value)
    return writer.graph


def _last_logits(logits: Term) -> Term:
    if logits.rank != 3 or not isinstance(logits.shape[2], int) or not logits.dtype.is_float:
        raise UnsupportedError(f"its logits must be [batch, tokens, vocabulary], not {logits.type}")
    return _last_token(logits).reshape(logits.shape[2:]).astype(DType.float32)


def _last_token(x: Term, depth: int = 0) -> Term:
    """Of `[1, tokens, features]`. It is taken before the nodes that treat each token alone."""
    node, writer = x.value.producer, x.writer
    if node and isinstance(node.op, Elementwise | RoundToBytes | MatMul) and depth < _MAX_HEAD:
        operands = list(map(writer.term, node.inputs))
        ports = [port for port, it in enumerate(operands) if _TOKENS in it.shape]
        rows = operands[ports[0]] if len(ports) == 1 else None
        is_row_wise = ports == [0] or not isinstance(node.op, MatMul)
        if rows and is_row_wise and rows.shape[:-1] == (1, _TOKENS):
            operands[ports[0]] = _last_token(rows, depth + 1)
            return dataclasses.replace(writer, origin=node.origin).apply(node.op, *operands)[0]
    return x.slice(1, x.shape[1] - 1, 1)

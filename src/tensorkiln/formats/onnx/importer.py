"""Importing a whole ONNX model. Of its shape annotations, only inputs' and outputs' are read."""

from __future__ import annotations

import onnx

from tensorkiln.errors import FormatError, ShapeError, UnsupportedError
from tensorkiln.formats.documents import Document
from tensorkiln.formats.onnx.channel_blocks import channel_block
from tensorkiln.formats.onnx.context import UndeterminedError
from tensorkiln.formats.onnx.graphs import convert_graph
from tensorkiln.formats.onnx.half_precision import widen_intermediates
from tensorkiln.formats.onnx.limits import functions_of
from tensorkiln.formats.onnx.registry import opsets_of
from tensorkiln.formats.onnx.scopes import BranchGuesses, ModelState, Scope, with_guesses
from tensorkiln.formats.onnx.source import as_text, parse
from tensorkiln.formats.onnx.support import check_support
from tensorkiln.formats.onnx.tensors import TensorReader, element_type
from tensorkiln.formats.readers import errors_at
from tensorkiln.graph import Graph, Shape, Size, Symbol, TensorType, Value, sizes
from tensorkiln.graph.interface import (
    Assumptions,
    Declaration,
    Interface,
    Template,
    Undetermined,
    is_size_name,
)
from tensorkiln.graph.types import check_limits
from tensorkiln.operators import Writer
from tensorkiln.operators.control import Fail
from tensorkiln.tensor.dtypes import DType


class OnnxModel(Document):
    """A skeleton and its weights, which can be imported any number of times."""

    def graph(self) -> Graph:
        """Only a placeholder, if the model has to be specialised on its inputs."""
        proto = self._parsed()
        try:
            return _import_as_declared(self, proto)
        except UndeterminedError:
            return _placeholder(self, proto)

    def import_with(self, assumptions: Assumptions) -> Graph | Undetermined:
        try:
            return _import(self, self._parsed(), assumptions)
        except UndeterminedError as error:
            return Undetermined(*error.args)

    def _parsed(self) -> onnx.ModelProto:
        proto = parse(self.text)
        check_support(proto)
        return proto


def _import_as_declared(source: OnnxModel, proto: onnx.ModelProto) -> Graph:
    """Names of sizes are hints, and are dropped if the model is invalid with them."""
    try:
        return _import(source, proto, Assumptions())
    except ShapeError as error:
        inputs = _read_interface(proto).inputs
        shapes = {it.name: it.untied(len(it.shape)) for it in inputs if it.shape is not None}
        try:
            return _import(source, proto, Assumptions(shapes=shapes))
        except ShapeError:
            raise error from None


def _import(source: OnnxModel, proto: onnx.ModelProto, assumptions: Assumptions) -> Graph:
    interface = _read_interface(proto)
    tensors = TensorReader(source)
    model = ModelState(tensors, functions_of(proto), channel_block(proto, tensors))

    def build(guesses: BranchGuesses) -> Graph:
        scope = Scope(model, Graph(as_text(proto.graph.name)), opsets_of(proto), guesses)
        _add_inputs(scope, interface, assumptions)
        results = convert_graph(scope, proto.graph)
        for info, result in zip(proto.graph.output, results, strict=True):
            if not isinstance(result, Value):
                raise UnsupportedError(f"output {info.name!r} is not a tensor")
            if info.name not in scope.graph.output_names:
                scope.graph.add_output(info.name, result)
        return scope.graph

    graph = with_guesses(build)
    widen_intermediates(graph)
    graph.meta.set(interface)
    graph.meta.set(Template(source, graph.revision, guessed=model.guessed))
    return graph


def _add_inputs(scope: Scope, interface: Interface, assumptions: Assumptions) -> None:
    overridden = [it for it in interface.optional if it.name in assumptions.shapes]
    for declared in (*interface.inputs, *overridden):
        name, shape = declared.name, _input_shape(declared, assumptions)
        if name in assumptions.values:
            scope.names[name] = Value.constant(assumptions.values[name], name)
        elif shape is None:
            raise UndeterminedError
        else:
            type = TensorType(declared.dtype or DType.float32, shape)
            check_limits(type)
            scope.names[name] = scope.graph.add_input(name, type)


def _placeholder(source: OnnxModel, proto: onnx.ModelProto) -> Graph:
    graph = Graph(as_text(proto.graph.name))
    interface = _read_interface(proto)
    types = tuple(TensorType(it.dtype or DType.float32, ()) for it in interface.outputs)
    message = "this model's ranks or axes depend on its inputs, so it can be run but not edited"
    results = Writer(graph).apply(Fail(message, types))
    for declared, result in zip(interface.outputs, results, strict=True):
        graph.add_output(declared.name, result.value)
    graph.meta.set(interface)
    graph.meta.set(Template(source, graph.revision, complete=False))
    return graph


def _read_interface(model: onnx.ModelProto) -> Interface:
    graph = model.graph
    stored = {tensor.name for tensor in graph.initializer}
    stored |= {tensor.values.name for tensor in graph.sparse_initializer}
    inputs = [_declaration(info, "input") for info in graph.input]
    for declared in inputs:
        if declared.dtype is None and declared.name not in stored:
            raise UnsupportedError(f"input {declared.name!r} has no element type")
    texts = {
        "producer_name": model.producer_name,
        "graph_name": graph.name,
        "graph_description": graph.doc_string,
        "domain": model.domain,
        "description": model.doc_string,
    }
    return Interface(
        inputs=tuple(declared for declared in inputs if declared.name not in stored),
        outputs=tuple(_declaration(info, "output") for info in graph.output),
        optional=tuple(declared for declared in inputs if declared.name in stored),
        facts={"version": model.model_version, **{key: as_text(it) for key, it in texts.items()}},
        properties={as_text(entry.key): as_text(entry.value) for entry in model.metadata_props},
    )


def _declaration(info: onnx.ValueInfoProto, role: str) -> Declaration:
    kind, tensor = info.type.WhichOneof("value"), info.type.tensor_type
    with errors_at(f"{role} {info.name!r}"):
        if as_text(info.name) != info.name:
            raise FormatError("its name is not valid UTF-8")
        if kind not in (None, "tensor_type"):
            raise UnsupportedError(f"only tensors are supported, not the {kind.replace('_', ' ')}")
        dtype = element_type(tensor.elem_type) if tensor.elem_type else None
    shape = tuple(map(_declared_size, tensor.shape.dim)) if tensor.HasField("shape") else None
    return Declaration(info.name, dtype, shape)


def _declared_size(dimension: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dimension.HasField("dim_value") and dimension.dim_value >= 0:
        return dimension.dim_value
    return as_text(dimension.dim_param) or None


def _input_shape(declared: Declaration, assumptions: Assumptions) -> Shape | None:
    """Sizes with the same name share a symbol, unless the assumptions give the input's shape."""
    given = assumptions.shapes.get(declared.name, declared.shape)
    return None if given is None else tuple(map(_size, given))


def _size(declared: int | str | None) -> Size:
    if isinstance(declared, int):
        return declared
    if declared is None or not is_size_name(declared):
        return sizes.fresh_symbol()
    return Symbol(declared)

"""Importing a whole ONNX model. Of its shape annotations, only inputs' and outputs' are read."""

from __future__ import annotations

from tensorkiln.errors import ShapeError
from tensorkiln.formats.documents import Document
from tensorkiln.formats.onnx.channel_blocks import channel_block
from tensorkiln.formats.onnx.context import UndeterminedError
from tensorkiln.formats.onnx.graphs import convert_graph
from tensorkiln.formats.onnx.guesses import Guesses, with_guesses
from tensorkiln.formats.onnx.half_precision import widen_intermediates
from tensorkiln.formats.onnx.limits import functions_of
from tensorkiln.formats.onnx.protos import ModelProto
from tensorkiln.formats.onnx.registry import opsets_of
from tensorkiln.formats.onnx.scopes import ModelState, Scope
from tensorkiln.formats.onnx.signature import add_inputs, add_outputs, read_interface
from tensorkiln.formats.onnx.source import as_text, parse
from tensorkiln.formats.onnx.support import check_support
from tensorkiln.formats.onnx.tensors import TensorReader
from tensorkiln.graph import Graph, TensorType
from tensorkiln.graph.interface import Assumptions, Template, Undetermined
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

    def _parsed(self) -> ModelProto:
        proto = parse(self.text)
        check_support(proto)
        return proto


def _import_as_declared(source: OnnxModel, proto: ModelProto) -> Graph:
    """Names of sizes are hints, and are dropped if the model is invalid with them."""
    try:
        return _import(source, proto, Assumptions())
    except ShapeError as error:
        inputs = read_interface(proto).inputs
        shapes = {it.name: it.untied(len(it.shape)) for it in inputs if it.shape is not None}
        try:
            return _import(source, proto, Assumptions(shapes=shapes))
        except ShapeError:
            raise error from None


def _import(source: OnnxModel, proto: ModelProto, assumptions: Assumptions) -> Graph:
    interface, tensors = read_interface(proto), TensorReader(source)
    model = ModelState(tensors, functions_of(proto), channel_block(proto, tensors), assumptions)

    def build(guesses: Guesses) -> Graph:
        scope = Scope(model, Graph(as_text(proto.graph.name)), opsets_of(proto), guesses)
        add_inputs(scope, interface, assumptions)
        add_outputs(scope.graph, interface, convert_graph(scope, proto.graph))
        return scope.graph

    graph = with_guesses(build)
    widen_intermediates(graph)
    graph.meta.set(interface)
    graph.meta.set(Template(source, graph.revision, True, model.guessed, model.outcomes))
    return graph


def _placeholder(source: OnnxModel, proto: ModelProto) -> Graph:
    graph = Graph(as_text(proto.graph.name))
    interface = read_interface(proto)
    types = tuple(TensorType(it.dtype or DType.float32, ()) for it in interface.outputs)
    message = "this model's ranks or axes depend on its inputs, so it can be run but not edited"
    results = Writer(graph).apply(Fail(message, types))
    for declared, result in zip(interface.outputs, results, strict=True):
        graph.add_output(declared.name, result.value)
    graph.meta.set(interface)
    graph.meta.set(Template(source, graph.revision, complete=False))
    return graph

"""From a whole ONNX model to a graph."""

from __future__ import annotations

import onnx

from tensorkiln.errors import ShapeError, UnsupportedError
from tensorkiln.formats.onnx.declarations import input_shape, read_interface
from tensorkiln.formats.onnx.half_precision import widen_intermediates
from tensorkiln.formats.onnx.scopes import Guesses, Model, Scope, with_guesses
from tensorkiln.formats.onnx.source import as_text, parse
from tensorkiln.formats.onnx.support import check_support, opsets_of
from tensorkiln.formats.onnx.tensors import TensorReader
from tensorkiln.formats.sources import ModelSource
from tensorkiln.graph import Graph, TensorType, Value
from tensorkiln.graph.interface import Assumptions, Interface, Template, Undetermined
from tensorkiln.graph.types import check_limits
from tensorkiln.operators import Writer
from tensorkiln.operators.control import Fail
from tensorkiln.tensor.dtypes import DType


def import_model(source: ModelSource, assumptions: Assumptions | None = None) -> Graph:
    """Without assumptions, a model whose form depends on the inputs of a run gives a stand-in."""
    proto = parse(source)
    check_support(proto)
    if assumptions is not None:
        return _import(source, proto, assumptions)
    try:
        return _import_as_declared(source, proto)
    except Undetermined:
        return _stand_in(source, proto)


def _import_as_declared(source: ModelSource, proto: onnx.ModelProto) -> Graph:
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


def _import(source: ModelSource, proto: onnx.ModelProto, assumptions: Assumptions) -> Graph:
    interface = read_interface(proto)
    functions = {(it.domain, it.name, it.overload): it for it in proto.functions}
    model = Model(TensorReader(source), functions)

    def build(guesses: Guesses) -> Graph:
        scope = Scope(model, Graph(as_text(proto.graph.name)), opsets_of(proto), guesses)
        _add_inputs(scope, interface, assumptions)
        for info, result in zip(proto.graph.output, scope.convert(proto.graph), strict=True):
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
        name, shape = declared.name, input_shape(declared, assumptions)
        if name in assumptions.values:
            scope.names[name] = Value.constant(assumptions.values[name], name)
        elif shape is None:
            raise Undetermined
        else:
            type = TensorType(declared.dtype or DType.float32, shape)
            check_limits(type)
            scope.names[name] = scope.graph.add_input(name, type)


def _stand_in(source: ModelSource, proto: onnx.ModelProto) -> Graph:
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

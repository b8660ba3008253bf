"""Converting an ONNX graph node by node, with function calls inlined."""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from tensorkiln.errors import Error, FormatError, GraphError, UnsupportedError
from tensorkiln.formats.onnx import sub_byte
from tensorkiln.formats.onnx.context import NodeContext
from tensorkiln.formats.onnx.converters import find_converter, find_schema
from tensorkiln.formats.onnx.limits import NodeCounter, check_length, check_node_count, function_key
from tensorkiln.formats.onnx.protos import AttributeProto, FunctionProto, GraphProto, NodeProto
from tensorkiln.formats.onnx.registry import Converter, opsets_of
from tensorkiln.formats.onnx.schemas import Schema, type_proto
from tensorkiln.formats.onnx.scopes import Scope
from tensorkiln.formats.onnx.source import as_text, source_line
from tensorkiln.formats.onnx.values import OnnxValue, to_values
from tensorkiln.graph import Origin, Value


def convert_graph(
    scope: Scope, proto: GraphProto, arguments: Sequence[OnnxValue] | None = None
) -> list[OnnxValue]:
    """Add a graph's nodes to the scope, and return its outputs."""
    if arguments is not None:
        if len(arguments) != (wanted := len(proto.input)):
            raise GraphError(f"graph {proto.name!r} takes {wanted} inputs, not {len(arguments)}")
        scope.names.update(zip([info.name for info in proto.input], arguments, strict=True))
    dense = {tensor.name: tensor for tensor in proto.initializer}
    sparse = {tensor.values.name: tensor for tensor in proto.sparse_initializer}
    for name, tensor in (dense | sparse).items():
        if name not in scope.names:
            scope.names[name] = sub_byte.stored_value(scope, tensor, name)
    results = _convert_nodes(scope, proto.node, [info.name for info in proto.output])
    for info, result in zip(proto.output, results, strict=True):
        sub_byte.require_whole_bytes(scope, result, f"output {info.name!r}")
    return results


def unroller(
    ctx: NodeContext, body: GraphProto, times: int
) -> Callable[[list[OnnxValue]], list[OnnxValue]]:
    """A function that inlines one iteration. The node limit is checked now, for `times` of them."""
    scope, iterations = ctx.scope, itertools.count()
    nodes = times * NodeCounter(scope.model.functions, scope.opsets).count(body.node).nodes
    check_node_count(max(scope.copies * nodes, scope.model.converted + nodes))

    def inline_iteration(arguments: list[OnnxValue]) -> list[OnnxValue]:
        inner = scope.inlined(f"{ctx.place} {next(iterations)}")
        inner.copies *= times
        return convert_graph(inner, body, arguments)

    return inline_iteration


def _convert_nodes(
    scope: Scope, nodes: Sequence[NodeProto], outputs: Iterable[str]
) -> list[OnnxValue]:
    for node in topological_order(nodes):
        scope.model.converted += 1
        check_node_count(scope.model.converted)  # loops and guesses may convert a node again
        for name, result in zip(node.output, _convert_node(scope, node), strict=False):
            if name in scope.names:
                raise FormatError(f"the value {name!r} is assigned twice")
            if isinstance(result, Value) and (result.producer or result.is_constant):
                result.name = result.name or as_text(name)
            if name:
                scope.names[name] = result
    return list(map(scope.lookup, outputs))


def _convert_node(scope: Scope, node: NodeProto) -> Sequence[OnnxValue]:
    """By the model's own function, or else a converter, or else the standard's function."""
    name = node.name or next(iter(node.output), "")
    origin = scope.origin or Origin(as_text(node.op_type), as_text(name), source_line(node))
    try:
        ctx = NodeContext(scope, node, origin)
        if (function := scope.model.functions.get(function_key(node))) is not None:
            return _inline(ctx, function, function.attribute_proto, scope.origin)
        schema = find_schema(ctx.domain, ctx.op_type, ctx.opset)
        converter = find_converter(ctx.domain, ctx.op_type)
        if schema is None or not (converter or schema.has_body):
            raise UnsupportedError(f"the operator is not supported at opset {ctx.opset}")
        schema.check(ctx.inputs, node.output, ctx.attributes, ctx.opset)
        sub_byte.check_inputs(ctx)
        if converter:
            return _call_converter(ctx, converter, schema)
        return _inline(ctx, _standard_body(ctx, schema), schema.defaults.values(), origin)
    except Error as error:
        is_named = str(error).startswith(f"{origin}: ")
        raise (error if is_named else error.at(str(origin))) from None


def _call_converter(ctx: NodeContext, converter: Converter, schema: Schema) -> list[OnnxValue]:
    keywords = {}
    for name, attribute in {**schema.defaults, **ctx.attributes}.items():
        if name in converter.parameters:
            keywords[name] = ctx.decode(attribute)
        elif name in ctx.attributes and name in schema.attribute_types.keys() - converter.ignored:
            raise UnsupportedError(f"its attribute {name!r} is not supported")
    try:
        made = converter.function(ctx, *map(ctx.to_terms, ctx.inputs), **keywords)
    except Error:
        raise
    except (ValueError, IndexError, ArithmeticError) as error:
        raise GraphError(f"its inputs and attributes do not fit together: {error}") from error
    results = list(map(to_values, made if isinstance(made, tuple) else [made]))
    for sequence in (it for it in results if isinstance(it, list)):
        check_length(len(sequence))
    if any(ctx.node.output[len(results) :]):
        raise GraphError(f"it gives {len(results)} results, not {len(ctx.node.output)}")
    sub_byte.pass_on_bits(ctx, results)
    return results


def _standard_body(ctx: NodeContext, schema: Schema) -> FunctionProto:
    node = NodeProto(
        op_type=ctx.op_type, input=ctx.node.input, output=ctx.node.output, domain=ctx.domain
    )
    for name, attribute in ctx.attributes.items():  # references to attributes are resolved here
        node.attribute.add().CopyFrom(attribute)
        node.attribute[-1].name = name
    return schema.body(node, list(map(type_proto, ctx.inputs)), ctx.opset)


def _inline(
    ctx: NodeContext,
    function: FunctionProto,
    defaults: Iterable[AttributeProto],
    origin: Origin | None,
) -> list[OnnxValue]:
    scope = ctx.scope.inlined(ctx.place)
    scope.parent, scope.origin = None, origin
    scope.opsets = {**scope.opsets, **opsets_of(function)}
    scope.attributes = {**{it.name: it for it in defaults}, **ctx.attributes}
    scope.names.update(dict.fromkeys(function.input))
    scope.names.update(zip(function.input, ctx.inputs, strict=False))
    used = zip(function.output, ctx.node.output, strict=False)
    return _convert_nodes(scope, function.node, [inner if outer else "" for inner, outer in used])


def topological_order(nodes: Sequence[NodeProto]) -> Iterator[NodeProto]:
    """A stable sort. The standard demands sorted nodes, but graph editors often ignore that."""
    producers = {name: number for number, node in enumerate(nodes) for name in node.output if name}
    readers: dict[int, list[int]] = defaultdict(list)
    waiting = []
    for number, node in enumerate(nodes):
        sources = {producers[name] for name in _names_read(node) if name in producers}
        waiting.append(len(sources))
        for source in sources:
            readers[source].append(number)
    ready = [number for number, count in enumerate(waiting) if count == 0]
    while ready:
        number = heapq.heappop(ready)
        yield nodes[number]
        for reader in readers[number]:
            waiting[reader] -= 1
            if waiting[reader] == 0:
                heapq.heappush(ready, reader)
    stuck = [node for node, count in zip(nodes, waiting, strict=True) if count]
    if stuck:
        raise FormatError(
            f"the graph has a cycle, which {stuck[0].op_type} {stuck[0].name!r} waits on"
        )


def _names_read(node: NodeProto) -> set[str]:
    names = set(node.input)
    for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        read = {info.name for info in graph.output}.union(*map(_names_read, graph.node))
        own = {name for inner in graph.node for name in inner.output}
        own |= {info.name for info in graph.input} | {tensor.name for tensor in graph.initializer}
        names |= read - own
    return names

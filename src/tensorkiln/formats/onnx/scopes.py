"""Converting lists of ONNX nodes: names, nested graphs and function calls."""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import onnx

from tensorkiln.errors import Error, FormatError, GraphError
from tensorkiln.formats.onnx.calls import Call, Item
from tensorkiln.formats.onnx.expansion import FunctionKey, check_nesting, check_node_count
from tensorkiln.formats.onnx.source import as_text, source_line
from tensorkiln.formats.onnx.support import CONVERTERS, node_counter, opsets_of
from tensorkiln.formats.onnx.tensors import TensorReader
from tensorkiln.formats.onnx.topological_sort import in_running_order
from tensorkiln.graph import Graph, Origin, Size, Symbol, Value
from tensorkiln.operators import Writer, op_of

_MAX_ATTEMPTS = 32

Result = TypeVar("Result")


@dataclass
class Model:
    """What all the scopes of one import share."""

    tensors: TensorReader
    functions: Mapping[FunctionKey, onnx.FunctionProto]
    guessed: bool = False
    converted: int = 0


class Guesses:
    """The branches taken for granted in one graph, where they give results of different ranks."""

    def __init__(self) -> None:
        self._choices: list[bool] = []
        self._used = 0

    def next(self) -> bool:
        if self._used == len(self._choices):
            self._choices.append(True)
        self._used += 1
        return self._choices[self._used - 1]

    def backtrack(self) -> bool:
        """Reverse the last guess that has not been reversed, if there is one."""
        del self._choices[self._used :]
        while self._choices and not self._choices[-1]:
            self._choices.pop()
        if self._choices:
            self._choices[-1] = False
        self._used = 0
        return bool(self._choices)


def with_guesses(build: Callable[[Guesses], Result]) -> Result:
    """Build a graph under the first guesses that make it valid."""
    guesses, errors = Guesses(), []
    for _ in range(_MAX_ATTEMPTS):
        try:
            return build(guesses)
        except GraphError as error:
            errors.append(error)
            if not guesses.backtrack():
                break
    raise errors[0]


class VaryingAxes:
    """The axes of a loop's state that are found to vary, and the same for the loops in its body.

    A body is converted again whenever more are found. Its loops then start from what they had
    found, or the work would double with each level of nesting.
    """

    def __init__(self) -> None:
        self.found: set[tuple[int, int]] = set()  # each a value's position and an axis
        self._inner = defaultdict[tuple[Origin, int], VaryingAxes](VaryingAxes)
        self._visits = Counter[Origin]()

    def restart(self) -> None:
        self._visits.clear()

    def of_next_loop(self, origin: Origin) -> VaryingAxes:
        """A function's loop has the same origin in each call, so the calls are counted."""
        self._visits[origin] += 1
        return self._inner[origin, self._visits[origin]]


def _is_computed_float(value: Value) -> bool:
    return value.dtype.is_float and value.producer is not None


@dataclass
class Scope:
    """The names of one ONNX graph or function body, and the graph that its nodes go into."""

    model: Model
    graph: Graph
    opsets: Mapping[str, int]
    guesses: Guesses
    parent: Scope | None = None
    attributes: Mapping[str, onnx.AttributeProto] = field(default_factory=dict)
    origin: Origin | None = None  # of the standard operator that is being expanded
    depth: int = 0
    copies: int = 1  # of its nodes that the loops around it will write out
    varying_axes: VaryingAxes = field(default_factory=VaryingAxes)  # of the loop that it is in
    names: dict[str, Item] = field(default_factory=dict)
    captured: dict[Value, Value] = field(default_factory=dict)  # outer value to this graph's input
    sizes_read: dict[Value, list[Size]] = field(default_factory=dict)
    named_sizes: dict[Size, Symbol] = field(default_factory=dict)

    def inlined(self) -> Scope:
        """A scope for a sub-graph whose nodes join this graph."""
        check_nesting(self.depth + 1)
        return dataclasses.replace(self, parent=self, depth=self.depth + 1, names={})

    def nested(self, name: str, guesses: Guesses) -> Scope:
        """A scope with a closed graph of its own."""
        scope = dataclasses.replace(self.inlined(), graph=Graph(as_text(name)), guesses=guesses)
        scope.captured, scope.sizes_read, scope.named_sizes = {}, {}, {}
        return scope

    def unroller(self, body: onnx.GraphProto, times: int) -> Callable[[list[Item]], list[Item]]:
        """Writes out one round of a body. All the rounds that are sure to follow count at once."""
        nodes = times * node_counter(self.model.functions, self.opsets).count(body.node).nodes
        check_node_count(max(self.copies * nodes, self.model.converted + nodes))

        def write_out(arguments: list[Item]) -> list[Item]:
            scope = self.inlined()
            scope.copies *= times
            return scope.convert(body, arguments)

        return write_out

    def lookup(self, name: str) -> Item:
        if not name:
            return None
        if name not in self.names:
            if self.parent is None:
                raise FormatError(f"nothing in the model makes the value {name!r}")
            outer = self.parent.lookup(name)
            if self.parent.graph is self.graph or outer is None:
                return outer
            if isinstance(outer, list):
                self.names[name] = list(map(self.capture, outer))
            else:
                self.names[name] = self.capture(outer)
        return self.names[name]

    def capture(self, outer: Value) -> Value:
        """A value of the surrounding graph, as this graph sees it."""
        if outer.array is not None and _is_computed_float(outer):
            return self._computed_again(outer)
        if outer.array is not None:
            return Value.constant(outer.array, outer.name)
        if outer.known is not None:
            held = Writer(self.graph).sizes(outer.known.flat, outer.known.shape)
            return held.astype(outer.dtype).value
        if outer not in self.captured:
            self.captured[outer] = self.graph.add_input("", outer.type)
        return self.captured[outer]

    def _computed_again(self, outer: Value) -> Value:
        """As a constant it would be cut off from the weights that it comes from."""
        nodes, pending = set(), [outer]
        for value in pending:
            if _is_computed_float(value) and value.producer and value.producer not in nodes:
                nodes.add(value.producer)
                pending += value.producer.inputs
        twins: dict[Value, Value] = {}
        assert outer.producer is not None
        for node in filter(nodes.__contains__, outer.producer.graph or ()):
            writer = Writer(self.graph, origin=node.origin)
            operands = [writer.term(twins.get(x) or self.capture(x)) for x in node.inputs]
            results = writer.apply(op_of(node), *operands)
            twins.update(zip(node.outputs, [result.value for result in results], strict=True))
        return twins[outer]

    def convert(
        self, proto: onnx.GraphProto, arguments: Sequence[Item] | None = None
    ) -> list[Item]:
        """Add a graph's nodes, and give its outputs."""
        if arguments is not None:
            if len(arguments) != len(proto.input):
                wanted = len(proto.input)
                raise GraphError(
                    f"graph {proto.name!r} takes {wanted} inputs, not {len(arguments)}"
                )
            self.names.update(zip([info.name for info in proto.input], arguments, strict=True))
        dense = {tensor.name: tensor for tensor in proto.initializer}
        sparse = {tensor.values.name: tensor for tensor in proto.sparse_initializer}
        for name, tensor in (dense | sparse).items():
            if name not in self.names:
                self.names[name] = Value.constant(self.model.tensors.read(tensor), as_text(name))
        return self._convert_nodes(proto.node, [info.name for info in proto.output])

    def _convert_nodes(self, nodes: Sequence[onnx.NodeProto], outputs: Iterable[str]) -> list[Item]:
        for node in in_running_order(nodes):
            self.model.converted += 1
            check_node_count(self.model.converted)  # loops and guesses may convert a node again
            results = self._convert_node(node)
            for name, result in zip(node.output, results, strict=False):
                if name in self.names:
                    raise FormatError(f"the value {name!r} is assigned twice")
                if isinstance(result, Value) and (result.producer or result.is_constant):
                    result.name = result.name or as_text(name)
                if name:
                    self.names[name] = result
        return list(map(self.lookup, outputs))

    def _convert_node(self, node: onnx.NodeProto) -> Sequence[Item]:
        name = node.name or next(iter(node.output), "")
        origin = self.origin or Origin(as_text(node.op_type), as_text(name), source_line(node))
        function = self.model.functions.get((node.domain, node.op_type, node.overload))
        try:
            call = Call(self, node, origin)
            if function is not None:
                return self._expand(function, call, function.attribute_proto, self.origin)
            call.check()
            if not call.domain and node.op_type in CONVERTERS:
                return call.convert(CONVERTERS[node.op_type])
            return self._expand(call.standard_body(), call, call.defaults(), origin)
        except Error as error:
            is_named = str(error).startswith(f"{origin}: ")
            raise (error if is_named else error.at(str(origin))) from None

    def _expand(
        self,
        function: onnx.FunctionProto,
        call: Call,
        defaults: Iterable[onnx.AttributeProto],
        origin: Origin | None,
    ) -> list[Item]:
        scope = self.inlined()
        scope.parent, scope.origin = None, origin
        scope.opsets = {**self.opsets, **opsets_of(function)}
        scope.attributes = {**{it.name: it for it in defaults}, **call.attributes}
        scope.names.update(dict.fromkeys(function.input))
        scope.names.update(zip(function.input, call.inputs, strict=False))
        used = zip(function.output, call.node.output, strict=False)
        return scope._convert_nodes(
            function.node, [inner if outer else "" for inner, outer in used]
        )

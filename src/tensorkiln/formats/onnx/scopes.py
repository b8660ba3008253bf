"""The symbol table of an ONNX graph or function, and the state that an import shares."""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

import onnx

from tensorkiln.errors import FormatError, GraphError
from tensorkiln.formats.onnx.limits import FunctionKey, check_nesting
from tensorkiln.formats.onnx.schemas import OnnxValue
from tensorkiln.formats.onnx.source import as_text
from tensorkiln.formats.onnx.tensors import CodeType, TensorReader
from tensorkiln.graph import Graph, Origin, Size, Symbol, Value
from tensorkiln.operators import Writer, op_of
from tensorkiln.operators.quantization import Unpack

_MAX_ATTEMPTS = 32

Result = TypeVar("Result")


@dataclass
class ModelState:
    """What all the scopes of one import share."""

    tensors: TensorReader
    functions: Mapping[FunctionKey, onnx.FunctionProto]
    channel_block: int  # of the NCHWc layout
    guessed: bool = False
    converted: int = 0
    unblocked: dict[Value, Value] = field(default_factory=dict)  # NCHWc values, as NCHW
    _codes: dict[Value, CodeType] = field(default_factory=dict)  # where a DType cannot tell

    def code_type(self, value: Value) -> CodeType:
        """The value's element type as ONNX sees it, which may be one of the `NARROW_TYPES`."""
        return self._codes.get(value) or CodeType(value.dtype)

    def record_type(self, value: Value, codes: CodeType) -> None:
        if codes.bits:
            self._codes[value] = codes


class BranchGuesses:
    """The assumed outcome of each If whose branches differ in rank. A guard checks each."""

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


def with_guesses(build: Callable[[BranchGuesses], Result]) -> Result:
    """Backtrack over the guesses until `build` gives a valid graph."""
    guesses, errors = BranchGuesses(), []
    for _ in range(_MAX_ATTEMPTS):
        try:
            return build(guesses)
        except GraphError as error:
            errors.append(error)
            if not guesses.backtrack():
                break
    raise errors[0]


class VaryingAxes:
    """The axes of a loop's state whose sizes vary between iterations, and those of nested loops.

    A body is converted again whenever more are found. Its inner loops then start from their earlier
    results, or the work would double with each level of nesting.
    """

    def __init__(self) -> None:
        self.found: set[tuple[int, int]] = set()  # (index of a state value, axis)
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

    model: ModelState
    graph: Graph
    opsets: Mapping[str, int]
    guesses: BranchGuesses
    parent: Scope | None = None
    attributes: Mapping[str, onnx.AttributeProto] = field(default_factory=dict)
    origin: Origin | None = None  # of the standard operator that is being expanded
    depth: int = 0
    copies: int = 1  # how many times enclosing loops will unroll it
    varying_axes: VaryingAxes = field(default_factory=VaryingAxes)  # of the enclosing loop
    names: dict[str, OnnxValue] = field(default_factory=dict)
    captured: dict[Value, Value] = field(default_factory=dict)  # outer value to this graph's input
    sizes_read: dict[Value, list[Size]] = field(default_factory=dict)
    named_sizes: dict[Size, Symbol] = field(default_factory=dict)

    def inlined(self) -> Scope:
        """A scope for a sub-graph whose nodes join this graph."""
        check_nesting(self.depth + 1)
        return dataclasses.replace(self, parent=self, depth=self.depth + 1, names={})

    def nested(self, name: str, guesses: BranchGuesses) -> Scope:
        """A scope with a graph of its own, which captures outer values as inputs."""
        scope = dataclasses.replace(self.inlined(), graph=Graph(as_text(name)), guesses=guesses)
        scope.captured, scope.sizes_read, scope.named_sizes = {}, {}, {}
        return scope

    def lookup(self, name: str) -> OnnxValue:
        if not name:
            return None
        if name not in self.names:
            if self.parent is None:
                raise FormatError(f"the value {name!r} is not defined in the model")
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
        inner = self._capture(outer)
        self.model.record_type(inner, self.model.code_type(outer))
        return inner

    def _capture(self, outer: Value) -> Value:
        if outer.array is not None and _is_computed_float(outer):
            return self._recompute(outer)
        if (node := outer.producer) and isinstance(node.op, Unpack):  # weights enter it packed
            writer = Writer(self.graph, origin=node.origin)
            return node.op(writer.term(self.capture(node.inputs[0]))).value
        if outer.array is not None:
            return Value.constant(outer.array, outer.name)
        if outer.known is not None:
            sizes = Writer(self.graph).sizes(outer.known.flat, outer.known.shape)
            return sizes.astype(outer.dtype).value
        if outer not in self.captured:
            self.captured[outer] = self.graph.add_input("", outer.type)
        return self.captured[outer]

    def _recompute(self, outer: Value) -> Value:
        """Copy the nodes that compute a value: as a constant it would lose its link to weights."""
        nodes, pending = set(), [outer]
        for value in pending:
            if _is_computed_float(value) and value.producer and value.producer not in nodes:
                nodes.add(value.producer)
                pending += value.producer.inputs
        copies: dict[Value, Value] = {}
        assert outer.producer is not None
        for node in filter(nodes.__contains__, outer.producer.graph or ()):
            writer = Writer(self.graph, origin=node.origin)
            operands = [writer.term(copies.get(x) or self.capture(x)) for x in node.inputs]
            results = writer.apply(op_of(node), *operands)
            copies.update(zip(node.outputs, [result.value for result in results], strict=True))
        return copies[outer]

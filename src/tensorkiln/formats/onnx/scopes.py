"""The symbol table of an ONNX graph or function, and the state that an import shares."""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from tensorkiln.errors import FormatError
from tensorkiln.formats.onnx.guesses import Guesses
from tensorkiln.formats.onnx.limits import FunctionKey, check_nesting
from tensorkiln.formats.onnx.protos import AttributeProto, FunctionProto
from tensorkiln.formats.onnx.source import as_text
from tensorkiln.formats.onnx.tensors import CodeType, TensorReader
from tensorkiln.formats.onnx.values import ItemType, OnnxValue, mapped
from tensorkiln.graph import Graph, Origin, Size, Symbol, Value
from tensorkiln.graph.interface import Assumptions
from tensorkiln.operators import Writer, op_of
from tensorkiln.operators.packed_codes import Unpack

# A sub-graph that is converted more often than this, or a loop that is nested deeper, goes by what
# earlier conversions have found, though that may be more general than it needs.
PRECISE_ATTEMPTS = 3


@dataclass
class ModelState:
    """What all the scopes of one import share."""

    tensors: TensorReader
    functions: Mapping[FunctionKey, FunctionProto]
    channel_block: int  # of the NCHWc layout
    assumptions: Assumptions
    outcomes: dict[str, int] = field(default_factory=dict)  # of all guesses so far
    example: dict[Symbol, int] | None = None  # the free sizes of a run, which guesses follow
    guessed: bool = False  # a rank
    converted: int = 0
    unblocked: dict[Value, Value] = field(default_factory=dict)  # NCHWc values, as NCHW
    outer: dict[Value, Value] = field(default_factory=dict)  # behind nested graphs' inputs
    measured: set[Value] = field(default_factory=set)  # known to depend on float inputs
    _codes: dict[Value, CodeType] = field(default_factory=dict)  # where a DType cannot tell

    def code_type(self, value: Value) -> CodeType:
        """The value's element type as ONNX sees it, which may be one of the `NARROW_TYPES`."""
        return self._codes.get(value) or CodeType(value.dtype)

    def record_type(self, value: Value, codes: CodeType) -> None:
        if codes.bits:
            self._codes[value] = codes


class LoopHistory:
    """What earlier conversions have found out about a loop's state, and about its inner loops'.

    A body is converted again whenever its state turns out to need a wider type. Its inner loops
    then start from their earlier results, or the work would double with each level of nesting.
    """

    def __init__(self) -> None:
        # By the ranks of the state's tensors: (index of a tensor, axis whose size varies).
        self.varying_axes = defaultdict[tuple[int, ...], set[tuple[int, int]]](set)
        self.item_types: dict[int, ItemType] = {}  # of the carried sequences that are ragged
        self.conversions = 0
        self._inner = defaultdict[tuple[Origin, int], LoopHistory](LoopHistory)
        self._visits = Counter[Origin]()

    def restart(self) -> None:
        self._visits.clear()

    def of_next_loop(self, origin: Origin) -> LoopHistory:
        """A function's loop has the same origin in each call, so the calls are counted."""
        self._visits[origin] += 1
        history = self._inner[origin, self._visits[origin]]
        history.conversions += 1
        return history


def _is_computed_float(value: Value) -> bool:
    return value.dtype.is_float and value.producer is not None


@dataclass
class Scope:
    """The names of one ONNX graph or function body, and the graph that its nodes go into."""

    model: ModelState
    graph: Graph
    opsets: Mapping[str, int]
    guesses: Guesses
    parent: Scope | None = None
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)
    origin: Origin | None = None  # of the standard operator that is being expanded
    depth: int = 0
    path: tuple[str, ...] = ()  # the calls and iterations that lead here; it names guesses
    may_fork: bool = False  # whether a `Fork` is caught before it leaves this graph
    copies: int = 1  # how many times enclosing loops will unroll it
    history: LoopHistory = field(default_factory=LoopHistory)  # of the enclosing loop
    unmerged: Counter[tuple[str, ...]] = field(default_factory=Counter)  # attempts, by an If's path
    names: dict[str, OnnxValue] = field(default_factory=dict)
    captured: dict[Value, Value] = field(default_factory=dict)  # outer value to this graph's input
    sizes_read: dict[Value, list[Size]] = field(default_factory=dict)
    named_sizes: dict[Size, Symbol] = field(default_factory=dict)

    def inlined(self, place: str = "") -> Scope:
        """A scope for a sub-graph whose nodes join this graph."""
        check_nesting(self.depth + 1)
        path = (*self.path, place) if place else self.path
        return dataclasses.replace(self, parent=self, depth=self.depth + 1, path=path, names={})

    def nested(self, name: str, place: str, guesses: Guesses) -> Scope:
        """A scope with a graph of its own, which captures outer values as inputs."""
        scope = dataclasses.replace(
            self.inlined(place), graph=Graph(as_text(name)), guesses=guesses, may_fork=False
        )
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
            self.names[name] = mapped(self.capture, outer)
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
            self.model.outer[self.captured[outer]] = outer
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

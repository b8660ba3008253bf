"""What a converter is given: the node, a writer, and its inputs as constants or sizes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import xxhash

from tensorkiln.errors import LimitError, ShapeError, UnsupportedError
from tensorkiln.formats.onnx.guesses import Fork
from tensorkiln.formats.onnx.limits import MAX_LIST_LENGTH
from tensorkiln.formats.onnx.protos import (
    AttributeProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    attribute_value,
)
from tensorkiln.formats.onnx.registry import domain_of
from tensorkiln.formats.onnx.scopes import Scope
from tensorkiln.formats.onnx.source import as_text
from tensorkiln.formats.onnx.tensors import CodeType
from tensorkiln.formats.onnx.values import Argument, OnnxValue, mapped
from tensorkiln.graph import Node, Origin, Size, Symbol, Value, guards, sizes
from tensorkiln.graph.types import check_rank
from tensorkiln.operators import Term, Writer, op_of
from tensorkiln.operators.elementwise import Cast
from tensorkiln.operators.inference import compute
from tensorkiln.operators.movement import Concat, Reshape
from tensorkiln.operators.shape_code import assumed_sizes
from tensorkiln.operators.size_ops import ReadSizes
from tensorkiln.passes.analysis import free_symbols
from tensorkiln.tensor.dtypes import INTEGERS, Array, DType, holds_every_value

Option = TypeVar("Option")
Integers: TypeAlias = Term | Sequence[int]  # an input in new opsets, an attribute in old ones

_MAX_SIZE_LENGTH = 64  # atoms
_MAX_COMPUTED_BYTES = 2**26
_DATA_DEPENDENT = "a rank or an axis depends on values that are only known during the run"
_OTHER_RANK = "a rank or an axis is not the one that the graph was made for"
_MAX_GUESSED_ELEMENTS = 8
_LIKELY_INTEGERS = (1, 0, 2, 3, 4)


class UndeterminedError(Exception):
    """Abandons an import. Its arguments are those of the `Undetermined` that the caller gets."""


class _DataDependent(Exception):
    """No specialisation on the inputs would make a value constant."""


class NodeContext:
    """One node being converted. `opset` is the version of its own domain."""

    def __init__(self, scope: Scope, node: NodeProto, origin: Origin) -> None:
        self.scope, self.node, self.origin = scope, node, origin
        self.op_type: str = node.op_type
        self.domain = domain_of(node)
        self.opset = scope.opsets.get(self.domain, 0)
        self.writer = Writer(scope.graph, origin=origin)
        self.inputs = list(map(scope.lookup, node.input))
        self.guesses_made = 0
        self.attributes: dict[str, AttributeProto] = {}
        for attribute in node.attribute:
            ref = attribute.ref_attr_name
            if not ref or ref in scope.attributes:
                self.attributes[attribute.name] = scope.attributes[ref] if ref else attribute

    @property
    def place(self) -> str:
        """What tells this node from the others of its graph."""
        return ascii(list(self.node.output))

    def has_output(self, port: int) -> bool:
        return port < len(self.node.output) and bool(self.node.output[port])

    def decode(self, attribute: AttributeProto) -> Any:
        value = attribute_value(attribute)
        if isinstance(value, TensorProto | SparseTensorProto):
            return self.scope.model.tensors.read(value)
        if attribute.type == AttributeProto.STRINGS:
            return list(map(as_text, value))
        return as_text(value) if isinstance(value, bytes) else value

    def to_terms(self, value: OnnxValue) -> Argument:
        return mapped(self.writer.term, value)

    def code_type(self, term: Term) -> CodeType:
        return self.scope.model.code_type(term.value)

    # Reading inputs as constants and sizes

    def assumed_sizes(self, term: Term) -> list[Size] | None:
        return assumed_sizes(self.writer.term(term.value), self.scope.model.outer)

    def constant(self, term: Term) -> Array:
        """The elements, at import time. If they depend on inputs, the model is specialised."""
        known = None if term.value.known is not None else self.assumed_sizes(term)
        if known is not None and not sizes.symbols_in(known):
            return np.array(known, term.dtype.numpy).reshape(sizes.fixed(term.shape))
        if term.value.array is not None:
            return term.value.array
        try:
            return _constant_value(self.scope, term.value)
        except _DataDependent:
            if term.dtype not in (*INTEGERS, DType.bool):
                raise UnsupportedError(_DATA_DEPENDENT) from None
        shape = [self.fixed(size) for size in term.shape]
        if math.prod(shape) > _MAX_GUESSED_ELEMENTS:
            raise UnsupportedError(_DATA_DEPENDENT)
        likely = (0, 1) if term.dtype is DType.bool else _LIKELY_INTEGERS
        guessed = [self.guess(size, likely) for size in self.sizes(term)]
        return np.array(guessed, term.dtype.numpy).reshape(shape)

    def guess(self, size: Size, likely: Sequence[int], instead_of: str = "") -> int:
        """A size as a number, under a guard. A run that finds another has the model specialised.

        The `likely` outcomes are tried in turn, until the graph is valid.

        Args:
            instead_of: For a guess that seldom fails and decides no rank: the error to give where
                it does and the model cannot be specialised.
        """
        if isinstance(size, int):
            return size
        model, self.guesses_made = self.scope.model, self.guesses_made + 1
        where = self.scope.path, self.place, self.guesses_made
        name = xxhash.xxh32_hexdigest(ascii(where).encode())
        if name in model.assumptions.outcomes:
            likely = [model.assumptions.outcomes[name]]
        elif model.example is not None and size.symbols <= model.example.keys():
            likely = [sizes.evaluate(size, model.example), *likely]
        model.outcomes[name] = outcome = self.scope.guesses.next(list(dict.fromkeys(likely)))
        model.guessed |= not instead_of
        if self.scope.may_fork and name in model.assumptions.varying:
            raise Fork(sizes.is_zero(size - outcome), self.origin)
        self.writer.require(guards.guessed(name, size, outcome, instead_of or _OTHER_RANK))
        return outcome

    def is_one(self, size: Size) -> bool:
        """Whether a size is 1, at import time. An input's is guessed only once a run shows it."""
        if not sizes.may_be_one(size):
            return False
        if self.scope.model.example is None and sizes.symbols_in([size]) <= self.input_symbols():
            return self.fixed(size) == 1
        return bool(self.guess(sizes.is_zero(size - 1), (0, 1)))

    def input_symbols(self) -> frozenset[Symbol]:
        inputs = _enclosing(self.scope)[-1].graph.inputs
        return sizes.symbols_in(size for value in inputs for size in value.shape)

    def integers(self, given: Integers) -> list[int]:
        if not isinstance(given, Term):
            return list(map(int, given))
        array = self.constant(given)
        self._check_list(array.size)
        return list(map(int, array.flat))

    def _check_list(self, length: int) -> None:
        """A list of sizes or axes is short, except for a Split's, which has one for each output."""
        if length > max(MAX_LIST_LENGTH, len(self.node.output)):
            raise LimitError(f"a list of {length} sizes or axes is beyond {MAX_LIST_LENGTH}")

    def integer(self, given: Term | int) -> int:
        (number,) = self.integers(given) if isinstance(given, Term) else [given]
        return number

    def fixed(self, size: Size) -> int:
        """A size as a number, at import time. If it is symbolic, the model is specialised."""
        return size if isinstance(size, int) else self.integer(self.writer.sizes([size]))

    def sizes(self, given: Integers) -> list[Size]:
        """A tensor's elements as sizes. Data-dependent ones are read during the run."""
        if not isinstance(given, Term):
            return list(given)
        if given.value not in self.scope.sizes_read:
            self._check_list(self.fixed(given.type.size))
            found = [size for piece in list_pieces(given) for size in self._read(piece)]
            self.scope.sizes_read[given.value] = found
        return list(self.scope.sizes_read[given.value])

    def _read(self, piece: Term) -> list[Size]:
        if (known := self.assumed_sizes(piece)) is not None:
            return known
        names = [sizes.fresh_symbol(signed=True) for _ in range(self.fixed(piece.type.size))]
        ReadSizes(tuple(names)).results(piece.astype(DType.int64))
        return list(names)

    def size(self, given: Term | int) -> Size:
        found = self.sizes(given) if isinstance(given, Term) else [given]
        if len(found) != 1:
            raise ShapeError(f"expected one number, not {len(found)}")
        return found[0]

    @staticmethod
    def is_data_dependent(*given: Size) -> bool:
        return any(symbol.low < 0 for symbol in sizes.symbols_in(given))

    def dimension(self, size: Size, always: bool = False) -> Size:
        """A size for use in a shape. A data-dependent or long one is bound to a new symbol."""
        if not (always or self.is_data_dependent(size) or sizes.length(size) > _MAX_SIZE_LENGTH):
            return size
        if size not in (names := self.scope.named_sizes):
            self.writer.require(guards.at_most(0, size, "the size {1} is negative"))
            self.writer.require(guards.within_symbol_limit(size))
            names[size] = sizes.fresh_symbol()
            ReadSizes((names[size],)).results(self.writer.sizes([size]))
        return names[size]

    def sizes_of_axes(self, given: Integers) -> list[Size]:
        found = self.sizes(given)
        check_rank(len(found))
        return found

    def shape(self, given: Integers) -> list[Size]:
        return list(map(self.dimension, self.sizes_of_axes(given)))

    def lengths(self, given: Integers) -> list[Size]:
        """The lengths of the parts of a split."""
        return list(map(self.dimension, self.sizes(given)))

    def scalar(self, number: float, dtype: DType) -> Term:
        return self.writer.constant(np.array(number), dtype)


def choice(options: Mapping[str, Option], name: str, role: str) -> Option:
    if name not in options:
        raise UnsupportedError(f"{role} cannot be {name!r}; it may be {', '.join(options)}")
    return options[name]


def list_pieces(term: Term) -> list[Term]:
    """Look through Concat, Reshape and Cast, so that the known parts of a list stay known."""
    found, pending = [], [term]
    while pending:
        piece = pending.pop()
        node = piece.value.producer
        if node and piece.value.known is None and _keeps_order_and_values(node):
            pending.extend(map(term.writer.term, reversed(node.inputs)))
        else:
            found.append(piece)
    return found


def _keeps_order_and_values(node: Node) -> bool:
    if isinstance(node.op, Cast):
        return holds_every_value(node.op.to, node.inputs[0].dtype)
    return isinstance(node.op, Reshape) or node.op == Concat(0)


def _constant_value(scope: Scope, value: Value) -> Array:
    if not value.dtype.is_float and _leads_to_float_input(scope, value):
        raise _DataDependent
    nodes, inputs, uses_shapes = _dependencies(scope, value)
    if _is_measured(value, nodes, inputs):
        raise _DataDependent
    if inputs or uses_shapes:
        raise UndeterminedError(frozenset(x.name for x in inputs), uses_shapes)
    arrays: dict[Value, Array] = {}
    for node in scope.graph:
        if node in nodes:
            _evaluate(node, arrays)
    if value not in arrays:
        raise _DataDependent
    return arrays[value]


def _leads_to_float_input(scope: Scope, value: Value) -> bool:
    """Follows one path, and remembers it. That spares most searches through the whole graph."""
    path, model = [value], scope.model
    while value not in model.measured:
        sources = value.producer.inputs if value.producer else [model.outer.get(value)]
        if not (unknown := [x for x in sources if x is not None and x.array is None]):
            if value.producer or value.known is not None or not value.dtype.is_float:
                return False
            break
        path.append(value := unknown[0])
    model.measured.update(path)
    return True


def _is_measured(value: Value, nodes: set[Node], inputs: set[Value]) -> bool:
    """Whether a value comes from a run's data, and not from inputs that only configure it."""
    if any(x.dtype is DType.string for x in inputs):
        return True
    has_floats = any(x.dtype.is_float for x in inputs)
    return not value.dtype.is_float and (has_floats or any(node.op.defines for node in nodes))


def _evaluate(node: Node, arrays: dict[Value, Array]) -> None:
    """Inference folds only small tensors, so larger intermediates are computed here."""
    operands = [arrays.get(x, x.array) for x in node.inputs]
    known = [array for array in operands if array is not None]
    made = [x.type.nbytes for x in node.outputs]
    affordable = all(isinstance(size, int) and size <= _MAX_COMPUTED_BYTES for size in made)
    if (
        len(known) == len(operands)
        and affordable
        and op_of(node).is_foldable
        and not node.op.symbols
    ):
        results = compute(op_of(node), known, [x.dtype for x in node.outputs])
        arrays.update(zip(node.outputs, results, strict=True))


def _enclosing(scope: Scope) -> list[Scope]:
    scopes = [scope]
    while scopes[-1].parent is not None:
        scopes.append(scopes[-1].parent)
    return scopes


def _dependencies(scope: Scope, value: Value) -> tuple[set[Node], set[Value], bool]:
    """The nodes and model inputs that a value depends on, and whether it depends on free sizes."""
    graphs = dict.fromkeys(it.graph for it in _enclosing(scope))
    definers = {name: node for graph in graphs for node in graph for name in node.op.defines}
    nodes: set[Node] = set()
    inputs, uses_shapes = set(), False
    pending: list[Value | Node] = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, Node) and item not in nodes:
            nodes.add(item)
            symbols = item.op.symbols.union(*map(free_symbols, item.op.graphs))
            symbols -= set(item.op.defines)
            uses_shapes |= not symbols <= definers.keys()
            pending += [*item.inputs, *(definers[name] for name in symbols & definers.keys())]
        elif isinstance(item, Value) and item.array is None:
            source = item.producer or scope.model.outer.get(item)
            if source is not None:
                pending.append(source)
            elif item.name:
                inputs.add(item)
            else:
                raise _DataDependent
    return nodes, inputs, uses_shapes

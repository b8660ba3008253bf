"""One ONNX node on its way into the graph: what a converter is given."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import onnx
from onnx import AttributeProto

from tensorkiln.errors import (
    LimitError,
    ShapeError,
    UnsupportedError,
)
from tensorkiln.formats.onnx import constant_evaluation
from tensorkiln.formats.onnx.limits import MAX_LIST_LENGTH
from tensorkiln.formats.onnx.registry import domain_of
from tensorkiln.formats.onnx.schemas import OnnxValue
from tensorkiln.formats.onnx.scopes import Scope
from tensorkiln.formats.onnx.source import as_text
from tensorkiln.graph import Origin, Size, guards, sizes
from tensorkiln.graph.types import check_rank
from tensorkiln.operators import Term, Writer
from tensorkiln.operators.shape_code import assumed_sizes
from tensorkiln.operators.size_ops import ReadSizes
from tensorkiln.tensor.dtypes import Array, DType

Option = TypeVar("Option")
Argument: TypeAlias = Term | list[Term] | None
Integers: TypeAlias = Term | Sequence[int]  # an input in new opsets, an attribute in old ones

_MAX_SIZE_LENGTH = 32  # symbols


class NodeContext:
    def __init__(self, scope: Scope, node: onnx.NodeProto, origin: Origin) -> None:
        self.scope, self.node, self.origin = scope, node, origin
        self.op_type: str = node.op_type
        self.domain = domain_of(node)
        self.opset = scope.opsets.get(self.domain, 0)
        self.writer = Writer(scope.graph, origin=origin)
        self.inputs = list(map(scope.lookup, node.input))
        self.attributes: dict[str, AttributeProto] = {}
        for attribute in node.attribute:
            ref = attribute.ref_attr_name
            if not ref or ref in scope.attributes:
                self.attributes[attribute.name] = scope.attributes[ref] if ref else attribute

    def has_output(self, port: int) -> bool:
        return port < len(self.node.output) and bool(self.node.output[port])

    def decode(self, attribute: AttributeProto) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
            return self.scope.model.tensors.read(value)
        if attribute.type == AttributeProto.STRINGS:
            return list(map(as_text, value))
        return as_text(value) if isinstance(value, bytes) else value

    def to_terms(self, value: OnnxValue) -> Argument:
        if isinstance(value, list):
            return list(map(self.writer.term, value))
        return None if value is None else self.writer.term(value)

    # Reading inputs as constants and sizes

    def assumed_sizes(self, term: Term) -> list[Size] | None:
        return assumed_sizes(
            self.writer.term(term.value), constant_evaluation.outer_values(self.scope)
        )

    def constant(self, term: Term) -> Array:
        """Elements that must be known now. If inputs decide them, the model is specialised."""
        known = None if term.value.known is not None else self.assumed_sizes(term)
        if known is not None and not sizes.symbols_in(known):
            return np.array(known, term.dtype.numpy).reshape(sizes.fixed(term.shape))
        return constant_evaluation.constant(self.scope, term.value)

    def integers(self, given: Integers) -> list[int]:
        if not isinstance(given, Term):
            return list(map(int, given))
        array = self.constant(given)
        self._check_list(array.size)
        return list(map(int, array.flat))

    def _check_list(self, length: int) -> None:
        """A list of sizes or axes is never long, but for a Split's, with one for each output."""
        if length > max(MAX_LIST_LENGTH, len(self.node.output)):
            raise LimitError(f"a list of {length} sizes or axes is beyond {MAX_LIST_LENGTH}")

    def integer(self, given: Term | int) -> int:
        (number,) = self.integers(given) if isinstance(given, Term) else [given]
        return number

    def fixed(self, size: Size) -> int:
        """A size that must be a number now."""
        return size if isinstance(size, int) else self.integer(self.writer.sizes([size]))

    def sizes(self, given: Integers) -> list[Size]:
        """A tensor's elements as sizes. Those that come from data are read during the run."""
        if not isinstance(given, Term):
            return list(given)
        if given.value not in self.scope.sizes_read:
            self._check_list(self.fixed(given.type.size))
            found = [
                size for piece in constant_evaluation.pieces(given) for size in self._read(piece)
            ]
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
        """A size for a shape. One from data, or a long one, gets a name to keep formulas short."""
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
        """Of the parts that a tensor is cut into."""
        return list(map(self.dimension, self.sizes(given)))

    def scalar(self, number: float, dtype: DType) -> Term:
        return self.writer.constant(np.array(number), dtype)


def choice(options: Mapping[str, Option], name: str, role: str) -> Option:
    if name not in options:
        raise UnsupportedError(f"{role} cannot be {name!r}; it may be {', '.join(options)}")
    return options[name]


def to_values(argument: Argument) -> OnnxValue:
    if isinstance(argument, list):
        return [term.value for term in argument]
    return None if argument is None else argument.value

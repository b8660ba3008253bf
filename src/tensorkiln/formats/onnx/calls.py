"""One ONNX node on its way into the graph: what a converter is given."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np
import onnx
from onnx import AttributeProto
from onnx.defs import OpSchema

from tensorkiln.errors import (
    Error,
    FormatError,
    GraphError,
    LimitError,
    ShapeError,
    UnsupportedError,
)
from tensorkiln.formats.onnx import constant_evaluation
from tensorkiln.formats.onnx.expansion import MAX_LIST_LENGTH, check_length
from tensorkiln.formats.onnx.source import as_text
from tensorkiln.formats.onnx.support import Converter, domain_of, schema_of
from tensorkiln.formats.onnx.tensors import TYPE_CODES
from tensorkiln.graph import Origin, Size, Value, guards, sizes
from tensorkiln.graph.types import check_rank
from tensorkiln.operators import Term, Writer
from tensorkiln.operators.shape_code import assumed_sizes
from tensorkiln.operators.size_ops import ReadSizes
from tensorkiln.tensor.dtypes import Array, DType

if TYPE_CHECKING:
    from tensorkiln.formats.onnx.scopes import Scope

Option = TypeVar("Option")
Item: TypeAlias = Value | list[Value] | None  # a tensor, a sequence, or an absent input
Argument: TypeAlias = Term | list[Term] | None
Integers: TypeAlias = Term | Sequence[int]  # an input in new opsets, an attribute in old ones

_LONGEST_SIZE = 32  # symbols


class Call:
    def __init__(self, scope: Scope, node: onnx.NodeProto, origin: Origin) -> None:
        self.scope, self.node, self.origin = scope, node, origin
        self.op_type: str = node.op_type
        self.domain = domain_of(node)
        self.opset = scope.opsets.get(self.domain, 0)
        self.writer = Writer(scope.graph, origin=origin)
        self.inputs = list(map(scope.lookup, node.input))
        self.attributes: dict[str, AttributeProto] = {}
        for attribute in node.attribute:
            link = attribute.ref_attr_name
            if not link or link in scope.attributes:
                self.attributes[attribute.name] = scope.attributes[link] if link else attribute

    @property
    def schema(self) -> OpSchema:
        schema = schema_of(self.op_type, self.opset, self.domain)
        if schema is None:
            raise UnsupportedError(f"there is no such operator at opset {self.opset}")
        return schema

    def wants(self, port: int) -> bool:
        return port < len(self.node.output) and bool(self.node.output[port])

    # Checking and dispatching

    def check(self) -> None:
        """Hold the node against its schema, so that converters need not."""
        form, count = _form(self.schema), len(self.inputs)
        if count > self.schema.max_input:
            raise FormatError(f"it takes at most {self.schema.max_input} inputs, not {count}")
        for port in range(max(count, self.schema.min_input)):
            name, optional, kinds = form.inputs[min(port, len(form.inputs) - 1)]
            item = self.inputs[port] if port < count else None
            if item is None and not optional and "optional" not in kinds:
                raise FormatError(f"its input {name!r} is missing")
            kind = "seq" if isinstance(item, list) else "tensor"
            if item is not None and kind not in kinds:
                raise FormatError(f"its input {name!r} is of the wrong kind: {kind}")
        if missing := form.required - self.attributes.keys():
            raise FormatError(f"its attribute {min(missing)!r} is missing")
        for name, attribute in self.attributes.items():
            if name not in form.types and not str(name).startswith("_"):
                raise FormatError(f"it has no attribute {name!r} at opset {self.opset}")
            if form.types.get(name, attribute.type) != attribute.type:
                raise FormatError(f"its attribute {name!r} has the wrong type")

    def defaults(self) -> list[AttributeProto]:
        return list(_form(self.schema).defaults.values())

    def convert(self, converter: Converter) -> list[Item]:
        form, keywords = _form(self.schema), {}
        for name, attribute in {**form.defaults, **self.attributes}.items():
            if name in converter.parameters:
                keywords[name] = self._decoded(attribute)
            elif name in self.attributes and name in form.types and name not in converter.ignored:
                raise UnsupportedError(f"its attribute {name!r} is not supported")
        try:
            made = converter.function(self, *map(self.terms, self.inputs), **keywords)
        except Error:
            raise
        except (ValueError, IndexError, ArithmeticError) as error:
            raise GraphError(f"its inputs and attributes do not fit together: {error}") from error
        results = list(map(self.item, made if isinstance(made, tuple) else [made]))
        for sequence in (it for it in results if isinstance(it, list)):
            check_length(len(sequence))
        if any(self.node.output[len(results) :]):
            raise GraphError(f"it gives {len(results)} results, not {len(self.node.output)}")
        return results

    def _decoded(self, attribute: AttributeProto) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
            return self.scope.model.tensors.read(value)
        if attribute.type == AttributeProto.STRINGS:
            return list(map(as_text, value))
        return as_text(value) if isinstance(value, bytes) else value

    def standard_body(self) -> onnx.FunctionProto:
        """The function by which the standard defines this operator, for these inputs."""
        schema: Any = self.schema
        if schema.has_function:
            version = _nearest(schema.function_opset_versions, self.opset)
            return onnx.FunctionProto.FromString(schema.get_function_with_opset_version(version))
        node = onnx.helper.make_node(self.op_type, self.node.input, self.node.output)
        node.domain = self.domain
        for name, attribute in self.attributes.items():
            node.attribute.add().CopyFrom(attribute)
            node.attribute[-1].name = name
        version = _nearest(schema.context_dependent_function_opset_versions, self.opset)
        types = [_type_proto(item).SerializeToString() for item in self.inputs]
        build = schema.get_context_dependent_function_with_opset_version
        try:
            body = onnx.FunctionProto.FromString(build(version, node.SerializeToString(), types))
        except (RuntimeError, ValueError, onnx.shape_inference.InferenceError) as error:
            raise GraphError(str(error)) from None
        if not body.node:
            raise UnsupportedError("the standard gives no body for these inputs and attributes")
        return body

    def terms(self, item: Item) -> Argument:
        if isinstance(item, list):
            return list(map(self.writer.term, item))
        return None if item is None else self.writer.term(item)

    @staticmethod
    def item(argument: Argument) -> Item:
        if isinstance(argument, list):
            return [term.value for term in argument]
        return None if argument is None else argument.value

    # What converters ask about their inputs

    def assumed_sizes(self, term: Term) -> list[Size] | None:
        return assumed_sizes(
            self.writer.term(term.value), constant_evaluation.outer_values(self.scope)
        )

    def constant(self, term: Term) -> Array:
        """Elements that must be known now. If inputs decide them, the model is specialised."""
        held = None if term.value.known is not None else self.assumed_sizes(term)
        if held is not None and not sizes.symbols_in(held):
            return np.array(held, term.dtype.numpy).reshape(sizes.fixed(term.shape))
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
        if (held := self.assumed_sizes(piece)) is not None:
            return held
        names = [sizes.fresh_symbol(signed=True) for _ in range(self.fixed(piece.type.size))]
        ReadSizes(tuple(names)).results(piece.astype(DType.int64))
        return list(names)

    def size(self, given: Term | int) -> Size:
        found = self.sizes(given) if isinstance(given, Term) else [given]
        if len(found) != 1:
            raise ShapeError(f"expected one number, not {len(found)}")
        return found[0]

    @staticmethod
    def is_from_data(*given: Size) -> bool:
        return any(symbol.low < 0 for symbol in sizes.symbols_in(given))

    def settle(self, size: Size, always: bool = False) -> Size:
        """A size for a shape. One from data, or a long one, gets a name to keep formulas short."""
        if not (always or self.is_from_data(size) or sizes.length(size) > _LONGEST_SIZE):
            return size
        if size not in (names := self.scope.named_sizes):
            self.writer.require(guards.at_most(0, size, "the size {1} is negative"))
            self.writer.require(guards.fits_a_free_size(size))
            names[size] = sizes.fresh_symbol()
            ReadSizes((names[size],)).results(self.writer.sizes([size]))
        return names[size]

    def sizes_of_axes(self, given: Integers) -> list[Size]:
        found = self.sizes(given)
        check_rank(len(found))
        return found

    def shape(self, given: Integers) -> list[Size]:
        return list(map(self.settle, self.sizes_of_axes(given)))

    def lengths(self, given: Integers) -> list[Size]:
        """Of the parts that a tensor is cut into."""
        return list(map(self.settle, self.sizes(given)))

    def scalar(self, number: float, dtype: DType) -> Term:
        return self.writer.constant(np.array(number), dtype)


def choice(options: Mapping[str, Option], name: str, role: str) -> Option:
    if name not in options:
        raise UnsupportedError(f"{role} cannot be {name!r}; it may be {', '.join(options)}")
    return options[name]


class _Form:
    """A schema's facts, read once: its Python binding rebuilds them on every access."""

    def __init__(self, schema: OpSchema) -> None:
        optional = OpSchema.FormalParameterOption.Optional
        self.inputs = [
            (it.name, it.option == optional, {text.partition("(")[0] for text in it.types})
            for it in schema.inputs
        ]
        attributes: dict[str, Any] = schema.attributes
        self.types = {name: int(it.type) for name, it in attributes.items()}
        self.required = {name for name, it in attributes.items() if it.required}
        defaults = (it.default_value for it in attributes.values())
        self.defaults = {default.name: default for default in defaults if default.name}


_form = cache(_Form)


def _nearest(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def _type_proto(item: Item) -> onnx.TypeProto:
    if isinstance(item, list):
        return onnx.helper.make_sequence_type_proto(_type_proto(item[0] if item else None))
    if item is None:
        return onnx.TypeProto()
    shape = [size if isinstance(size, int) else None for size in item.shape]
    return onnx.helper.make_tensor_type_proto(TYPE_CODES[item.dtype], shape)

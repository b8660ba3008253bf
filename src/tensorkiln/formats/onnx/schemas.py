"""Operators' schemas: the standard's, from `onnx.defs`, and those that converters declare."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from tensorkiln.errors import DTypeError, FormatError, GraphError, UnsupportedError
from tensorkiln.formats.onnx.protos import (
    AttributeProto,
    FunctionProto,
    InferenceError,
    NodeProto,
    TensorProto,
    TypeProto,
    defs,
    make_attribute,
    sequence_type,
    tensor_type,
)
from tensorkiln.formats.onnx.tensors import TYPE_CODES
from tensorkiln.formats.onnx.values import Map, OnnxValue, Ragged, kind_of
from tensorkiln.graph import Value

FLOAT_TYPES = "T: float | float16 | bfloat16"  # a declaration that many schemas share

_DECLARATION = re.compile(r"(\w+)([?*+]?)(?:\s*:\s*([^=]+?))?(?:\s*=\s*(.+))?")


class Parameter(NamedTuple):
    """A formal input. `types` are the element types that it may have, or empty for any."""

    name: str
    optional: bool
    kinds: frozenset[str] = frozenset(["tensor"])  # of "tensor", "seq", "map" and "optional"
    types: tuple[str, ...] = ()
    type_variable: str = ""


class Schema(NamedTuple):
    """What a node of one operator may have. A variadic input is the last."""

    inputs: Sequence[Parameter]
    min_inputs: int
    max_inputs: float
    max_outputs: float
    attribute_types: Mapping[str, int]
    required: frozenset[str]
    defaults: Mapping[str, AttributeProto]
    standard: Any = None  # the OpSchema, if the schema is from `onnx.defs`

    @staticmethod
    def parse(inputs: str, outputs: str, attributes: str = "", types: str = "") -> Schema:
        """A schema from four comma-separated lists, in ONNX's names for types.

        `name?` is optional, `name+` is one or more, and `name*` is any number, each optional:

            Schema.parse(
                inputs="A: T, scale: float | float16, zero_point?: T, others*",
                outputs="Y, mask?",
                attributes="N: int, axes: ints = [0, 1], mode: string = 'fast', alpha?: float",
                types="T: uint8 | int8",
            )
        """
        variables = {name: union for name, _, union, _ in _declarations(types)}
        parameters, least, most = [], 0, 0.0
        for name, mark, type, _ in _declarations(inputs):
            allowed = tuple(variables.get(type, type).replace("|", " ").split())
            for element_type in allowed:
                TensorProto.DataType.Value(element_type.upper())  # raises if it is misspelt
            variable = type if type in variables else ""
            optional = mark in ("?", "*")
            parameters.append(Parameter(name, optional, types=allowed, type_variable=variable))
            least, most = least if optional else len(parameters), most + _max_count(mark)
        attribute_types, required, defaults = {}, set(), {}
        for name, mark, type, default in _declarations(attributes):
            attribute_types[name] = code = AttributeProto.AttributeType.Value(type.upper())
            if default:
                value = float(default) if type == "float" else ast.literal_eval(default)
                defaults[name] = make_attribute(name, code, value)
            elif not mark:
                required.add(name)
        results = sum(_max_count(mark) for _, mark, _, _ in _declarations(outputs))
        return Schema(
            parameters, least, most, results, attribute_types, frozenset(required), defaults
        )

    def check(
        self,
        inputs: Sequence[OnnxValue],
        outputs: Sequence[str],
        attributes: Mapping[str, AttributeProto],
        opset: int,
    ) -> None:
        """Validate a node, so that converters need not."""
        if len(inputs) > self.max_inputs:
            raise FormatError(f"it takes at most {self.max_inputs:.0f} inputs, not {len(inputs)}")
        if any(name for port, name in enumerate(outputs) if port >= self.max_outputs):
            raise FormatError(f"it has at most {self.max_outputs:.0f} outputs, not {len(outputs)}")
        bound: dict[str, str] = {}
        for port, given in enumerate([*inputs, *[None] * (self.min_inputs - len(inputs))]):
            _check_input(self.inputs[min(port, len(self.inputs) - 1)], given, bound)
        if missing := self.required - attributes.keys():
            raise FormatError(f"its attribute {min(missing)!r} is missing")
        for name, attribute in attributes.items():
            if name not in self.attribute_types and not str(name).startswith("_"):
                raise FormatError(f"it has no attribute {name!r} at opset {opset}")
            if self.attribute_types.get(name, attribute.type) != attribute.type:
                raise FormatError(f"its attribute {name!r} has the wrong type")

    @property
    def has_body(self) -> bool:
        """Whether the standard defines the operator as a function of other operators."""
        schema = self.standard
        return bool(schema and (schema.has_function or schema.has_context_dependent_function))

    def body(self, node: NodeProto, input_types: Sequence[TypeProto], opset: int) -> FunctionProto:
        """The standard's function for the operator, which may depend on the node and its types."""
        schema = self.standard

        def nearest(versions: Sequence[int]) -> int:
            return max((version for version in versions if version <= opset), default=min(versions))

        if schema.has_function:
            body = schema.get_function_with_opset_version(nearest(schema.function_opset_versions))
            return FunctionProto.FromString(body)
        try:
            body = schema.get_context_dependent_function_with_opset_version(
                nearest(schema.context_dependent_function_opset_versions),
                node.SerializeToString(),
                [type.SerializeToString() for type in input_types],
            )
        except (RuntimeError, ValueError, InferenceError) as error:
            raise GraphError(str(error)) from None
        if not (function := FunctionProto.FromString(body)).node:
            raise UnsupportedError("the standard gives no body for these inputs and attributes")
        return function


def float_schema(inputs: str, attributes: str = "", outputs: str = "Y") -> Schema:
    """A schema in which `T` and `V` each stand for a floating-point type."""
    floats = "float | double | float16 | bfloat16"
    return Schema.parse(inputs, outputs, attributes, f"T: {floats}, V: {floats}")


def _declarations(text: str) -> list[tuple[str, ...]]:
    """The name, mark, type and default of each entry of a list."""
    entries = re.findall(r"""(?:\[.*?\]|'.*?'|".*?"|[^,])+""", text.strip())
    matches = [_DECLARATION.fullmatch(entry.strip()) for entry in entries]
    if not all(matches):
        raise ValueError(f"cannot parse the declarations {text!r}")
    return [match.groups("") for match in matches if match]


def _max_count(mark: str) -> float:
    return math.inf if mark in ("*", "+") else 1


def _check_input(formal: Parameter, given: OnnxValue, bound: dict[str, str]) -> None:
    """`bound` has the element type that earlier inputs gave each type variable."""
    if given is None:
        if not formal.optional and "optional" not in formal.kinds:
            raise FormatError(f"its input {formal.name!r} is missing")
    elif (kind := kind_of(given)) not in formal.kinds:
        raise FormatError(f"its input {formal.name!r} is of the wrong kind: {kind}")
    elif formal.types and isinstance(given, Value):
        type = given.dtype.onnx_name
        allowed = [bound[formal.type_variable]] if formal.type_variable in bound else formal.types
        if type not in allowed:
            raise DTypeError(
                f"its input {formal.name!r} must be {' or '.join(allowed)}, not {type}"
            )
        if formal.type_variable:
            bound[formal.type_variable] = type


def _kinds(types: Iterable[str]) -> frozenset[str]:
    """An optional value is held as its content, so it has that kind too."""
    spellings = (it for type in types for it in (type, type.removeprefix("optional(")))
    return frozenset(it.partition("(")[0] for it in spellings)


@cache
def standard_schema(domain: str, op_type: str, opset: int) -> Schema | None:
    """Cached, since OpSchema rebuilds its lists on every access.

    Element types and the number of outputs are left open: models exceed the standard in both, and
    the converters take what they can.
    """
    try:
        schema = defs.get_schema(op_type, opset, domain)
    except (defs.SchemaError, TypeError):  # the latter for a version beyond 32 bits
        return None
    optional, attributes = defs.OpSchema.FormalParameterOption.Optional, schema.attributes
    inputs = [Parameter(it.name, it.option == optional, _kinds(it.types)) for it in schema.inputs]
    defaults = (AttributeProto.FromString(it._default_value) for it in attributes.values())
    return Schema(
        inputs,
        schema.min_input,
        schema.max_input,
        max_outputs=math.inf,
        attribute_types={name: int(it.type) for name, it in attributes.items()},
        required=frozenset(name for name, it in attributes.items() if it.required),
        defaults={default.name: default for default in defaults if default.name},
        standard=schema,
    )


def type_proto(value: OnnxValue) -> TypeProto:
    if isinstance(value, list):
        return sequence_type(type_proto(value[0] if value else None))
    if isinstance(value, Ragged):
        item = tensor_type(TYPE_CODES[value.elements.dtype], None)
        return sequence_type(item)
    if value is None or isinstance(value, Map):
        return TypeProto()
    shape = [size if isinstance(size, int) else None for size in value.shape]
    return tensor_type(TYPE_CODES[value.dtype], shape)

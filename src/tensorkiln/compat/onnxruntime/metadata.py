"""What a session says about its model."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tensorkiln.driver.compiled_model import CompiledModel
from tensorkiln.graph.interface import Declaration, DeclaredShape, Interface
from tensorkiln.graph.parts import ELEMENTS, KEYS, VALUES, part
from tensorkiln.tensor.dtypes import DType

__all__ = ["ModelMetadata", "NodeArg"]


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    _shape: DeclaredShape

    @property
    def shape(self) -> list[int | str | None]:
        """A new list, since scripts fill in its free sizes."""
        return list(self._shape)

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


@dataclass
class ModelMetadata:
    custom_metadata_map: dict[str, str]
    producer_name: str = ""
    graph_name: str = ""
    graph_description: str = ""
    domain: str = ""
    description: str = ""
    version: int = 0


def model_metadata(interface: Interface) -> ModelMetadata:
    facts: dict[str, Any] = dict(interface.facts)
    return ModelMetadata(dict(interface.properties), **facts)


def node_args(declarations: Iterable[Declaration]) -> list[NodeArg]:
    return [NodeArg(it.name, it.onnx_type, it.shape or ()) for it in declarations]


def output_args(model: CompiledModel) -> list[NodeArg]:
    """ONNX Runtime adds what it can infer to the declarations, and packages read those sizes."""
    tensors = _compiled_outputs(model)
    return node_args(_completed(declared, tensors) for declared in model.interface.outputs)


def _compiled_outputs(model: CompiledModel) -> dict[str, Declaration]:
    """From the compiled code, since a warm start has no graph."""
    compiled = model.default.compiled if model.default else None
    if compiled is None:
        return {}
    signature, executable = compiled.signature, compiled.code.executable
    declared = {it.name: it.shape for it in model.interface.inputs}
    inputs = [declared.get(name) for name in signature.inputs]

    def size(register: int) -> int | str | None:
        if register not in executable.free_sizes:
            return int(executable.registers[register]) or None  # only constants start above 0
        number, axis = executable.free_sizes[register]
        return shape[axis] if (shape := inputs[number]) else None

    def described(number: int, name: str) -> Declaration:
        tensor = executable.outputs[number].tensor
        dtype = DType.string if number in executable.string_outputs else tensor.dtype
        is_certain = not signature.guessed and not signature.outcomes
        return Declaration(name, dtype, tuple(map(size, tensor.shape)) if is_certain else None)

    return {name: described(number, name) for number, name in enumerate(signature.outputs)}


def _completed(declared: Declaration, tensors: Mapping[str, Declaration]) -> Declaration:
    name = declared.name
    if tensor := tensors.get(name):
        shape = tensor.shape if declared.shape is None else declared.shape
        if shape and tensor.shape and len(shape) == len(tensor.shape):
            shape = tuple(map(_more_exact, shape, tensor.shape))
        return replace(declared, dtype=declared.dtype or tensor.dtype, shape=shape)
    if declared.dtype:
        return declared
    if values := tensors.get(part(name, VALUES)):
        keys, is_listed = tensors[part(name, KEYS)].dtype, len(values.shape or ()) != 1
        return Declaration(name, values.dtype, None, keys, is_listed)
    items = tensors.get(part(name, ELEMENTS)) or tensors.get(part(name, 0))
    return replace(declared, dtype=items.dtype, sequence=True) if items else declared


def _more_exact(declared: int | str | None, inferred: int | str | None) -> int | str | None:
    is_better = declared is None or (isinstance(declared, str) and isinstance(inferred, int))
    return inferred if is_better else declared

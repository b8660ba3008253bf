"""What a session says about its model."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tensorkiln.compat.onnxruntime.element_types import TENSOR_TYPES
from tensorkiln.driver.compiled_model import CompiledModel
from tensorkiln.graph.interface import Declaration, DeclaredShape, Interface

__all__ = ["ModelMetadata", "NodeArg"]


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]

    def __hash__(self) -> int:
        return hash(self.name)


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
    return [
        NodeArg(
            it.name,
            TENSOR_TYPES[it.dtype] if it.dtype else "tensor(undefined)",
            list(it.shape or ()),
        )
        for it in declarations
    ]


def output_args(model: CompiledModel) -> list[NodeArg]:
    """ONNX Runtime adds what it can infer to the declarations, and packages read those sizes."""
    inferred = _inferred_outputs(model)
    return node_args(_merged(it, inferred.get(it.name)) for it in model.interface.outputs)


def _inferred_outputs(model: CompiledModel) -> dict[str, Declaration]:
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

    return {
        name: Declaration(name, dtype, None if signature.guessed else tuple(map(size, shape)))
        for name, ((_, dtype, shape), _) in zip(signature.outputs, executable.outputs, strict=True)
    }


def _merged(declared: Declaration, inferred: Declaration | None) -> Declaration:
    if inferred is None:
        return declared
    shape: DeclaredShape | None = declared.shape
    if shape is None:
        shape = inferred.shape
    elif inferred.shape is not None and len(inferred.shape) == len(shape):
        shape = tuple(map(_more_exact, shape, inferred.shape))
    return Declaration(declared.name, declared.dtype or inferred.dtype, shape)


def _more_exact(declared: int | str | None, inferred: int | str | None) -> int | str | None:
    is_better = declared is None or (isinstance(declared, str) and isinstance(inferred, int))
    return inferred if is_better else declared

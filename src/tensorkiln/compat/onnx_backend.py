"""ONNX's back-end interface. This module can be given to `onnx.backend.test.BackendTest`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx.backend.base import BackendRep, namedtupledict

from tensorkiln.api.models import compile
from tensorkiln.api.program import Program
from tensorkiln.errors import InputError, OptionError
from tensorkiln.formats.onnx.tensors import TYPE_CODES
from tensorkiln.tensor.dtypes import Array, DType

__all__ = ["prepare", "run_model", "run_node", "supports_device"]

Inputs: TypeAlias = Mapping[str, ArrayLike] | Sequence[ArrayLike] | Array

_TOLERANCES = ("rtol", "atol")  # ONNX's test runner passes these along with the options


class PreparedModel(BackendRep):
    def __init__(self, program: Program) -> None:
        self._program = program
        self._names = [declared.name for declared in program.interface.outputs]
        self._outputs = namedtupledict("Outputs", self._names)

    def run(self, inputs: Inputs, **_: Any) -> tuple[Array, ...]:
        """The outputs, which can be read by position or by name."""
        names = [declared.name for declared in self._program.interface.inputs]
        outputs = self._program.run(by_name(inputs, names))
        return self._outputs(*(outputs[name] for name in self._names))


def supports_device(device: str) -> bool:
    return device.partition(":")[0] == "CPU"


def prepare(model: onnx.ModelProto, device: str = "CPU", **options: Any) -> PreparedModel:
    """Compile a model. The options are those of `tensorkiln.compile`."""
    if not supports_device(device):
        raise OptionError(f"the device cannot be {device!r}; it may be CPU")
    wanted = {name: value for name, value in options.items() if name not in _TOLERANCES}
    return PreparedModel(compile(model, **wanted))


def run_model(
    model: onnx.ModelProto, inputs: Inputs, device: str = "CPU", **options: Any
) -> tuple[Array, ...]:
    return prepare(model, device, **options).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Inputs,
    device: str = "CPU",
    outputs_info: object = None,
    opset_version: int | None = None,
    **options: Any,
) -> tuple[Array, ...]:
    """Run one node, at the newest opset unless another is given."""
    given = by_name(inputs, [name for name in node.input if name])
    arrays = {name: np.asarray(array) for name, array in given.items()}
    declared = [
        onnx.helper.make_tensor_value_info(name, TYPE_CODES[DType.of(array.dtype)], array.shape)
        for name, array in arrays.items()
    ]
    results = [onnx.helper.make_empty_tensor_value_info(name) for name in node.output if name]
    graph = onnx.helper.make_graph([node], node.op_type, declared, results)
    opset = onnx.helper.make_opsetid("", opset_version or onnx.defs.onnx_opset_version())
    return run_model(
        onnx.helper.make_model(graph, opset_imports=[opset]), arrays, device, **options
    )


def by_name(inputs: Inputs, names: Sequence[str]) -> Mapping[str, ArrayLike]:
    if isinstance(inputs, Mapping):
        return inputs
    listed = [inputs] if isinstance(inputs, np.ndarray | np.generic) else inputs
    if len(listed) != len(names):
        raise InputError(f"expected {len(names)} inputs ({', '.join(names)}), not {len(listed)}")
    return dict(zip(names, listed, strict=True))

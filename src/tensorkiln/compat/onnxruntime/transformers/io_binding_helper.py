"""Converting between the names of element types, for code that binds PyTorch's tensors."""

from __future__ import annotations

from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tensorkiln.compat.onnxruntime.element_types import CODES, TENSOR_TYPES
from tensorkiln.compat.onnxruntime.metadata import NodeArg
from tensorkiln.compat.onnxruntime.session import InferenceSession
from tensorkiln.errors import InputError
from tensorkiln.tensor.dtypes import DType

_DTYPES = {name: dtype for dtype, name in TENSOR_TYPES.items()}


class TypeHelper:
    @staticmethod
    def get_input_type(ort_session: InferenceSession, name: str) -> str:
        return _type_of(name, ort_session.get_inputs(), "input")

    @staticmethod
    def get_output_type(ort_session: InferenceSession, name: str) -> str:
        return _type_of(name, ort_session.get_outputs(), "output")

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> type:
        return _numpy_type(_dtype(ort_type))

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        return _torch_type(_dtype(ort_type))

    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        return CODES[_dtype(ort_type)]

    @staticmethod
    def numpy_type_to_torch_type(numpy_type: DTypeLike) -> Any:
        return _torch_type(DType.of(numpy_type))

    @staticmethod
    def torch_type_to_numpy_type(torch_type: object) -> type:
        return _numpy_type(DType.of(str(torch_type).removeprefix("torch.")))

    @staticmethod
    def get_io_numpy_type_map(ort_session: InferenceSession) -> dict[str, type]:
        return {name: _numpy_type(dtype) for name, dtype in _dtypes(ort_session).items()}

    @staticmethod
    def get_io_torch_type_map(ort_session: InferenceSession) -> dict[str, Any]:
        return {name: _torch_type(dtype) for name, dtype in _dtypes(ort_session).items()}

    @staticmethod
    def get_io_onnx_type_map(ort_session: InferenceSession) -> dict[str, int]:
        return {name: CODES[dtype] for name, dtype in _dtypes(ort_session).items()}


def _type_of(name: str, arguments: list[NodeArg], role: str) -> str:
    for argument in arguments:
        if argument.name == name:
            return argument.type
    raise InputError(f"there is no {role} {name!r}")


def _dtypes(session: InferenceSession) -> dict[str, DType]:
    return {it.name: _dtype(it.type) for it in (*session.get_inputs(), *session.get_outputs())}


def _dtype(ort_type: str) -> DType:
    if ort_type not in _DTYPES:
        raise InputError(f"{ort_type} is not a type of tensor that tensorkiln has")
    return _DTYPES[ort_type]


def _numpy_type(dtype: DType) -> type:
    return bool if dtype is DType.bool else np.dtype(dtype.numpy).type


def _torch_type(dtype: DType) -> Any:
    if dtype is DType.string:
        raise InputError("PyTorch has no tensors of strings")
    return getattr(import_module("torch"), dtype.name)

"""Element types as ONNX Runtime's callers spell them: by NumPy's type, or ONNX's name or number."""

from __future__ import annotations

from numpy.typing import DTypeLike

from tensorkiln.compat.onnxruntime.exceptions import also
from tensorkiln.errors import Error, UnsupportedError
from tensorkiln.graph.interface import Declaration
from tensorkiln.tensor.dtypes import DType

# `TensorProto.DataType`, in order. The onnx package is too slow to import for this alone.
_NAMES = (
    *("undefined", "float", "uint8", "int8", "uint16", "int16", "int32", "int64", "string", "bool"),
    *("float16", "double", "uint32", "uint64", "complex64", "complex128", "bfloat16"),
)
_CODES = {f"tensor({name})": code for code, name in enumerate(_NAMES)}

TENSOR_TYPES = {dtype: Declaration("", dtype, None).onnx_type for dtype in DType}
CODES = {dtype: _CODES[name] for dtype, name in TENSOR_TYPES.items()}

_BY_CODE = {code: dtype for dtype, code in CODES.items()}


def numeric_type(given: DTypeLike | int) -> DType:
    """A type that can lie in a caller's memory."""
    try:
        dtype = _BY_CODE.get(given) if isinstance(given, int) else DType.of(given)
    except Error:
        dtype = None
    if dtype is None or dtype is DType.string:
        fault = f"an OrtValue cannot be made with the element type {given!r}"
        raise also(RuntimeError, UnsupportedError(fault))
    return dtype

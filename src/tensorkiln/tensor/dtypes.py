"""The element types of tensors."""

from __future__ import annotations

from enum import Enum
from functools import cached_property, lru_cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tensorkiln.errors import DTypeError, InputError, UnsupportedError

Array: TypeAlias = NDArray[Any]


class DType(Enum):
    """An element type. Numbers carry NumPy's names. Only a graph's values may be strings."""

    bool = ("bool", 8, 1)
    int8 = ("signed", 8, 7)
    int16 = ("signed", 16, 15)
    int32 = ("signed", 32, 31)
    int64 = ("signed", 64, 63)
    uint8 = ("unsigned", 8, 8)
    uint16 = ("unsigned", 16, 16)
    uint32 = ("unsigned", 32, 32)
    uint64 = ("unsigned", 64, 64)
    float16 = ("float", 16, 11)
    bfloat16 = ("float", 16, 8)
    float32 = ("float", 32, 24)
    float64 = ("float", 64, 53)
    string = ("string", 64, 0)

    def __init__(self, kind: str, bits: int, precision: int) -> None:
        self.kind = kind
        self.bits = bits
        self.precision = precision  # binary digits of magnitude held exactly
        self.itemsize = bits // 8
        self.is_float = kind == "float"
        self.is_integer = kind in ("signed", "unsigned")
        self.is_half = self.is_float and bits == 16

    def __repr__(self) -> str:
        return self.name

    __str__ = __repr__
    __hash__ = object.__hash__  # Enum's is written in Python

    @staticmethod
    def of(dtype: DType | DTypeLike) -> DType:
        """The member for a name or a NumPy type of numbers, whatever its byte order."""
        if isinstance(dtype, DType):
            return dtype
        if isinstance(dtype, str) and dtype in DType.__members__ and dtype != "string":
            return DType[dtype]  # NumPy knows "bfloat16" only once that has been imported
        try:
            name = _name_of(np.dtype(dtype))
        except (SyntaxError, TypeError, ValueError):
            raise DTypeError(f"{dtype!r} is not an element type") from None
        if name not in DType.__members__:
            raise UnsupportedError(f"element type {name} is not supported")
        return DType[name]

    @staticmethod
    def of_result(array: Array) -> DType:
        """As `of`, for an array that a graph takes or gives, whose objects are strings."""
        return DType.string if array.dtype == object else DType.of(array.dtype)

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self is DType.bfloat16:
            import ml_dtypes  # slow to import, and rarely needed

            brain_float: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
            return brain_float
        return np.dtype(object if self is DType.string else self.name)

    @property
    def onnx_name(self) -> str:
        return {"float32": "float", "float64": "double"}.get(self.name, self.name)

    @property
    def lowest(self) -> int | float:
        if self.is_float:
            return -np.inf
        return -(2**self.precision) if self.kind == "signed" else 0

    @property
    def highest(self) -> int | float:
        return np.inf if self.is_float else int(2**self.precision - 1)

    @property
    def widened(self) -> DType:
        """The type that arithmetic is done in: half-precision types are only stored."""
        return DType.float32 if self.is_half else self


@lru_cache
def _name_of(dtype: np.dtype[Any]) -> str:
    """Cached, since NumPy computes it in Python on every access."""
    return dtype.name


def holds_every_value(wide: DType, narrow: DType) -> bool:
    """Whether casting from `narrow` to `wide` never changes a value."""
    if wide is narrow:
        return True
    if narrow.is_float:
        return wide.is_float and wide.bits > narrow.bits
    return wide.precision >= narrow.precision and wide.lowest <= narrow.lowest


NUMERIC = tuple(dtype for dtype in DType if dtype is not DType.string)
ANY = frozenset(NUMERIC)
BOOL = frozenset({DType.bool})
FLOATS = frozenset(dtype for dtype in DType if dtype.is_float)
INTEGERS = frozenset(dtype for dtype in DType if dtype.is_integer)
NUMBERS = FLOATS | INTEGERS


def require_unmasked(x: object) -> None:
    """`np.asarray` would drop a mask, and the hidden elements would count."""
    if isinstance(x, np.ndarray) and np.any(getattr(x, "mask", False)):
        raise InputError("a masked array would lose its mask; pass its `filled(value)`")


def plain_array(x: object) -> Array:
    require_unmasked(x)
    return np.asarray(x)

"""A tensor-graph compiler and runtime: ONNX models to native code, through LLVM."""

from importlib import import_module
from typing import TYPE_CHECKING

from tensorkiln.errors import (
    DTypeError,
    Error,
    FormatError,
    GraphError,
    InputError,
    LimitError,
    OptionError,
    PassError,
    RunError,
    ShapeError,
    UnsupportedError,
)

__version__ = "0.1.0"

__all__ = [
    "DTypeError",
    "Engine",
    "Error",
    "FormatError",
    "GraphError",
    "InferenceSession",
    "InputError",
    "LimitError",
    "OptionError",
    "PassError",
    "Program",
    "RunError",
    "SessionOptions",
    "ShapeError",
    "UnsupportedError",
    "__version__",
    "compile",
    "load",
]

_HOMES = {
    "Engine": "tensorkiln.api.engine",
    "InferenceSession": "tensorkiln.api.session",
    "Program": "tensorkiln.api.program",
    "SessionOptions": "tensorkiln.api.session",
    "compile": "tensorkiln.api.compiling",
    "load": "tensorkiln.api.loading",
}

if TYPE_CHECKING:
    from tensorkiln.api.compiling import compile
    from tensorkiln.api.engine import Engine
    from tensorkiln.api.loading import load
    from tensorkiln.api.program import Program
    from tensorkiln.api.session import InferenceSession, SessionOptions
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return list(__all__)

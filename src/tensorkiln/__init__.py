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
    Notice,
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
    "Notice",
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
    "load_program",
    "load_rite",
]

_HOMES = {
    "Engine": "tensorkiln.api.engine",
    "InferenceSession": "tensorkiln.api.session",
    "Program": "tensorkiln.api.program",
    "SessionOptions": "tensorkiln.api.session",
    "compile": "tensorkiln.api.compiling",
    "load": "tensorkiln.api.loading",
    "load_program": "tensorkiln.api.restoring",
    "load_rite": "tensorkiln.formats.container.rite",
}

if TYPE_CHECKING:
    from tensorkiln.api.compiling import compile
    from tensorkiln.api.engine import Engine
    from tensorkiln.api.loading import load
    from tensorkiln.api.program import Program
    from tensorkiln.api.restoring import load_program
    from tensorkiln.api.session import InferenceSession, SessionOptions
    from tensorkiln.formats.container.rite import load_rite
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return list(__all__)

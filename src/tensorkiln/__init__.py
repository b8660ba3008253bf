"""A tensor-graph compiler and runtime: ONNX models to native code, through LLVM."""

import time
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
_IMPORTED_AT = time.time()

__all__ = [
    "DTypeError",
    "Engine",
    "Error",
    "ExecutionMode",
    "FormatError",
    "GraphError",
    "GraphOptimizationLevel",
    "InferenceSession",
    "InputError",
    "LimitError",
    "Notice",
    "OptionError",
    "PassError",
    "Program",
    "RunError",
    "RunOptions",
    "SessionOptions",
    "ShapeError",
    "UnsupportedError",
    "__version__",
    "compile",
    "get_available_providers",
    "get_device",
    "load",
    "load_program",
    "load_rite",
    "set_default_logger_severity",
]

_HOMES = {
    "Engine": "tensorkiln.api.engine",
    "InferenceSession": "tensorkiln.api.session",
    "Program": "tensorkiln.api.program",
    "compile": "tensorkiln.api.compiling",
    "load": "tensorkiln.api.loading",
    "load_program": "tensorkiln.api.restoring",
    "load_rite": "tensorkiln.formats.container.rite",
    "ExecutionMode": "tensorkiln.api.session_settings",
    "GraphOptimizationLevel": "tensorkiln.api.session_settings",
    "RunOptions": "tensorkiln.api.session_settings",
    "SessionOptions": "tensorkiln.api.session_settings",
    "get_available_providers": "tensorkiln.api.session_settings",
    "get_device": "tensorkiln.api.session_settings",
    "set_default_logger_severity": "tensorkiln.api.session_settings",
}

if TYPE_CHECKING:
    from tensorkiln.api.compiling import compile
    from tensorkiln.api.engine import Engine
    from tensorkiln.api.loading import load
    from tensorkiln.api.program import Program
    from tensorkiln.api.restoring import load_program
    from tensorkiln.api.session import InferenceSession
    from tensorkiln.api.session_settings import (
        ExecutionMode,
        GraphOptimizationLevel,
        RunOptions,
        SessionOptions,
        get_available_providers,
        get_device,
        set_default_logger_severity,
    )
    from tensorkiln.formats.container.rite import load_rite
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return list(__all__)

"""A tensor-graph compiler and runtime: ONNX models to native code, through LLVM."""

from importlib import import_module
from typing import TYPE_CHECKING

from tensorkiln.errors import (
    Cancelled,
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
    TracingError,
    UnsupportedError,
)
from tensorkiln.errors import translate_exhaustion as _translate_exhaustion
from tensorkiln.garbage import fewer_collections as _fewer_collections
from tensorkiln.version import VERSION as __version__

__all__ = [
    "SGD",
    "Adam",
    "Backend",
    "Builder",
    "Cancelled",
    "DTypeError",
    "Engine",
    "Error",
    "ExecutionMode",
    "FormatError",
    "Graph",
    "GraphError",
    "GraphOptimizationLevel",
    "InferenceSession",
    "InputError",
    "LanguageModel",
    "LimitError",
    "Notice",
    "Op",
    "OptionError",
    "PassError",
    "Program",
    "RunError",
    "RunOptions",
    "SessionOptions",
    "ShapeError",
    "Tensor",
    "TensorType",
    "TracingError",
    "UnsupportedError",
    "__version__",
    "all_reduce",
    "analysis",
    "compile",
    "data_parallel",
    "get_available_providers",
    "get_device",
    "grad",
    "jit",
    "load",
    "load_checkpoint",
    "load_program",
    "load_rite",
    "operator",
    "ops",
    "rewrite",
    "save",
    "save_checkpoint",
    "set_default_logger_severity",
    "sparse",
    "switch",
    "value_and_grad",
    "while_loop",
]

_SUBMODULES = ("ops", "sparse")
_NAMES_BY_HOME = {
    "api.models": ["compile", "load", "load_program"],
    "api.engine": ["Engine"],
    "api.jit": ["jit"],
    "api.parallel": ["all_reduce", "data_parallel"],
    "api.program": ["Program"],
    "compat.onnxruntime": [
        *("InferenceSession", "RunOptions", "SessionOptions"),
        *("ExecutionMode", "GraphOptimizationLevel"),
        *("get_available_providers", "get_device", "set_default_logger_severity"),
    ],
    "api.stores": ["load_checkpoint", "save", "save_checkpoint"],
    "api.tensors": ["Tensor"],
    "api.transformations": ["grad", "switch", "value_and_grad", "while_loop"],
    "backends.delegation": ["Backend"],
    "formats.container.rite": ["load_rite"],
    "frontend.builder": ["Builder"],
    "frontend.extensions": ["operator", "rewrite"],
    "frontend.optimizers": ["SGD", "Adam"],
    "graph": ["Graph", "TensorType"],
    "language.model": ["LanguageModel"],
    "operators": ["Op"],
    "passes": ["analysis"],
}
_HOMES = {name: home for home, names in _NAMES_BY_HOME.items() for name in names}

if TYPE_CHECKING:
    from tensorkiln import ops, sparse
    from tensorkiln.api.engine import Engine
    from tensorkiln.api.jit import jit
    from tensorkiln.api.models import compile, load, load_program
    from tensorkiln.api.parallel import all_reduce, data_parallel
    from tensorkiln.api.program import Program
    from tensorkiln.api.stores import load_checkpoint, save, save_checkpoint
    from tensorkiln.api.tensors import Tensor
    from tensorkiln.api.transformations import grad, switch, value_and_grad, while_loop
    from tensorkiln.backends.delegation import Backend
    from tensorkiln.compat.onnxruntime import (
        ExecutionMode,
        GraphOptimizationLevel,
        InferenceSession,
        RunOptions,
        SessionOptions,
        get_available_providers,
        get_device,
        set_default_logger_severity,
    )
    from tensorkiln.formats.container.rite import load_rite
    from tensorkiln.frontend.builder import Builder
    from tensorkiln.frontend.extensions import operator, rewrite
    from tensorkiln.frontend.optimizers import SGD, Adam
    from tensorkiln.graph import Graph, TensorType
    from tensorkiln.language.model import LanguageModel
    from tensorkiln.operators import Op
    from tensorkiln.passes import analysis
else:

    def __getattr__(name: str) -> object:
        if name in _SUBMODULES:
            return _imported(name)
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(_imported(_HOMES[name]), name)

    @_translate_exhaustion()
    @_fewer_collections()
    def _imported(module: str) -> object:
        return import_module(f"{__name__}.{module}")

    def __dir__() -> list[str]:
        return list(__all__)

"""Loading single modules of the onnx package, without running the package's `__init__`.

That imports ml_dtypes, whose version 0.7 takes longer to load than a small model takes to compile.
The modules stay out of `sys.modules`, so a later `import onnx` goes its usual way. A native module
can be initialised only once, however, so that import is handed the ones that were loaded here.
"""

from __future__ import annotations

import sys
import threading
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import Any

_handovers: dict[str, _Handover] = {}  # an import that was interrupted asks again


def load_submodule(name: str) -> Any:
    """A module such as "onnx.onnx_ml_pb2", which does not import the package itself."""
    package = None if "onnx" in sys.modules else find_spec("onnx")
    if package and (spec := PathFinder.find_spec(name, package.submodule_search_locations)):
        handover: Any = _handovers.setdefault(name, _Handover(spec))
        if handover not in sys.meta_path:
            sys.meta_path.insert(0, handover)
        if "onnx" not in sys.modules:  # or another thread's import may have missed the handover
            return handover.create_module(spec)
    import_module("onnx")  # the package first, as that thread takes the locks in this order
    return import_module(name)


class _Handover:
    """The finder and loader of one module, which it loads once, for whoever asks first."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec, self._lock = spec, threading.Lock()
        self._module: ModuleType | None = None
        self._has_run = False

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        loader: Any = self
        return ModuleSpec(name, loader) if name == self._spec.name and not target else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        with self._lock:
            self._module = self._module or module_from_spec(self._spec)
            if not self._has_run:  # Python itself skips a native module that has run
                assert self._spec.loader is not None
                self._spec.loader.exec_module(self._module)
                sys.modules.pop(spec.name, None)  # a native module may have put itself there
                self._has_run = True
            return self._module

    def exec_module(self, module: ModuleType) -> None:
        module.__spec__ = self._spec

"""Giving the stand-in the name `onnxruntime`."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

from tensorkiln.errors import Notice

_THEIRS, _OURS = "onnxruntime", "tensorkiln.compat.onnxruntime"

# It holds the distribution's metadata, and a module that calls `install`. Children that
# `multiprocessing` spawns inherit `sys.path`, and so find that module.
_SITE = os.path.join(os.path.dirname(__file__), "site")


def install() -> None:
    """From now on, `import onnxruntime` gives the stand-in, and so do its submodules.

    Submodules that it lacks, such as `quantization`, come from ONNX Runtime if that is installed.
    Modules that have imported ONNX Runtime already keep it, and a `Notice` says so.
    """
    ours = sys.modules[_OURS]
    if sys.modules.get(_THEIRS) is ours:
        return
    if hasattr(sys.modules.get(_THEIRS), "InferenceSession"):
        message = "onnxruntime was imported before install(), and what imported it keeps using it"
        warnings.warn(message, Notice, stacklevel=2)
    for name in [name for name in sys.modules if name.partition(".")[0] == _THEIRS]:
        del sys.modules[name]
    sys.path[:] = [_SITE, *(folder for folder in sys.path if not _is_site(folder))]
    sys.meta_path.insert(0, _Finder())
    sys.modules[_THEIRS] = ours


class _Finder:
    """Each submodule is one object under both names, since Python looks for it under either."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        root = next((it for it in (_THEIRS, _OURS) if name.startswith(f"{it}.")), None)
        if root is None:
            return None
        inner = name.removeprefix(f"{root}.")
        *packages, _ = inner.split(".")
        if PathFinder.find_spec(name, [os.path.join(os.path.dirname(__file__), *packages)]):
            return _Alias(f"{_OURS}.{inner}").spec(name) if root == _THEIRS else None
        tool = _installed_tool(f"{_THEIRS}.{inner}", packages)
        return _Alias(tool.name).spec(name) if tool and root == _OURS else tool


class _Alias:
    """A loader that puts another module in place of its own."""

    def __init__(self, name: str) -> None:
        self._name = name

    def spec(self, alias: str) -> ModuleSpec:
        return ModuleSpec(alias, self)  # type: ignore[arg-type]  # `Loader` is slow to import

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(self._name)


def _installed_tool(name: str, packages: list[str]) -> ModuleSpec | None:
    """A module of the real package. The sessions that it makes are the stand-in's."""
    real = PathFinder.find_spec(_THEIRS, [folder for folder in sys.path if not _is_site(folder)])
    roots = real.submodule_search_locations if real else None
    folders = [os.path.join(root, *packages) for root in roots or ()]
    tool = PathFinder.find_spec(name, folders)
    if tool and packages == ["transformers"]:  # those tools import each other by bare names
        sys.path += [folder for folder in folders if folder not in sys.path]
    return tool


def _is_site(folder: str) -> bool:
    return os.path.abspath(folder) == _SITE

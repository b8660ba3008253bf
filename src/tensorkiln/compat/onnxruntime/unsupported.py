"""What ONNX Runtime has and the stand-in lacks. Each can be imported, but refuses to be used."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from tensorkiln.compat.onnxruntime import exceptions
from tensorkiln.errors import Error, UnsupportedError

__all__ = [
    "AdapterFormat",
    "LoraAdapter",
    "ModelCompiler",
    "ModelPackage",
    "ModelPackageComponentContext",
    "ModelPackageContext",
    "ModelPackageOptions",
    "ModelPackageWriteMode",
    "OrtEpAssignedNode",
    "OrtEpAssignedSubgraph",
    "OrtEpContextData",
    "OrtEpContextDataBuffer",
    "OrtExternalInitializerInfo",
    "OrtSyncStream",
    "SparseTensor",
    "register_execution_provider_library",
    "unregister_execution_provider_library",
]

ADAPTERS, CONTEXTS, SPARSE = "LoRA adapters", "EPContext models", "sparse inputs and outputs"
_PACKAGES, _PLUGINS = "model packages", "plug-in execution providers"


def refusal(feature: str, kind: type[Error] = exceptions.NotImplemented) -> Error:
    message = f"tensorkiln, which stands in for ONNX Runtime here, does not support {feature}"
    return exceptions.also(kind, UnsupportedError(message))


def refusing(feature: str, kind: type[Error] = exceptions.NotImplemented) -> Callable[..., Any]:
    """A function or method that raises the `refusal`."""

    def refuse(*arguments: object, **options: object) -> NoReturn:
        raise refusal(feature, kind)

    return refuse


def _refusing_class(name: str, feature: str, *factories: str) -> type:
    return type(name, (), dict.fromkeys(("__new__", *factories), refusing(feature)))


AdapterFormat = _refusing_class("AdapterFormat", ADAPTERS, "read_adapter")
LoraAdapter = _refusing_class("LoraAdapter", ADAPTERS)
ModelCompiler = _refusing_class("ModelCompiler", CONTEXTS)
ModelPackage = _refusing_class("ModelPackage", _PACKAGES)
ModelPackageComponentContext = _refusing_class("ModelPackageComponentContext", _PACKAGES)
ModelPackageContext = _refusing_class("ModelPackageContext", _PACKAGES)
ModelPackageOptions = _refusing_class("ModelPackageOptions", _PACKAGES)
ModelPackageWriteMode = _refusing_class("ModelPackageWriteMode", _PACKAGES)
OrtEpAssignedNode = _refusing_class("OrtEpAssignedNode", _PLUGINS)
OrtEpAssignedSubgraph = _refusing_class("OrtEpAssignedSubgraph", _PLUGINS)
OrtEpContextData = _refusing_class("OrtEpContextData", CONTEXTS)
OrtEpContextDataBuffer = _refusing_class("OrtEpContextDataBuffer", CONTEXTS)
OrtExternalInitializerInfo = _refusing_class("OrtExternalInitializerInfo", CONTEXTS)
OrtSyncStream = _refusing_class("OrtSyncStream", _PLUGINS)
SparseTensor = _refusing_class(
    "SparseTensor", SPARSE, "sparse_coo_from_numpy", "sparse_csr_from_numpy"
)
register_execution_provider_library = refusing(_PLUGINS, exceptions.Fail)
unregister_execution_provider_library = refusing(_PLUGINS, exceptions.Fail)

"""`onnxruntime.backend`: ONNX's back-end interface over a session."""

from __future__ import annotations

from typing import Any

from tensorkiln.compat import onnx_backend
from tensorkiln.compat.onnx_backend import supports_device
from tensorkiln.compat.onnxruntime.exceptions import also
from tensorkiln.compat.onnxruntime.options import SessionOptions
from tensorkiln.compat.onnxruntime.session import InferenceSession
from tensorkiln.errors import OptionError

__all__ = ["is_compatible", "prepare", "run", "supports_device"]


class OnnxRuntimeBackendRep:
    def __init__(self, session: InferenceSession) -> None:
        self._session = session

    def run(self, inputs: onnx_backend.Inputs, **options: object) -> list[Any]:
        names = [it.name for it in self._session.get_inputs()]
        return self._session.run(None, onnx_backend.by_name(inputs, names))


def is_compatible(model: object, device: str | None = None, **options: object) -> bool:
    return supports_device(device or "CPU")


def prepare(model: Any, device: str | None = None, **options: Any) -> OnnxRuntimeBackendRep:
    """`options` are attributes of `SessionOptions`. Others are ignored."""
    if not is_compatible(model, device):
        raise also(RuntimeError, OptionError(f"the device cannot be {device!r}; it may be CPU"))
    if isinstance(model, OnnxRuntimeBackendRep):
        return model
    if not isinstance(model, InferenceSession):
        known = {name: value for name, value in options.items() if hasattr(SessionOptions, name)}
        model = InferenceSession(model, SessionOptions(**known))
    return OnnxRuntimeBackendRep(model)


def run(model: Any, inputs: Any, device: str | None = None, **options: Any) -> list[Any]:
    return prepare(model, device, **options).run(inputs)

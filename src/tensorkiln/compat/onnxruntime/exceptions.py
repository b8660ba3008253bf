"""ONNX Runtime's exceptions. What the stand-in raises is one of those, and one of tensorkiln's."""

from __future__ import annotations

from functools import cache
from typing import Any

from tensorkiln.errors import Error

__all__ = [
    "DeviceReset",
    "EPFail",
    "EngineError",
    "Fail",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "ModelLoadCanceled",
    "ModelLoaded",
    "ModelRequiresCompilation",
    "NoModel",
    "NoSuchFile",
    "NotFound",
    "NotImplemented",
    "RuntimeException",
]


class Fail(Error):
    """Any failure of a load or a run that has no class of its own."""


class InvalidArgument(Error):
    """A feed, an output's name or an index is wrong."""


class InvalidGraph(Error):
    """The model breaks ONNX's rules."""


class InvalidProtobuf(Error):
    """The file is no model."""


class NoSuchFile(Error):
    """There is no file at the model's path."""


class NotImplemented(Error):
    """The model or the call is valid, but needs something that tensorkiln lacks."""


class RuntimeException(Error):
    """Shapes do not fit a node in a run. That is also a `Fail`."""


class ModelLoadCanceled(Error):
    """`SessionOptions.set_load_cancellation_flag` stopped a load."""


# Packages catch these, but nothing here raises them.
class DeviceReset(Error): ...


class EngineError(Error): ...


class EPFail(Error): ...


class ModelLoaded(Error): ...


class ModelRequiresCompilation(Error): ...


class NoModel(Error): ...


class NotFound(Error): ...


def also(theirs: type[Exception], error: Error) -> Error:
    """The error again, as an instance both of its own class and of ONNX Runtime's."""
    if isinstance(error, theirs):
        return error
    both = _both(type(error), theirs)  # type: ignore[arg-type]  # mypy doubts that classes hash
    return both(*error.args).with_traceback(error.__traceback__)


@cache
def _both(ours: type[Error], theirs: type[Exception]) -> type[Error]:
    def reduce(error: Error) -> tuple[Any, ...]:
        return also, (theirs, ours(*error.args))  # pickle cannot find this class by its name

    bases = (theirs,) if issubclass(theirs, ours) else (ours, theirs)
    return type(theirs.__name__, bases, {"__module__": theirs.__module__, "__reduce__": reduce})

"""The forms of input that ONNX Runtime takes beyond those that a program does."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorkiln.compat.onnxruntime.exceptions import also
from tensorkiln.compat.onnxruntime.values import OrtValue, misuse
from tensorkiln.errors import InputError
from tensorkiln.graph.interface import Interface
from tensorkiln.tensor.dtypes import DType


class Feeds:
    """Adapts the feeds of one model."""

    def __init__(self, interface: Interface) -> None:
        declarations = (*interface.inputs, *interface.optional)
        self._required = [it.name for it in interface.inputs if not it.nullable]
        self._scalars = [it.name for it in declarations if it.shape == ()]
        self._numeric = {
            it.name: it.dtype
            for it in declarations
            if it.dtype and it.dtype is not DType.string and not it.is_container
        }

    def adapted(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """None stands for an input that is not given, and a list is cast as NumPy casts it."""
        if not hasattr(feed, "items"):
            fault = f"the feed must be a dict of arrays by name, not {type(feed).__name__}"
            raise also(TypeError, InputError(fault))
        inputs = {}
        for name, given in feed.items():
            if isinstance(given, OrtValue):
                given = given._content
            elif isinstance(given, list) and name in self._numeric:
                given = _cast(given, self._numeric[name], name)
            elif type(given) is np.ndarray or isinstance(given, np.generic):
                given = _dense(given)
            if given is not None:
                inputs[name] = given
        return inputs

    def require_complete(self, feed: Mapping[str, Any]) -> None:
        """This alone is a plain `ValueError` in ONNX Runtime."""
        if missing := [name for name in self._required if name not in feed]:
            fault = f"the inputs {missing} are missing from the feed, which has {list(feed)}"
            raise InputError(fault) from None

    def ranked_scalars(self, feed: Mapping[str, Any]) -> frozenset[str]:
        """The inputs that are declared as scalars but have axes. ONNX Runtime lets those pass."""
        return frozenset(name for name in self._scalars if getattr(feed.get(name), "ndim", 0))


def _dense(given: Any) -> Any:
    """The driver would do this too, but only on its slow path."""
    try:
        return np.asarray(given, order="C")
    except MemoryError:  # for the driver to report
        return given


def _cast(given: list[Any], dtype: DType, name: str) -> Any:
    try:
        with np.errstate(over="ignore"):
            return np.array(given, dtype.numpy)
    except (OverflowError, TypeError, ValueError) as error:
        raise misuse(f"input {name!r} cannot be made an array of {dtype}: {error}") from None

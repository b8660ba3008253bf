"""Reading models."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, TypeAlias

from tensorkiln.graph import Graph

if TYPE_CHECKING:
    import onnx

Source: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto"


def load(source: Source) -> Graph:
    """The graph of an ONNX model, given as a path, as bytes or as an `onnx.ModelProto`."""
    from tensorkiln.formats.onnx import ModelSource, import_model  # onnx is slow to import

    return import_model(ModelSource.of(source))

"""Reading models."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, TypeAlias

from tensorkiln.errors import FormatError
from tensorkiln.formats.container import KILN_MAGIC, RITE_MAGICS
from tensorkiln.formats.container.kiln.programs import ONNX, ProgramFile
from tensorkiln.formats.documents import Document, decode
from tensorkiln.formats.sources import ModelSource
from tensorkiln.graph import Graph

if TYPE_CHECKING:
    import onnx

Source: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto"
Model: TypeAlias = ModelSource | Document  # what a graph can be had from, again and again


def load(source: Source) -> Graph:
    """The graph of an ONNX model or a program file: a path, bytes or an `onnx.ModelProto`."""
    return graph_of(open_model(source))


def open_model(given: Source) -> Model:
    """Files are told apart by their content."""
    source = ModelSource.of(given)
    magic = source.magic()
    if magic == KILN_MAGIC:
        return model_in(ProgramFile(source.path or source.read()))
    if magic in RITE_MAGICS:
        raise FormatError(f"{source} is mruby bytecode, which can be inspected but not run")
    return source


def model_in(file: ProgramFile) -> Model:
    tag, document = file.portable()
    return ModelSource(document.text, document.arrays) if tag == ONNX else document


def graph_of(model: Model) -> Graph:
    if isinstance(model, ModelSource):
        return model.instantiate()
    graph = decode(model)
    if not isinstance(graph, Graph):
        raise FormatError("the file's model is not a graph")
    return graph

"""Reading models."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

from tensorkiln.errors import FormatError, OptionError, translate_exhaustion
from tensorkiln.formats.container import KILN_MAGIC, RITE_MAGICS
from tensorkiln.formats.container.kiln.programs import GRAPH, ONNX, Portable, ProgramFile
from tensorkiln.formats.documents import Document, decode
from tensorkiln.formats.sources import (
    SQLITE_MAGIC,
    ModelSource,
    OnnxFile,
    StoreFile,
    magic_of,
    model_file,
)
from tensorkiln.graph import Graph

if TYPE_CHECKING:
    import onnx

    from tensorkiln.driver.predicates import Predicates

Source: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto | ProgramFile"
ModelFile: TypeAlias = OnnxFile | StoreFile  # not read yet
# What a program keeps, to import again. A graph that cannot be encoded stands for itself.
Model: TypeAlias = ModelSource | Document | Graph


@translate_exhaustion()
def load(
    source: Source, outputs: Sequence[str] | None = None, predicates: Predicates | None = None
) -> Graph:
    """The graph of an ONNX model, a graph store or a program file.

    Args:
        source: A path, bytes or an `onnx.ModelProto`.
        outputs: The names of the tensors to give, in place of the model's own outputs. NNC's
            files have none; theirs are otherwise the results that nothing reads.
        predicates: A function for each loop and branch of an NNC file, by its name or by its
            `(graph, exec)` numbers. It is traced, as by `jit`, on what NNC passes it.
    """
    model = open_model(source)
    if outputs is None and predicates is None and not isinstance(model, StoreFile):
        return graph_of(model)
    from tensorkiln.driver.predicates import require_predicates  # it imports the operators

    graph = chosen_graph(model, outputs, predicates)
    require_predicates(graph)
    return graph


def chosen_graph(
    model: ModelFile | Model, outputs: Sequence[str] | None, predicates: Predicates | None = None
) -> Graph:
    """A loop or branch that is left without a predicate has an opaque node in its place."""
    from tensorkiln.driver.outputs import checked_names, with_outputs
    from tensorkiln.driver.predicates import Tracing
    from tensorkiln.formats.nnc.importer.graphs import OriginalRows
    from tensorkiln.formats.nnc.store import read_store

    names, tracing = checked_names(outputs, "outputs"), Tracing(predicates)
    if names is not None and not names:
        raise OptionError("outputs must name at least one tensor")
    if isinstance(model, StoreFile):
        graph = read_store(model.file, names, tracing)
    else:
        graph = graph_of(model)
    original = OriginalRows.of(graph)
    tracing.refuse_strangers(original)
    return graph if original or names is None else with_outputs(graph, names)


def open_model(given: Source, mmap: bool = False) -> ModelFile | Model:
    """Files are told apart by their content. Of a program file, only the model is taken."""
    if isinstance(given, ProgramFile):
        return model_in(given)
    file = model_file(given)
    magic = magic_of(file)
    if magic.startswith(KILN_MAGIC):
        return model_in(ProgramFile(file.content, mmap))
    if magic.startswith(RITE_MAGICS):
        raise FormatError(f"{file} is mruby bytecode, which can be inspected but not run")
    return StoreFile(file) if magic.startswith(SQLITE_MAGIC) else OnnxFile(file, mmap)


def model_in(file: ProgramFile) -> Model:
    return model_of(file.portable())


def model_of(portable: Portable) -> Model:
    return ModelSource(*portable.document) if portable.tag == ONNX else portable.document


def portable_of(model: Model) -> Portable:
    assert not isinstance(model, Graph)
    if isinstance(model, ModelSource):
        return Portable(ONNX, Document(model.skeleton, model.constants))
    return Portable(GRAPH, model)


def graph_of(model: ModelFile | Model) -> Graph:
    if isinstance(model, Graph):
        return model.copy()
    if not isinstance(model, Document):
        return model.instantiate()
    graph = decode(model)
    if not isinstance(graph, Graph):
        raise FormatError("the file's model is not a graph")
    return graph

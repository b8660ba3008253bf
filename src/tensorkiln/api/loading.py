"""Reading models."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

from tensorkiln.errors import FormatError, OptionError
from tensorkiln.formats.container import KILN_MAGIC, RITE_MAGICS
from tensorkiln.formats.container.kiln.programs import ONNX, ProgramFile
from tensorkiln.formats.documents import Document, decode
from tensorkiln.formats.sources import SQLITE_MAGIC, ModelSource, StoreSource
from tensorkiln.graph import Graph

if TYPE_CHECKING:
    import onnx

    from tensorkiln.api.predicates import Predicates

Source: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto | ProgramFile"
# What a graph can be had from, again and again. One that cannot be encoded stands for itself.
Model: TypeAlias = ModelSource | StoreSource | Document | Graph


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
    if outputs is None and predicates is None and not isinstance(model, StoreSource):
        return graph_of(model)
    from tensorkiln.api.predicates import require_predicates  # it imports the operators

    graph = chosen_graph(model, outputs, predicates)
    require_predicates(graph)
    return graph


def chosen_graph(
    model: Model, outputs: Sequence[str] | None, predicates: Predicates | None = None
) -> Graph:
    """A loop or branch that is left without a predicate has an opaque node in its place."""
    from tensorkiln.api.outputs import checked_names, with_outputs
    from tensorkiln.api.predicates import Tracing
    from tensorkiln.formats.nnc.importing.importer import Original
    from tensorkiln.formats.nnc.store import read_store

    names, tracing = checked_names(outputs, "outputs"), Tracing(predicates)
    if names is not None and not names:
        raise OptionError("outputs must name at least one tensor")
    if isinstance(model, StoreSource):
        graph = read_store(model.file, names, tracing)
    else:
        graph = graph_of(model)
    original = Original.of(graph)
    tracing.refuse_strangers(original)
    return graph if original or names is None else with_outputs(graph, names)


def open_model(given: Source) -> Model:
    """Files are told apart by their content."""
    if isinstance(given, ProgramFile):
        return model_in(given)
    source = ModelSource.of(given)
    head = source.head()
    if head.startswith(KILN_MAGIC):
        return model_in(ProgramFile(source.path or source.read()))
    if head.startswith(RITE_MAGICS):
        raise FormatError(f"{source} is mruby bytecode, which can be inspected but not run")
    return StoreSource(source) if head.startswith(SQLITE_MAGIC) else source


def model_in(file: ProgramFile) -> Model:
    tag, document = file.portable()
    return ModelSource(document.text, document.arrays) if tag == ONNX else document


def graph_of(model: Model) -> Graph:
    if isinstance(model, Graph):
        return model.copy()
    if not isinstance(model, Document):
        return model.instantiate()
    graph = decode(model)
    if not isinstance(graph, Graph):
        raise FormatError("the file's model is not a graph")
    return graph

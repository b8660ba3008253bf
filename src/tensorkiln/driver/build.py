"""From a model and a recipe to its first variant, out of the cache where that has it."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from tensorkiln.driver.cache import Entry, is_cached
from tensorkiln.driver.options import Recipe
from tensorkiln.driver.retention import sharing_weights, spilled
from tensorkiln.driver.sources import Model, ModelFile, graph_of, portable_of
from tensorkiln.driver.variants import Variant, Variants
from tensorkiln.errors import Error, FormatError, UnsupportedError
from tensorkiln.formats.documents import encode
from tensorkiln.formats.sources import ModelSource, OnnxFile, StoreFile
from tensorkiln.graph import Graph
from tensorkiln.graph.interface import Assumptions, Interface, Template, Undetermined, interface_of
from tensorkiln.runtime.protocol import Progress


def build_model(given: ModelFile | Model, recipe: Recipe, progress: Progress) -> Variants:
    """A hit in the cache parses nothing. Either way, the program has no more need of a file."""
    assert not isinstance(given, Graph)
    digest = given.digest() if is_cached(recipe) else None
    external = given.external if isinstance(given, OnnxFile) else None
    entry = Entry.of(digest, recipe, external) if digest else None
    on_disk = given if isinstance(given, ModelFile) and given.file.path else None
    if entry and (hit := entry.read(defer_model=bool(on_disk))) and hit.read_model:
        default = Variant.linked(hit.compiled, recipe)
        read_model = partial(_cached_or_original, hit.read_model, on_disk, digest)
        variants = Variants(hit.interface, read_model, recipe, default)
    else:
        graph = graph_of(given)
        if isinstance(given, StoreFile):
            _refuse_opaque_nodes(graph)
            if entry and given.digest() != digest:  # it was saved to meanwhile
                entry = None
        model = _model_of(graph)
        if isinstance(model, Graph):  # which no entry can hold
            entry = None
        variants = _built(graph, model, recipe, progress, entry, is_read=True)
    if on_disk:
        variants.file_name = os.path.basename(on_disk.file.name)
    return variants


def _cached_or_original(
    read_cached: Callable[[], Model], original: ModelFile | None, digest: bytes | None
) -> Model:
    """If the cache's copy of the model is damaged, the user's file will do, unless it changed."""
    try:
        return read_cached()
    except FormatError:
        if original:
            with suppress(Error):
                model = _model_of(original.instantiate())
                if original.digest() == digest:
                    return model
        raise


def build_graph(graph: Graph, recipe: Recipe, progress: Progress) -> Variants:
    """The graph is used up. The cache knows it by its content."""
    model, entry = _model_of(graph), None
    if isinstance(model, Graph):
        _refuse_opaque_nodes(graph)
    elif is_cached(recipe):
        with suppress(UnsupportedError):
            own = encode(graph).digest() if isinstance(model, ModelSource) else b""
            entry = Entry.of(own + model.digest(), recipe)  # the entry holds such a source too
    if entry and (hit := entry.read()):
        interface = _interface_with_pins(graph, recipe)
        graph.dismantle()
        default = Variant.linked(hit.compiled, recipe)
        return Variants(interface, hit.read_model or model, recipe, default)
    return _built(graph, model, recipe, progress, entry, is_read=isinstance(model, ModelSource))


def _model_of(graph: Graph) -> Model:
    template = Template.of(graph)
    if template and isinstance(template.source, ModelSource):
        return template.source
    try:
        return encode(graph)
    except UnsupportedError:  # it has an operator that is not tensorkiln's
        return graph.copy()


def _refuse_opaque_nodes(graph: Graph) -> None:
    from tensorkiln.formats.nnc.opaque import refuse_opaque_nodes  # it imports the operators

    refuse_opaque_nodes(graph)


def _built(
    graph: Graph,
    model: Model,
    recipe: Recipe,
    progress: Progress,
    entry: Entry | None,
    is_read: bool,
) -> Variants:
    """Without an `entry`, the variant is looked for in the cache by its own content.

    The weights of a model that `is_read` from a file are held by nothing else, so the program
    keeps them only once, and the entry holds the model for the programs that start from it.
    """
    interface, pinned = prepared(graph, recipe)
    use_cache = entry is None and not isinstance(model, Graph)
    default = None if pinned is None else Variant.build(pinned, recipe, progress, use_cache)
    compiled = default.compiled if default else None
    if is_read:
        model = sharing_weights(model, compiled)
    if entry and compiled:
        entry.write(interface, compiled, portable_of(model) if is_read else None)
    if is_read:
        model = spilled(model, compiled, recipe)
    return Variants(interface, model, recipe, default)


def prepared(graph: Graph, recipe: Recipe) -> tuple[Interface, Graph | None]:
    """With the recipe's sizes pinned. There is no graph while inputs have a say in its form."""
    from tensorkiln.driver.pinned_shapes import pin_inputs  # it imports the passes

    template, interface = Template.of(graph), _interface_with_pins(graph, recipe)
    if recipe.shapes is None:
        return interface, graph if template is None or template.complete else None
    if template is None:
        pin_inputs(graph, interface)
        return interface, graph
    graph.dismantle()
    shapes = {it.name: it.shape for it in interface.inputs if it.shape is not None}
    try:
        return interface, template.source.instantiate(Assumptions(shapes=shapes))
    except Undetermined:
        return interface, None


def _interface_with_pins(graph: Graph, recipe: Recipe) -> Interface:
    from tensorkiln.driver.pinned_shapes import pinned_interface  # it imports the passes

    interface = interface_of(graph)
    return interface if recipe.shapes is None else pinned_interface(interface, recipe.shapes)

"""From a model and a recipe to its first variant, out of the cache where that has it."""

from __future__ import annotations

from tensorkiln.api.cache import Entry, is_cached
from tensorkiln.api.loading import Model, graph_of
from tensorkiln.api.recipe import Recipe
from tensorkiln.api.variants import Variant, Variants
from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.documents import encode
from tensorkiln.formats.sources import ModelSource, StoreSource
from tensorkiln.graph import Graph
from tensorkiln.graph.interface import Assumptions, Interface, Template, Undetermined, interface_of
from tensorkiln.runtime.protocol import Progress


def build_model(model: Model, recipe: Recipe, progress: Progress) -> Variants:
    """A hit in the cache parses nothing."""
    entry = _entry_for(model, recipe)
    if entry and (hit := entry.read()):
        return Variants(hit.interface, model, recipe, Variant.linked(hit.compiled, recipe))
    graph = graph_of(model)
    if isinstance(model, StoreSource):
        _refuse_opaque_nodes(graph)
        if source := _source_of(graph):  # its variants need the ONNX model, which a hit would lack
            model, entry = source, _entry_for(source, recipe)
    return _built(graph, model, recipe, progress, entry)


def build_graph(graph: Graph, recipe: Recipe, progress: Progress) -> Variants:
    """The graph is used up. The cache knows it by its content."""
    if source := _source_of(graph):
        return _built(graph, source, recipe, progress, entry=None)
    try:
        model = encode(graph)
    except UnsupportedError:  # it has an operator that is not tensorkiln's
        _refuse_opaque_nodes(graph)
        return _built(graph, graph.copy(), recipe, progress, entry=None)
    entry = _entry_for(model, recipe)
    if entry and (hit := entry.read()):
        interface, _ = prepared(graph, recipe)
        graph.dismantle()
        return Variants(interface, model, recipe, Variant.linked(hit.compiled, recipe))
    return _built(graph, model, recipe, progress, entry)


def _entry_for(model: Model, recipe: Recipe) -> Entry | None:
    if isinstance(model, Graph) or not is_cached(recipe):
        return None
    return Entry.of(model.digest(), recipe, model if isinstance(model, ModelSource) else None)


def _source_of(graph: Graph) -> ModelSource | None:
    template = Template.of(graph)
    return template.source if template and isinstance(template.source, ModelSource) else None


def _refuse_opaque_nodes(graph: Graph) -> None:
    from tensorkiln.formats.nnc.opaque import refuse_opaque_nodes  # it imports the operators

    refuse_opaque_nodes(graph)


def _built(
    graph: Graph, model: Model, recipe: Recipe, progress: Progress, entry: Entry | None
) -> Variants:
    """Without an `entry`, an ONNX model's variant is looked for in the cache by its own content."""
    interface, pinned = prepared(graph, recipe)
    if pinned is None:
        return Variants(interface, model, recipe, None)
    use_cache = entry is None and not isinstance(model, Graph)
    default = Variant.build(pinned, recipe, progress, use_cache)
    if entry and default.compiled:
        entry.write(interface, default.compiled)
    return Variants(interface, model, recipe, default)


def prepared(graph: Graph, recipe: Recipe) -> tuple[Interface, Graph | None]:
    """With the recipe's sizes pinned. There is no graph while inputs have a say in its form."""
    from tensorkiln.api.pinning import pin_inputs, pinned_interface  # it imports the passes

    template, interface = Template.of(graph), interface_of(graph)
    if recipe.shapes is None:
        return interface, graph if template is None or template.complete else None
    interface = pinned_interface(interface, recipe.shapes)
    if template is None:
        pin_inputs(graph, interface)
        return interface, graph
    graph.dismantle()
    shapes = {it.name: it.shape for it in interface.inputs if it.shape is not None}
    try:
        return interface, template.source.instantiate(Assumptions(shapes=shapes))
    except Undetermined:
        return interface, None

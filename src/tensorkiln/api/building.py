"""From a model and a recipe to its first variant, out of the cache where that has it."""

from __future__ import annotations

from contextlib import suppress

from tensorkiln.api.cache import Entry, is_cached
from tensorkiln.api.loading import Model, graph_of
from tensorkiln.api.recipe import Recipe
from tensorkiln.api.variants import Variant, Variants
from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.documents import encode
from tensorkiln.formats.sources import ModelSource
from tensorkiln.graph import Graph
from tensorkiln.graph.interface import Assumptions, Interface, Template, Undetermined
from tensorkiln.runtime.protocol import Progress


def build_model(model: Model, recipe: Recipe, progress: Progress) -> Variants:
    """A hit in the cache parses nothing."""
    if not isinstance(model, ModelSource) or not is_cached(recipe):
        return build_graph(graph_of(model), recipe, progress)
    entry = Entry.of(model.digest(), recipe, model)
    if hit := entry.read():
        return Variants(hit.interface, model, recipe, Variant.linked(hit.compiled, recipe))
    return build_graph(graph_of(model), recipe, progress, entry)


def build_graph(
    graph: Graph, recipe: Recipe, progress: Progress, entry: Entry | None = None
) -> Variants:
    """The graph is used up. The cache knows it by its content, unless its file has an `entry`."""
    model = _model_of(graph)
    interface, pinned = prepared(graph, recipe)
    if pinned is None:
        return Variants(interface, model, recipe, None)
    default = Variant.build(pinned, recipe, progress, use_cache=entry is None)
    if entry and default.compiled:
        entry.write(interface, default.compiled)
    return Variants(interface, model, recipe, default)


def _model_of(graph: Graph) -> Model | None:
    """None if the graph has an operator that cannot be stored."""
    if template := Template.of(graph):
        assert isinstance(template.source, ModelSource)
        return template.source
    with suppress(UnsupportedError):
        return encode(graph)
    return None


def prepared(graph: Graph, recipe: Recipe) -> tuple[Interface, Graph | None]:
    """With the recipe's sizes pinned. There is no graph while inputs have a say in its form."""
    from tensorkiln.api.pinning import pin_inputs, pinned_interface  # it imports the passes

    template = Template.of(graph)
    interface = graph.meta[Interface] if template else Interface.of(graph)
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

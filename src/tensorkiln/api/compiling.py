"""From a model or a graph to a program."""

from __future__ import annotations

from tensorkiln.api.loading import Source, load
from tensorkiln.api.pinning import Shapes, pin_inputs, pinned_interface
from tensorkiln.api.program import Program
from tensorkiln.api.recipe import Recipe, no_progress
from tensorkiln.api.variants import Variant, Variants
from tensorkiln.errors import OptionError
from tensorkiln.graph import Graph
from tensorkiln.graph.interface import Assumptions, Interface, Template, Undetermined
from tensorkiln.passes import Engine
from tensorkiln.runtime.protocol import Progress


def compile(
    graph_or_source: Graph | Source,
    backend: str = "cpu",
    threads: int | None = None,
    shapes: Shapes | None = None,
    precision: str = "fp32",
    cache: bool = True,
    *,
    engine: Engine | None = None,
    seed: int | None = None,
    progress: Progress | None = None,
) -> Program:
    """Compile a graph, or anything that `load` takes. A graph is left as it was.

    Args:
        backend: "cpu" for native code, or "reference" for unoptimised NumPy.
        threads: How many threads a run may use; by default, all that the process may.
        shapes: Pins free sizes, as in `{"x": (1, None, 3)}`. None leaves a size free.
        precision: "bf16" lets the back end multiply float32 matrices in bfloat16.
        cache: Has no effect yet.
        engine: Passes to run in place of the standard ones, before the back end's own.
        seed: Makes random operators that have no seed of their own repeatable.
        progress: Called with an activity, its parts done and all its parts.
    """
    recipe = Recipe.checked(backend, threads, precision, seed, engine)
    if not isinstance(cache, bool):
        raise OptionError(f"cache must be True or False, not {cache!r}")
    if progress is not None and not callable(progress):
        raise OptionError(f"progress must be a function, not {progress!r}")
    progress = progress or no_progress

    progress("load", 0, 1)
    own = graph_or_source.copy() if isinstance(graph_or_source, Graph) else load(graph_or_source)
    template = Template.of(own)
    interface = own.meta[Interface] if template else Interface.of(own)
    graph = own if template is None or template.complete else None
    if shapes is not None:
        interface = pinned_interface(interface, shapes)
        if template is None:
            pin_inputs(own, interface)
        else:
            own.dismantle()
            graph = _imported_for(interface, template)
    default = Variant.build(graph, recipe, progress) if graph else None
    return Program(Variants(interface, template, recipe, default))


def _imported_for(interface: Interface, template: Template) -> Graph | None:
    """None where the inputs of a run still have a say in the graph's form."""
    shapes = {it.name: it.shape for it in interface.inputs if it.shape is not None}
    try:
        return template.instantiate(Assumptions(shapes=shapes))
    except Undetermined:
        return None

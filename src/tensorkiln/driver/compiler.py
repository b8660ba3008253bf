"""The one path from a source to a runner."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from tensorkiln.driver.cache import Entry, is_surely_new
from tensorkiln.driver.options import CompileOptions, no_progress
from tensorkiln.driver.retention import deduplicated, spilled
from tensorkiln.driver.sources import Source, model_of
from tensorkiln.driver.variants import Variant
from tensorkiln.garbage import fewer_collections
from tensorkiln.graph.interface import Interface
from tensorkiln.runtime.protocol import Progress


class Compilation(NamedTuple):
    """`model` is kept for specialising, saving and checking. It outlives the user's files.

    `default` is None if the model can be compiled only when the inputs of a run are known.
    """

    interface: Interface
    model: Source
    default: Variant | None
    digest: bytes | None = None  # of the model, if the cache has worked that out


@fewer_collections()
def compile_source(
    source: Source, options: CompileOptions, progress: Progress = no_progress
) -> Compilation:
    """Take the result from the cache, which parses nothing, or compile it and store it there."""
    source = source.stable()
    is_new = options.cache and is_surely_new(source)
    entry = None if is_new else Entry.of(source, options)
    if entry and (hit := entry.read()):
        source.discard()
        default = hit.compiled and Variant.linked(hit.compiled, options)
        return Compilation(hit.interface, hit.model, default, hit.digest)

    source.prefetch()
    # Imported only now, so that a warm start does without the compiler.
    from tensorkiln.driver.pipeline import compile_graph
    from tensorkiln.driver.shapes import pin_shapes
    from tensorkiln.formats.nnc.opaque import refuse_opaque_nodes

    if options.backend == "cpu":  # now, while the other core prepares memory for the weights
        import tensorkiln.backends.cpu.backend  # noqa: F401

    graph = source.graph()
    entry = Entry.of(source, options) if is_new else entry
    refuse_opaque_nodes(graph)
    options = dataclasses.replace(options, aliases=options.aliases + source.aliases())
    model = source.retained or model_of(graph)
    interface, pinned = pin_shapes(graph, options.shapes)
    default = None if pinned is None else compile_graph(pinned, options, progress)
    del graph, pinned  # with the file's weights, whose memory can then hold the entry
    compiled = default.compiled if default else None
    owns_weights = source.retained is None  # the model was read for this program alone
    if owns_weights:
        model = deduplicated(model, compiled)
    stored = model.portable() if owns_weights else None
    digest = entry.write(interface, compiled, stored) if entry else None
    if owns_weights:
        model = spilled(model, compiled, options)
    return Compilation(interface, model, default, digest)

"""From a model or a graph to a program."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tensorkiln.api.binding import BoundProgram
from tensorkiln.api.program import Program
from tensorkiln.driver.build import build_graph, build_model
from tensorkiln.driver.options import Recipe, Shapes, checked_progress
from tensorkiln.driver.sources import Source, open_model
from tensorkiln.errors import translate_exhaustion
from tensorkiln.graph import Graph
from tensorkiln.graph.interface import Bindings
from tensorkiln.runtime.protocol import Options, Progress

if TYPE_CHECKING:
    from tensorkiln.passes import Engine


@translate_exhaustion()
def compile(
    graph_or_source: Graph | Source,
    backend: str = "cpu",
    threads: int | None = None,
    shapes: Shapes | None = None,
    precision: str = "fp32",
    cache: bool = True,
    *,
    cpu: str | None = None,
    engine: Engine | None = None,
    seed: int | None = None,
    progress: Progress | None = None,
    mmap: bool = False,
) -> Program:
    """Compile a graph, or anything that `load` takes. A graph is left as it was.

    Args:
        backend: "cpu" for native code, or "reference" for unoptimised NumPy.
        threads: How many threads a run may use; by default, all that the process may.
        shapes: Pins free sizes, as in `{"x": (1, None, 3)}`. None leaves a size free.
        precision: "bf16" lets the back end multiply float32 matrices in bfloat16.
        cache: Whether to look for the machine code in the compile cache, and to keep it there.
        cpu: Another processor to compile for, by LLVM's name, so as to `save` the program.
        engine: Passes to run in place of the standard ones, before the back end's own.
        seed: Makes random operators that have no seed of their own repeatable.
        progress: Called with an activity, its parts done and all its parts.
        mmap: Maps external weights or a program file, which must then not be written to.
    """
    options = Options(threads, precision, seed, cpu)
    recipe = Recipe.checked(backend, options, shapes, cache, engine, mmap)
    progress = checked_progress(progress)
    progress("load", 0, 1)
    if isinstance(graph_or_source, Graph):
        variants = build_graph(graph_or_source.copy(), recipe, progress)
        bindings = graph_or_source.meta.get(Bindings)
        return BoundProgram(variants, bindings) if bindings else Program(variants)
    return Program(build_model(open_model(graph_or_source, mmap), recipe, progress))

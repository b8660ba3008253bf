"""Compiling one graph: the chosen back end, the passes that it needs, and its code generation."""

from __future__ import annotations

from tensorkiln.backends.delegation import Delegating
from tensorkiln.driver.options import CompileOptions, no_progress, users_backends
from tensorkiln.driver.variants import Variant
from tensorkiln.formats.container.kiln.programs import Signature
from tensorkiln.graph import Graph
from tensorkiln.graph.interface import Template
from tensorkiln.passes import Engine
from tensorkiln.passes.pipeline import add_validation, standard_engine
from tensorkiln.runtime.protocol import Backend, Progress


def compile_graph(
    graph: Graph, options: CompileOptions, progress: Progress = no_progress
) -> Variant:
    """The graph is used up."""
    template = Template.of(graph)
    inputs = {value.name: value.type for value in graph.inputs}
    guesses = (template.guessed, dict(template.outcomes)) if template else (False, {})
    signature = Signature(inputs, tuple(graph.output_names), *guesses)
    backend, engine = backend_and_engine(options)
    stages = list(engine.stages)
    engine.add_callbacks(lambda stage, *_: progress(stage, stages.index(stage), len(stages)))
    engine.run(graph)
    return Variant(backend.build(graph, options, progress), signature)


def backend_and_engine(options: CompileOptions) -> tuple[Backend, Engine]:
    """The back end, and an engine with all the passes that come before it."""
    backend = _backend(options)
    engine = options.engine.copy() if options.engine else standard_engine()
    if options.engine:
        add_validation(engine, "validate again")  # a user's passes may have broken the graph
    backend.add_stages(engine, options)
    return backend, engine


def _backend(options: CompileOptions) -> Backend:
    """Each is imported only if it is chosen."""
    name = options.backend
    users = users_backends(options.engine).get(name)
    if users or name == "cpu":
        from tensorkiln.backends.cpu.backend import CpuBackend
        from tensorkiln.backends.cpu.target import chosen_target

        cpu = CpuBackend(chosen_target(options.cpu))
        return Delegating(name, users, cpu) if users else cpu
    if name == "reference":
        from tensorkiln.backends.reference import ReferenceBackend

        return ReferenceBackend()
    from tensorkiln.backends.gpu.backend import GpuBackend
    from tensorkiln.backends.gpu.drivers import find_gpu

    return GpuBackend(find_gpu(name))

"""Compiling one graph: the chosen back end, the passes that it needs, and its code generation."""

from __future__ import annotations

import dataclasses

from tensorkiln.backends.delegation import Delegating
from tensorkiln.driver.cache import is_cached, recent_kernels
from tensorkiln.driver.options import CompileOptions, no_progress, users_backends
from tensorkiln.driver.variants import Variant
from tensorkiln.errors import OptionError
from tensorkiln.formats.container.kiln.programs import Signature
from tensorkiln.graph import Graph, guards, sizes
from tensorkiln.graph.interface import Template
from tensorkiln.passes import Engine
from tensorkiln.passes.donation import update_in_place
from tensorkiln.passes.pipeline import add_validation, standard_engine
from tensorkiln.runtime.protocol import Backend, Progress
from tensorkiln.tensor.dtypes import DType


def compile_graph(
    graph: Graph, options: CompileOptions, progress: Progress = no_progress
) -> Variant:
    """The graph is used up."""
    template = Template.of(graph)
    inputs = {value.name: value.type for value in graph.inputs}
    guesses = (template.guessed, dict(template.outcomes)) if template else (False, {})
    signature = Signature(inputs, tuple(graph.output_names), *guesses)
    _check_aliases(graph, options.aliases)
    update_in_place(graph, options.aliases)
    backend, engine = backend_and_engine(options)
    stages = list(engine.stages)
    engine.add_callbacks(lambda stage, *_: progress(stage, stages.index(stage), len(stages)))
    engine.run(graph)
    is_cpu = options.backend == "cpu" or options.backend in users_backends(options.engine)
    writes_in_place = options.aliases and is_cpu and not _may_restart(graph, signature.guessed)
    in_place = {pair: None for pair in options.aliases if writes_in_place and pair[1] in inputs}
    copied_back = tuple(pair for pair in options.aliases if pair not in in_place)
    runner = backend.build(graph, dataclasses.replace(options, aliases=tuple(in_place)), progress)
    return Variant(runner, signature._replace(copied_back=copied_back))


def _check_aliases(graph: Graph, aliases: tuple[tuple[str, str], ...]) -> None:
    """An input may be missing from the graph, since a variant may have it as a constant."""
    if any(len(set(names)) < len(names) for names in zip(*aliases, strict=True)):
        raise OptionError(f"an input or an output is aliased twice in {aliases}")
    outputs = dict(zip(graph.output_names, graph.outputs, strict=True))
    inputs = {value.name: value.type for value in graph.inputs}
    for output, name in aliases:
        if output not in outputs or outputs[output].dtype is DType.string:
            raise OptionError(f"there is no output {output!r} of numbers to write over an input")
        new, old = outputs[output].type, inputs.get(name)
        if old and (new.dtype, new.rank) != (old.dtype, old.rank):
            raise OptionError(f"output {output!r} is {new}, so it cannot overwrite {name!r}: {old}")


def _may_restart(graph: Graph, has_guessed_a_rank: bool) -> bool:
    """Whether a wrong guess may show only once kernels have run. The restart needs the inputs."""
    if has_guessed_a_rank:  # then any guard may be the one that fails
        return any(node.op.defines or node.op.graphs for node in graph)
    given = sizes.symbols_in(size for value in graph.inputs for size in value.shape)
    return any(
        guards.is_guess(guard) and (part is not graph or not guard.symbols <= given)
        for part in graph.walk()
        for guard in part.guards
    )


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

        cpu = CpuBackend(
            chosen_target(options.cpu), recent_kernels if is_cached(options) else tuple
        )
        return Delegating(name, users, cpu) if users else cpu
    if name == "reference":
        from tensorkiln.backends.reference import ReferenceBackend

        return ReferenceBackend()
    from tensorkiln.backends.gpu.backend import GpuBackend
    from tensorkiln.backends.gpu.drivers import find_gpu

    return GpuBackend(find_gpu(name))

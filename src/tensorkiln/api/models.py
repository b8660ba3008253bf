"""Loading and compiling models."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tensorkiln.api.program import Program
from tensorkiln.driver.compiled_model import CompiledModel
from tensorkiln.driver.compiler import compile_source
from tensorkiln.driver.options import Shapes, checked_options, checked_progress, require_flags
from tensorkiln.driver.program_files import restore_program
from tensorkiln.driver.sources import Loadable, StoreFile, graph_source, open_source
from tensorkiln.errors import translate_exhaustion
from tensorkiln.formats.container.content import Readable
from tensorkiln.formats.container.kiln.programs import ProgramFile
from tensorkiln.graph import Graph
from tensorkiln.graph.interface import Bindings
from tensorkiln.runtime.protocol import Progress

if TYPE_CHECKING:
    from tensorkiln.driver.loader import Predicates
    from tensorkiln.passes import Engine


@translate_exhaustion()
def load(
    source: Loadable, outputs: Sequence[str] | None = None, predicates: Predicates | None = None
) -> Graph:
    """The graph of an ONNX model, a graph store or a program file.

    Args:
        source: A path, bytes or an `onnx.ModelProto`.
        outputs: The names of the tensors to give, in place of the model's own outputs. NNC's
            files declare no outputs, so by default theirs are the results that nothing reads.
        predicates: A function for each loop and branch of an NNC file, by its name or by its
            `(graph, exec)` numbers. It is traced, as by `jit`, on what NNC passes it.
    """
    opened = open_source(source)
    if outputs is None and predicates is None and not isinstance(opened, StoreFile):
        return opened.graph()
    from tensorkiln.driver.loader import load_graph, require_predicates  # it imports the tracer

    graph = load_graph(opened, outputs, predicates)
    require_predicates(graph)
    return graph


@translate_exhaustion()
def compile(
    graph_or_source: Graph | Loadable,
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
        backend: "cpu" for native code, "reference" for unoptimised NumPy, "opencl" or "cuda".
        threads: How many threads a run may use; by default, all that the process may.
        shapes: Pins free sizes, as in `{"x": (1, None, 3)}`. None leaves a size free.
        precision: "bf16" lets the back end multiply float32 matrices in bfloat16. "int8" lets it
            quantise products with constant weights, in blocks and with no calibration.
        cache: Whether to look for the machine code in the compile cache, and to keep it there.
        cpu: Another processor to compile for, by LLVM's name, so as to `save` the program.
        engine: Passes to run in place of the standard ones, before the back end's own.
        seed: Makes random operators that have no seed of their own repeatable.
        progress: Called with an activity, its parts done and all its parts.
        mmap: Maps external weights or a program file, which must then not be written to.
    """
    options = checked_options(backend, threads, precision, cache, shapes, cpu, engine, seed, mmap)
    progress = checked_progress(progress)
    progress("load", 0, 1)
    if isinstance(graph_or_source, Graph):
        source, bindings = graph_source(graph_or_source), graph_or_source.meta.get(Bindings)
    else:
        source, bindings = open_source(graph_or_source, mmap), None
    file_name = source.path.name if source.path else None
    compiled = CompiledModel(compile_source(source, options, progress), options, file_name)
    return Program(compiled, bindings)


@translate_exhaustion()
def load_program(
    source: Readable,
    threads: int | None = None,
    *,
    machine_code: bool = True,
    cache: bool = True,
    seed: int | None = None,
    progress: Progress | None = None,
    mmap: bool = False,
) -> Program:
    """Load what `Program.save` wrote, from a path, from bytes or from a binary stream.

    A program file is code. Load one that you do not trust only with `machine_code=False`.

    Args:
        threads: How many threads a run may use; by default, all that the process may.
        machine_code: If False, the file's code is ignored and its model is compiled again.
        cache: Whether a compile that is needed may use the cache.
        seed: Takes the place of the seed that the program was compiled with.
        progress: As for `compile`.
        mmap: Maps a large file in place of reading it. It must then not be written to.
    """
    require_flags(machine_code=machine_code, mmap=mmap)
    progress, file = checked_progress(progress), ProgramFile(source, mmap)
    info = file.info
    seed = info.seed if seed is None else seed
    options = checked_options(
        info.backend, threads, info.precision, cache, info.shapes, seed=seed, mmap=mmap
    )
    return Program(restore_program(file, options, machine_code, progress))

"""Saving a compiled model as a `.kiln` file, and starting from one."""

from __future__ import annotations

import dataclasses
import os
import warnings

from tensorkiln.backends.cpu.target import chosen_target, runs_here, with_cpu_name
from tensorkiln.driver.compiled_model import CompiledModel
from tensorkiln.driver.compiler import Compilation, compile_source
from tensorkiln.driver.fingerprint import compiler_fingerprint, info_of
from tensorkiln.driver.options import CompileOptions
from tensorkiln.driver.sources import StoredModel
from tensorkiln.driver.variants import Variant
from tensorkiln.errors import Notice, UnsupportedError
from tensorkiln.formats.container.kiln.programs import (
    GRAPH,
    ONNX,
    Info,
    Portable,
    ProgramFile,
    StoredVariant,
    write_program,
)
from tensorkiln.formats.documents import encode
from tensorkiln.runtime.protocol import Progress
from tensorkiln.version import VERSION

_CALLER_OF_LOAD_PROGRAM = 4  # frames up, for warnings


def restore_program(
    file: ProgramFile, options: CompileOptions, use_machine_code: bool, progress: Progress
) -> CompiledModel:
    """Link the file's machine code if it suits this process, or else compile the file's model."""
    info, model = file.info, StoredModel(file.portable())
    if use_machine_code and info.target:
        reason = _why_unusable(info)
        compiled = None if reason else file.compiled()
        if compiled and (compiled.code.executable.aliases or compiled.signature.copied_back):
            reason = "is an entry of the cache, and would overwrite its inputs"
        elif compiled:
            default = Variant.linked(compiled, options)
            return CompiledModel(Compilation(file.interface, model, default), options)
        message = f"the program {reason}, so it is compiled again"
        warnings.warn(message, Notice, _CALLER_OF_LOAD_PROGRAM)
    if info.backend == "cpu" and info.precision == "bf16" and not chosen_target().has_bf16:
        message = "this processor lacks bf16, so fp32 takes its place"
        warnings.warn(message, Notice, _CALLER_OF_LOAD_PROGRAM)
        options = dataclasses.replace(options, precision="fp32")
    return CompiledModel(compile_source(model, options, progress), options)


def _why_unusable(info: Info) -> str | None:
    if info.compiler != compiler_fingerprint():
        build = "another build of " if info.version == VERSION else ""
        return f"was made by {build}tensorkiln {info.version}"
    made, wanted = info.target, chosen_target()
    assert made is not None
    is_same = made.features == wanted.features or made.cpu == with_cpu_name(wanted).cpu
    if is_same and runs_here(made):
        return None
    return f"was made for another processor ({made})"


def save_program(program: CompiledModel, path: str | os.PathLike[str], strip: bool) -> None:
    from tensorkiln.formats.destinations import program_destination  # loading needs neither
    from tensorkiln.formats.output_files import replacing

    path = program_destination(path)
    portable, interface = _model_to_save(program, strip), program.interface
    if portable.tag == GRAPH:  # its initialisers are constants now, and cannot be overridden
        interface = dataclasses.replace(interface, optional=())
    compiled = _code_to_save(program)
    with replacing(path) as file:
        write_program(file, info_of(program.options), interface, compiled, portable, strip)


def _code_to_save(program: CompiledModel) -> StoredVariant | None:
    """A file's program leaves its inputs alone, so one with aliases is compiled again without."""
    default = program.default
    if default and default.compiled and program.options.aliases:
        from tensorkiln.driver.pipeline import compile_graph  # loading does without it

        options = dataclasses.replace(program.options, aliases=())
        default = compile_graph(program.graph_of(default), options)
    return default.compiled if default else None


def _model_to_save(program: CompiledModel, strip: bool) -> Portable:
    """A user's passes cannot be stored, so the graph that they leave is."""
    portable, engine = program.model.portable(), program.options.engine
    if portable is None:
        raise UnsupportedError("a program with operators that are not tensorkiln's cannot be saved")
    if engine is None and portable.tag == ONNX:
        from tensorkiln.formats.onnx.skeleton import stripped  # onnx is slow to import

        return Portable(ONNX, stripped(portable.document)) if strip else portable
    from tensorkiln.driver.shapes import pin_shapes  # it imports the passes

    _, graph = pin_shapes(program.model.graph(), program.options.shapes)
    if graph is None:
        raise UnsupportedError(
            "this model's form depends on its inputs, so it cannot be saved with passes of your own"
        )
    if engine:
        engine.run(graph)
    return Portable(GRAPH, encode(graph, strip=strip))

"""From a program file to a program: by its machine code if that suits, else by a compile."""

from __future__ import annotations

import dataclasses
import warnings

import tensorkiln
from tensorkiln.api.program import Program
from tensorkiln.backends.cpu.target import chosen_target, runs_here, with_cpu_name
from tensorkiln.driver.build import build_model
from tensorkiln.driver.fingerprint import compiler_fingerprint
from tensorkiln.driver.options import Recipe, checked_progress, require_flags
from tensorkiln.driver.sources import model_in
from tensorkiln.driver.variants import Variant, Variants
from tensorkiln.errors import Notice, translate_exhaustion
from tensorkiln.formats.container.content import Readable
from tensorkiln.formats.container.kiln.programs import Info, ProgramFile
from tensorkiln.runtime.protocol import Options, Progress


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
    info, model = file.info, model_in(file)
    options = Options(threads, info.precision, info.seed if seed is None else seed)
    recipe = Recipe.checked(info.backend, options, info.shapes, cache, mmap=mmap)
    if machine_code and info.target:
        if not (obstacle := obstacle_to(info)):
            default = Variant.linked(file.compiled(), recipe)
            return Program(Variants(file.interface, model, recipe, default))
        warnings.warn(f"the program {obstacle}, so it is compiled again", Notice, stacklevel=3)
    if info.backend == "cpu" and info.precision == "bf16" and not chosen_target().has_bf16:
        warnings.warn("this processor lacks bf16, so fp32 takes its place", Notice, stacklevel=3)
        options = dataclasses.replace(recipe.options, precision="fp32")
        recipe = dataclasses.replace(recipe, options=options)
    return Program(build_model(model, recipe, progress))


def obstacle_to(info: Info) -> str | None:
    """Why a file's machine code is not used here."""
    if info.compiler != compiler_fingerprint():
        same = info.version == tensorkiln.__version__
        return f"was made by {'another build of ' if same else ''}tensorkiln {info.version}"
    made, wanted = info.target, chosen_target()
    assert made is not None
    if runs_here(made) and (
        made.features == wanted.features or made.cpu == with_cpu_name(wanted).cpu
    ):
        return None
    return f"was made for another processor ({made})"

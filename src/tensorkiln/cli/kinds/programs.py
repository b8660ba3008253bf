"""Program files. None of their code is linked or run."""

from __future__ import annotations

import dataclasses
from typing import Any

from tensorkiln.cli.kinds import models
from tensorkiln.cli.kinds.base import Kind
from tensorkiln.cli.opening import GivenFile
from tensorkiln.cli.terminal import say, show_table
from tensorkiln.driver.fingerprint import compiler_fingerprint
from tensorkiln.driver.sources import graph_of, open_model
from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.container.kiln.programs import ProgramFile
from tensorkiln.formats.readers import well_formed
from tensorkiln.passes.pipeline import validate
from tensorkiln.runtime.explanation import Explanation


def stored_steps(file: ProgramFile) -> Explanation | None:
    """None if it has no machine code, or that of another compiler."""
    if not file.info.target or file.info.compiler != compiler_fingerprint():
        return None
    with well_formed():
        explanation = file.compiled().code.explain()
        str(explanation)  # so that a step which cannot be shown is the file's fault
    return explanation


def summarise(file: ProgramFile) -> dict[str, Any]:
    info, explanation = file.info, stored_steps(file)
    return {
        "made_by": f"tensorkiln {info.version}",
        "backend": info.backend,
        "precision": info.precision,
        "target": info.target
        and {"triple": info.triple, "cpu": info.cpu, "features": info.features},
        **models.summarise_interface(file.interface),
        "sections": [
            {"ident": it.name, "offset": it.offset, "size": it.size}
            for it in file.sections.values()
        ],
        "steps": explanation and list(map(dataclasses.asdict, explanation.steps)),
    }


def show(file: ProgramFile) -> None:
    info = file.info
    code = f"for {info.target}" if info.target else "with no machine code"
    say(f"a program {code}, in {info.precision}, made by tensorkiln {info.version}", style="bold")
    models.show_interface(file.interface)
    say("")
    rows = [(it.name, it.offset, it.size) for it in file.sections.values()]
    show_table(("section", "offset", "size"), rows)


def show_steps(file: ProgramFile) -> None:
    if not (explanation := stored_steps(file)):
        raise UnsupportedError("the file has no steps that this build of tensorkiln can read")
    say(str(explanation))


def verify(given: GivenFile) -> None:
    file = ProgramFile(given.content)
    stored_steps(file)
    if file.has_model or not file.info.key:
        validate(graph_of(open_model(file)))


KIND = Kind(
    "a program file",
    recognises=lambda given: given.is_program,
    read=lambda given, _: ProgramFile(given.content),
    summarise=summarise,
    show=show,
    verify=verify,
    convert=models.convert,
    takes=models.KIND.takes,
    has_graph=True,
)

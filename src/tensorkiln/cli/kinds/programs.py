"""Program files. None of their code is linked or run."""

from __future__ import annotations

import dataclasses
from typing import Any

from tensorkiln.cli.files import FileArgument
from tensorkiln.cli.kinds.models import Model, show_interface, summarise_interface
from tensorkiln.cli.terminal import echo, echo_table
from tensorkiln.driver.fingerprint import compiler_fingerprint
from tensorkiln.driver.sources import open_source
from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.container.kiln.programs import ProgramFile
from tensorkiln.formats.readers import well_formed
from tensorkiln.passes.pipeline import validate
from tensorkiln.runtime.explanation import Explanation


class CompiledProgram(Model):
    name = "a program file"

    @staticmethod
    def recognises(file: FileArgument) -> bool:
        return file.is_program

    def steps(self) -> Explanation:
        if not (explanation := _stored_steps(ProgramFile(self.file.content))):
            raise UnsupportedError("the file has no steps that this build of tensorkiln can read")
        return explanation

    def summary(self) -> dict[str, Any]:
        file = ProgramFile(self.file.content)
        info, explanation = file.info, _stored_steps(file)
        return {
            "made_by": f"tensorkiln {info.version}",
            "backend": info.backend,
            "precision": info.precision,
            "target": info.target
            and {"triple": info.triple, "cpu": info.cpu, "features": info.features},
            **summarise_interface(file.interface),
            "sections": [
                {"ident": it.name, "offset": it.offset, "size": it.size}
                for it in file.sections.values()
            ],
            "steps": explanation and list(map(dataclasses.asdict, explanation.steps)),
        }

    def show(self) -> None:
        file = ProgramFile(self.file.content)
        info = file.info
        code = f"for {info.target}" if info.target else "with no machine code"
        heading = f"a program {code}, in {info.precision}, made by tensorkiln {info.version}"
        echo(heading, style="bold")
        show_interface(file.interface)
        echo("")
        rows = [(it.name, it.offset, it.size) for it in file.sections.values()]
        echo_table(("section", "offset", "size"), rows)

    def verify(self) -> None:
        file = ProgramFile(self.file.content)
        _stored_steps(file)
        if file.has_model or not file.info.key:
            validate(open_source(file).graph())


def _stored_steps(file: ProgramFile) -> Explanation | None:
    """None if the file has no machine code, or another build of the compiler wrote it."""
    if not file.info.target or file.info.compiler != compiler_fingerprint():
        return None
    with well_formed():
        explanation = file.compiled().code.explain()
        str(explanation)  # a step that cannot be printed is reported as damage to the file
    return explanation

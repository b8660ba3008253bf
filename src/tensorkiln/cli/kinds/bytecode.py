"""mruby's bytecode files."""

from __future__ import annotations

from typing import Any

import tensorkiln as tk
from tensorkiln.cli.files import FileArgument
from tensorkiln.cli.kinds.base import FileKind
from tensorkiln.cli.terminal import echo, echo_table
from tensorkiln.formats.container import RITE_MAGICS
from tensorkiln.formats.container.rite import Bytecode
from tensorkiln.formats.container.rite.ireps import BigInteger, Irep, Literal
from tensorkiln.graph.printer import printable


class MrubyBytecode(FileKind):
    name = "mruby bytecode"

    @staticmethod
    def recognises(file: FileArgument) -> bool:
        return file.head.startswith(RITE_MAGICS)

    def summary(self) -> dict[str, Any]:
        return summarise(tk.load_rite(self.file.content))

    def show(self) -> None:
        bytecode = tk.load_rite(self.file.content)
        compiler = f"{bytecode.compiler_name} {bytecode.compiler_version}"
        echo(
            f"mruby bytecode: {bytecode.ident} {bytecode.version}, made by {compiler}", style="bold"
        )
        echo_table(("section", "offset", "size"), bytecode.sections)
        lines, pending = [""], [(bytecode.irep, "")]
        while pending:
            irep, indent = pending.pop()
            lines += [indent + printable(line) for line in _describe(irep)]
            pending += [(child, indent + "    ") for child in reversed(irep.children)]
        echo("\n".join(lines))

    def verify(self) -> None:
        tk.load_rite(self.file.content)


def summarise(bytecode: Bytecode) -> dict[str, Any]:
    keys = ("ident", "offset", "size")
    sections = [dict(zip(keys, section, strict=True)) for section in bytecode.sections]
    return vars(bytecode) | {"sections": sections, "irep": _summarise_irep(bytecode.irep)}


def _summarise_irep(irep: Irep) -> dict[str, Any]:
    pool, children = (
        list(map(_summarise_literal, irep.pool)),
        list(map(_summarise_irep, irep.children)),
    )
    return vars(irep) | {"iseq": irep.iseq.hex(), "pool": pool, "children": children}


def _summarise_literal(value: Literal) -> dict[str, Any]:
    if isinstance(value, bytes):
        return {"type": "str", "hex": value.hex()}
    if isinstance(value, BigInteger):
        return {"type": "bigint", **value._asdict()}
    return {"type": type(value).__name__, "value": value}


def _describe(irep: Irep) -> list[str]:
    place = f" at {irep.lines[0][1]}:{irep.lines[0][2]}" if irep.lines else ""
    lists = {
        "locals": [name or "_" for name in irep.locals or ()],
        "symbols": [name or "_" for name in irep.symbols],
        "pool": list(map(repr, irep.pool)),
        "handlers": [
            f"{'ensure' if kind else 'rescue'} {begin}..{end} -> {target}"
            for kind, begin, end, target in irep.handlers
        ],
    }
    return [
        f"irep{place}: {irep.ilen} code units, {irep.nregs} registers",
        *(f"  {title}: {', '.join(items)}" for title, items in lists.items() if items),
    ]

"""mruby's bytecode files."""

from __future__ import annotations

from typing import Any

import tensorkiln as tk
from tensorkiln.cli.kinds.base import Kind
from tensorkiln.cli.terminal import say, show_table
from tensorkiln.formats.container.rite import Bytecode
from tensorkiln.formats.container.rite.ireps import BigInteger, Irep, Literal
from tensorkiln.graph.printer import printable


def summarise(bytecode: Bytecode) -> dict[str, Any]:
    keys = ("ident", "offset", "size")
    sections = [dict(zip(keys, section, strict=True)) for section in bytecode.sections]
    return vars(bytecode) | {"sections": sections, "irep": _scope(bytecode.irep)}


def _scope(irep: Irep) -> dict[str, Any]:
    pool, children = list(map(_literal, irep.pool)), list(map(_scope, irep.children))
    return vars(irep) | {"iseq": irep.iseq.hex(), "pool": pool, "children": children}


def _literal(value: Literal) -> dict[str, Any]:
    if isinstance(value, bytes):
        return {"type": "str", "hex": value.hex()}
    if isinstance(value, BigInteger):
        return {"type": "bigint", **value._asdict()}
    return {"type": type(value).__name__, "value": value}


def show(bytecode: Bytecode) -> None:
    maker = f"{bytecode.compiler_name} {bytecode.compiler_version}"
    say(f"mruby bytecode: {bytecode.ident} {bytecode.version}, made by {maker}", style="bold")
    show_table(("section", "offset", "size"), bytecode.sections)
    lines, pending = [""], [(bytecode.irep, "")]
    while pending:
        irep, indent = pending.pop()
        lines += [indent + printable(line) for line in _described(irep)]
        pending += [(child, indent + "    ") for child in reversed(irep.children)]
    say("\n".join(lines))


def _described(irep: Irep) -> list[str]:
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


KIND = Kind(
    "mruby bytecode",
    recognises=lambda given: given.is_bytecode,
    read=lambda given, _: tk.load_rite(given.content),
    summarise=summarise,
    show=show,
)

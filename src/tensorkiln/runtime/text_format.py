"""Byte counts, times and tables, as plain text for people to read."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from tensorkiln.graph.printer import printable


def format_bytes(nbytes: int) -> str:
    if nbytes >= 2**20:
        return f"{nbytes / 2**20:.1f} MiB"
    return f"{nbytes / 2**10:.1f} KiB" if nbytes >= 10_000 else f"{nbytes} bytes"


def format_seconds(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    if seconds >= 1e-3:
        return f"{seconds * 1e3:.2f} ms"
    return f"{seconds * 1e6:.1f} us" if seconds >= 1e-6 else f"{seconds * 1e9:.0f} ns"


def format_inputs(types: Mapping[str, object], made_up: Collection[str]) -> dict[str, str]:
    return {name: f"{it}, made up" if name in made_up else str(it) for name, it in types.items()}


def format_table(rows: Sequence[Sequence[object]], alignments: str) -> str:
    """`alignments` has "<" or ">" for each column."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = (zip(row, alignments, widths, strict=True) for row in cells)
    padded = ("  ".join(f"{cell:{side}{width}}" for cell, side, width in line) for line in lines)
    return "\n".join(line.rstrip() for line in padded)

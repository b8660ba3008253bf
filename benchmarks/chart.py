"""The chart of docs/performance.md."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

_FASTER, _SLOWER = "#2a7f62", "#c8553d"


def draw(ratios: Mapping[str, float], path: Path) -> None:
    """A bar for each case, from the peer's speed to tensorkiln's."""
    names, values = zip(*sorted(ratios.items(), key=lambda item: item[1]), strict=True)
    figure = Figure(figsize=(7, 0.9 + 0.24 * len(names)), layout="constrained")
    axes = figure.subplots()
    colours = [_FASTER if value >= 1 else _SLOWER for value in values]
    bars = axes.barh(names, [value - 1 for value in values], left=1, color=colours)
    axes.bar_label(bars, [f"{value:.2f}" for value in values], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlim(min(*values, 1) - 0.2, max(*values, 1) + 0.2)
    axes.set_xlabel("tensorkiln's speed over the faster of ONNX Runtime and OpenVINO")
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tensorkiln"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})

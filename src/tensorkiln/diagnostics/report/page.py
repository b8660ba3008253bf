"""A profile as a self-contained HTML page.

Names from a model reach it only as escaped text, or as JSON that the script sets as text. The
page's Content Security Policy forbids every other script, and all fetches.
"""

from __future__ import annotations

import base64
import hashlib
import html
import json
import math
from importlib import resources
from string import Template

from tensorkiln.diagnostics.report.json_export import summarise
from tensorkiln.diagnostics.report.kernel_graph import KernelGraph
from tensorkiln.diagnostics.report.table import describe_covers
from tensorkiln.graph.drawing import to_svg
from tensorkiln.graph.printer import printable
from tensorkiln.runtime.measurements import Measurements, TimedStep, disturbance
from tensorkiln.runtime.text_format import format_bytes, format_inputs, format_seconds

_SCRIPTS = ("elements.js", "viewport.js", "charts.js", "report.js")
_HEAT_LEVELS = 8  # as in the style sheet
_GRAPH_ASPECT = 1.9


def to_html(measured: Measurements, graph: KernelGraph) -> str:
    script = "\n".join(map(_asset, _SCRIPTS))
    slowest = max((kernel.seconds for kernel in measured.kernels), default=0)
    _label_kernels(graph, measured, slowest)
    types = format_inputs(measured.inputs, measured.made_up)
    inputs, made_up = [f"{name}: {type}" for name, type in types.items()], len(measured.made_up)
    return Template(_asset("report.html")).substitute(
        style=_asset("report.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        model=_escape(measured.model),
        machine=_escape(f"{measured.target}, {_count(measured.threads, 'thread')}"),
        input_count=_count(len(inputs), "input") + (f", {made_up} made up" if made_up else ""),
        inputs="".join(f"<li>{_escape(it)}</li>" for it in inputs),
        figures="".join(_figures(measured)),
        warning=disturbance(measured.timing.on_core).capitalize(),
        graph=to_svg(graph.diagram, _GRAPH_ASPECT),
        slowest=_duration(slowest),
        rows="\n".join(map(_row, measured.kernels, describe_covers(measured.kernels))),
        data=_script_data(measured, graph),
    )


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath("assets", name).read_text(encoding="utf-8")


def _label_kernels(graph: KernelGraph, measured: Measurements, slowest: float) -> None:
    for box, kernel in zip(graph.boxes, measured.kernels, strict=True):
        heat = min(int(math.sqrt(kernel.seconds / (slowest or 1)) * _HEAT_LEVELS), _HEAT_LEVELS - 1)
        box.title = f"{kernel.number} {kernel.step.kind}"
        box.detail = _duration(kernel.seconds) if kernel.calls else "did not run"
        box.marks = {
            "data-step": str(kernel.number),
            "data-heat": str(heat if kernel.calls else ""),
        }


def _figures(measured: Measurements) -> list[str]:
    kernels, peaks = measured.kernels, measured.peaks.operations
    main_type = max(peaks, key=lambda dtype: sum(k.operations for k in kernels if k.dtype == dtype))
    covered = [origin for kernel in kernels for origin in kernel.step.covers]
    # Unnamed nodes from the same source line are indistinguishable, so they cannot be counted.
    nodes = _count(len(set(covered)), "node") if all(it.name for it in covered) else "the graph"
    fallbacks = sum(not kernel.step.native for kernel in kernels)
    in_numpy = f", {fallbacks} in NumPy" if fallbacks else ""
    figures = [
        (_duration(measured.timing.median), f"a run, the median of {measured.timing.runs:,}"),
        (f"{measured.gflops:,.1f} GFLOP/s", f"{main_type} peak: {peaks[main_type] / 1e9:,.0f}"),
        (_count(len(kernels), "kernel"), f"for {nodes}{in_numpy}"),
        (format_bytes(measured.weight_bytes), "weights"),
        (format_bytes(measured.arena_bytes), "arena"),
    ]
    return [f"<div><dd>{figure}</dd><dt>{meaning}</dt></div>" for figure, meaning in figures]


def _row(kernel: TimedStep, nodes: str) -> str:
    step = kernel.step
    timed = [
        _duration(kernel.seconds),
        f"{kernel.share_of_time:.1%}",
        f"{kernel.gflops:,.1f}" if step.native else "?",
        f"{kernel.gbps:,.1f}",
        f"{kernel.share_of_peak:.0%} {kernel.bound}" if step.native else "in NumPy",
    ]
    figures = timed if kernel.calls else [""] * len(timed)
    cells = [kernel.number, step.kind, kernel.calls, *figures, nodes]
    content = "".join(f"<td>{_escape(str(cell))}</td>" for cell in cells)
    return f'<tr data-step="{kernel.number}" tabindex="-1">{content}</tr>'


def _script_data(measured: Measurements, graph: KernelGraph) -> str:
    """The script's data, as JSON. Every "<" is escaped, so nothing can close the script element."""
    summary = summarise(measured)
    numbers = {box: n for n, box in enumerate(graph.boxes)}
    for record, kernel, box in zip(summary["kernels"], measured.kernels, graph.boxes, strict=True):
        for key in "results", "unfused":
            record[key] = printable(record[key])
        record["covers"] = [
            list(map(printable, (it.operator, it.name, it.source))) for it in kernel.step.covers
        ]
        record["sources"] = [numbers[it] for it in graph.sources[box] if it in numbers]
    for block in summary["arena"]:
        block["type"] = printable(block["type"])
    return json.dumps(summary, separators=(",", ":")).replace("<", "\\u003c")


def _duration(seconds: float) -> str:
    return format_seconds(seconds).replace("us", "µs")


def _count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _escape(text: str) -> str:
    return html.escape(printable(text))

"""The report: one page with its style, script, data and graph inside it.

Names from a model reach it only as escaped text, or as JSON that the script sets as text. The
page's policy lets no other script run and nothing be fetched.
"""

from __future__ import annotations

import base64
import hashlib
import html
import json
import math
from importlib import resources
from string import Template

from tensorkiln.diagnostics.report.labels import name_kernels
from tensorkiln.diagnostics.report.records import summarise
from tensorkiln.diagnostics.schedule_diagram import Sketch
from tensorkiln.graph.drawing import to_svg
from tensorkiln.graph.printer import printable
from tensorkiln.runtime.measurements import Measurements, TimedStep, disturbance
from tensorkiln.runtime.text_format import format_bytes, format_inputs, format_seconds

_SCRIPTS = ("elements.js", "viewport.js", "charts.js", "report.js")
_HEAT_LEVELS = 8  # as in the style sheet
_GRAPH_ASPECT = 1.9


def to_html(measured: Measurements, sketch: Sketch) -> str:
    script = "\n".join(map(_resource, _SCRIPTS))
    slowest = max((kernel.seconds for kernel in measured.kernels), default=0)
    _label(sketch, measured, slowest)
    types = format_inputs(measured.inputs, measured.made_up)
    inputs, made_up = [f"{name}: {type}" for name, type in types.items()], len(measured.made_up)
    return Template(_resource("report.html")).substitute(
        style=_resource("report.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        model=_text(measured.model),
        machine=_text(f"{measured.target}, {_counted(measured.threads, 'thread')}"),
        input_count=_counted(len(inputs), "input") + (f", {made_up} made up" if made_up else ""),
        inputs="".join(f"<li>{_text(it)}</li>" for it in inputs),
        figures="".join(_figures(measured)),
        warning=disturbance(measured.timing.on_core).capitalize(),
        graph=to_svg(sketch.diagram, _GRAPH_ASPECT),
        slowest=_duration(slowest),
        rows="\n".join(map(_row, measured.kernels, name_kernels(measured.kernels))),
        data=_data(measured, sketch),
    )


def _resource(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def _label(sketch: Sketch, measured: Measurements, slowest: float) -> None:
    for box, kernel in zip(sketch.boxes, measured.kernels, strict=True):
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
    # Without names, the nodes that one line makes again and again cannot be told apart.
    nodes = _counted(len(set(covered)), "node") if all(it.name for it in covered) else "the graph"
    fallbacks = sum(not kernel.step.native for kernel in kernels)
    in_numpy = f", {fallbacks} in NumPy" if fallbacks else ""
    figures = [
        (_duration(measured.timing.median), f"a run, the median of {measured.timing.runs:,}"),
        (f"{measured.gflops:,.1f} GFLOP/s", f"{main_type} peak: {peaks[main_type] / 1e9:,.0f}"),
        (_counted(len(kernels), "kernel"), f"for {nodes}{in_numpy}"),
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
    content = "".join(f"<td>{_text(str(cell))}</td>" for cell in cells)
    return f'<tr data-step="{kernel.number}" tabindex="-1">{content}</tr>'


def _data(measured: Measurements, sketch: Sketch) -> str:
    """What the script draws and describes. No "<" is left in it that could end its element."""
    summary = summarise(measured)
    numbers = {box: n for n, box in enumerate(sketch.boxes)}
    for record, kernel, box in zip(summary["kernels"], measured.kernels, sketch.boxes, strict=True):
        for key in "results", "unfused":
            record[key] = printable(record[key])
        record["covers"] = [
            list(map(printable, (it.operator, it.name, it.source))) for it in kernel.step.covers
        ]
        record["sources"] = [numbers[it] for it in sketch.sources[box] if it in numbers]
    for block in summary["arena"]:
        block["type"] = printable(block["type"])
    return json.dumps(summary, separators=(",", ":")).replace("<", "\\u003c")


def _duration(seconds: float) -> str:
    return format_seconds(seconds).replace("us", "µs")


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _text(text: str) -> str:
    return html.escape(printable(text))

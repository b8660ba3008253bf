"""A profile as JSON: in its own schema, and in Chrome's trace event format."""

from __future__ import annotations

import dataclasses
import json
from typing import Any

from tensorkiln.runtime.measurements import Measurements, TimedStep, disturbance

VERSION = 1  # later versions may add keys


def to_json(measured: Measurements) -> str:
    return json.dumps(summarise(measured), indent=1)


def summarise(measured: Measurements) -> dict[str, Any]:
    peaks = measured.peaks
    return {
        "version": VERSION,
        "model": measured.model,
        "inputs": measured.inputs,
        "made_up": measured.made_up,
        "target": measured.target,
        "threads": measured.threads,
        "runs": measured.timing.runs,
        "seconds": measured.timing.median,
        "warning": disturbance(measured.timing.on_core) or None,
        "gflops": measured.gflops,
        "weight_bytes": measured.weight_bytes,
        "arena_bytes": measured.arena_bytes,
        "peaks": {
            "gflops": {dtype: speed / 1e9 for dtype, speed in peaks.operations.items()},
            "memory_gbps": peaks.memory_bandwidth / 1e9,
            "cache_gbps": peaks.cache_bandwidth / 1e9,
            "gbps_by_bytes": {nbytes: speed / 1e9 for nbytes, speed in peaks.bandwidths.items()},
        },
        "kernels": list(map(_summarise_kernel, measured.kernels, measured.unfused)),
        "arena": [block._asdict() for block in measured.blocks],
    }


def _summarise_kernel(kernel: TimedStep, unfused: str) -> dict[str, Any]:
    return {
        "step": kernel.number,
        **dataclasses.asdict(kernel.step),
        "unfused": unfused,
        "dtype": kernel.dtype,
        "calls": kernel.calls,
        "seconds": kernel.seconds,
        "share_of_time": kernel.share_of_time,
        "operations": kernel.operations,
        "nbytes": kernel.nbytes,
        "gflops": kernel.gflops,
        "gbps": kernel.gbps,
        "share_of_peak": kernel.share_of_peak,
        "bound": kernel.bound,
    }


def to_trace(measured: Measurements) -> str:
    """A complete ("X") event for each call, in microseconds. A step's first lists its nodes."""
    thread = {"pid": 1, "tid": 1}
    events = [{"ph": "M", "name": "process_name", **thread, "args": {"name": measured.model}}]
    names = [f"{kernel.number} {kernel.step.kind}" for kernel in measured.kernels]
    listed = set()
    for number, start, seconds in measured.events:
        span = {"ts": round(start * 1e6, 3), "dur": round(seconds * 1e6, 3)}
        details: dict[str, object] = {"step": number}
        if number not in listed:
            details["nodes"] = list(map(str, measured.kernels[number].step.covers))
            listed.add(number)
        events.append(
            {"ph": "X", "name": names[number], "cat": "kernel", **thread, **span, "args": details}
        )
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ns"})

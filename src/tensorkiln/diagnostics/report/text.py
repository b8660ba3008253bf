"""A profile as a table for the terminal."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from tensorkiln.diagnostics.report.labels import name_kernels
from tensorkiln.runtime.measurements import Measurements, TimedStep, disturbance
from tensorkiln.runtime.text_format import format_bytes, format_inputs, format_seconds, format_table

_HEADINGS = ("step", "kind", "calls", "time", "share", "GFLOP/s", "GB/s", "of peak", "nodes")


def to_text(measured: Measurements, slowest: int | None) -> str:
    """With a row for each of the `slowest` steps, or for all that ran."""
    ran = sorted((it for it in measured.kernels if it.calls), key=lambda it: -it.seconds)
    shown, names = ran[:slowest], name_kernels(measured.kernels)
    rows = [_row(kernel, names[kernel.number]) for kernel in shown]
    table = format_table([_HEADINGS, *rows], "><>>>>>><")
    if rest := ran[len(shown) :]:
        share = sum(kernel.share_of_time for kernel in rest)
        table += f"\n ...  and {len(rest)} more, with {share:.1%} of the time"
    return f"{table}\n\n{format_table(_summary(measured), '<<')}"


def _row(kernel: TimedStep, nodes: str) -> tuple[object, ...]:
    return (
        kernel.number,
        kernel.step.kind,
        kernel.calls,
        format_seconds(kernel.seconds),
        f"{kernel.share_of_time:.1%}",
        f"{kernel.gflops:.1f}" if kernel.step.native else "?",
        f"{kernel.gbps:.1f}",
        f"{kernel.share_of_peak:.0%} {kernel.bound:7}" if kernel.step.native else "in NumPy   ",
        nodes,
    )


def _summary(measured: Measurements) -> list[tuple[str, str]]:
    peaks, kernels, timing = measured.peaks, measured.kernels, measured.timing
    speeds = [f"{name} {speed / 1e9:.0f} GFLOP/s" for name, speed in peaks.operations.items()]
    speeds += [f"memory {peaks.memory_bandwidth / 1e9:.0f} GB/s"]
    speeds += [f"cache {peaks.cache_bandwidth / 1e9:.0f} GB/s"]
    idle = sum(not kernel.calls for kernel in kernels)
    total = format_seconds(sum(kernel.seconds for kernel in kernels))
    unused = f"; {idle} did not run" if idle else ""
    median = f"{format_seconds(timing.median)}, the median of {timing.runs}"
    types = format_inputs(measured.inputs, measured.made_up)
    rows = [
        *((f"input {name}", type) for name, type in types.items()),
        ("machine", f"{measured.target}; threads: {measured.threads}"),
        ("measured peaks", ", ".join(speeds)),
        ("weights", format_bytes(measured.weight_bytes)),
        ("arena", format_bytes(measured.arena_bytes)),
        ("steps", f"{len(kernels)}, which add up to {total}{unused}"),
        ("by kind", _shares_by_kind(kernels)),
        ("a run", f"{median}; {measured.gflops:.1f} GFLOP/s"),
        ("warning", disturbance(timing.on_core)),
    ]
    return [(heading, content) for heading, content in rows if content]


def _shares_by_kind(kernels: Sequence[TimedStep]) -> str:
    shares: dict[str, float] = defaultdict(float)
    for kernel in kernels:
        shares[kernel.step.kind] += kernel.share_of_time
    largest_first = sorted(shares, key=shares.__getitem__, reverse=True)
    return ", ".join(f"{kind} {shares[kind]:.1%}" for kind in largest_first)

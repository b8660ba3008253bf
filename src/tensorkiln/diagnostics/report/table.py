"""A profile as a table for the terminal."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

from tensorkiln.graph import Origin
from tensorkiln.runtime.explanation import Step
from tensorkiln.runtime.measurements import Measurements, TimedStep, disturbance
from tensorkiln.runtime.text_format import format_bytes, format_inputs, format_seconds, format_table

_HEADINGS = ("step", "kind", "calls", "time", "share", "GFLOP/s", "GB/s", "of peak", "nodes")
_MAX_NAMES_WIDTH = 72  # characters
_DATA_MOVEMENT = {
    *("cast", "expand", "flatten", "reshape", "slice", "squeeze", "transpose", "unsqueeze"),
    *("asarray", "broadcast_to", "expand_dims", "flip", "index", "moveaxis", "ravel", "swapaxes"),
}


def to_text(measured: Measurements, slowest: int | None) -> str:
    """Lists the `slowest` steps, or all that ran if it is None."""
    ran = sorted((it for it in measured.kernels if it.calls), key=lambda it: -it.seconds)
    shown, names = ran[:slowest], describe_covers(measured.kernels)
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


def describe_covers(kernels: Sequence[TimedStep]) -> list[str]:
    """For each kernel, one line that lists the nodes it covers."""
    kernel_counts = Counter(origin for kernel in kernels for origin in kernel.step.covers)
    return [_abridge(_by_relevance(kernel.step, kernel_counts)) for kernel in kernels]


def _by_relevance(step: Step, kernel_counts: Counter[Origin]) -> list[Origin]:
    """The step's nodes, with those that do the work first.

    Nodes that only move data come last. Just before them, in a map kernel, come nodes that another
    kernel covers too: of such a matrix product, the map holds only a view of the result.
    """

    def key(origin: Origin) -> tuple[bool, bool]:
        return origin.operator.lower() in _DATA_MOVEMENT, step.kind == "map" and kernel_counts[
            origin
        ] > 1

    return sorted(step.covers, key=key)


def _abridge(covers: Sequence[Origin]) -> str:
    """The nodes whose names do not fit are summarised as a count for each operator."""
    named: list[str] = []
    for origin in map(str, covers):
        if named and len(", ".join([*named, origin])) > _MAX_NAMES_WIDTH:
            break
        named.append(origin)
    others = Counter(origin.operator for origin in covers[len(named) :])
    counted = (name if count == 1 else f"{count} {name}" for name, count in others.items())
    return ", ".join([*named, *counted])

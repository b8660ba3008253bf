"""`tensorkiln devices`: list where programs can run."""

from __future__ import annotations

from tensorkiln.backends.cpu.target import chosen_target, with_cpu_name
from tensorkiln.cli.terminal import echo, echo_table
from tensorkiln.errors import UnsupportedError
from tensorkiln.runtime.threads import usable_cores
from tensorkiln.tensor.devices import HOST, DeviceInfo


def devices() -> None:
    """List the devices that --backend can name, and say what the others need."""
    from tensorkiln.backends.gpu.drivers import KINDS, find_gpu, gpu_names  # slow to import

    rows: list[tuple[object, ...]] = [
        (HOST, with_cpu_name(chosen_target()), "", usable_cores(), "yes", "")
    ]
    errors = []
    for kind in KINDS:
        try:
            names = gpu_names(kind)
        except UnsupportedError as error:
            names = []
            errors.append(error)
        for name in names:
            try:
                rows.append(_row(find_gpu(name).info))
            except UnsupportedError as error:
                errors.append(error)
    echo_table(("device", "model", "memory", "units", "float64", "driver"), rows)
    for reason in errors:
        echo(f"\n{reason}")


def _row(info: DeviceInfo) -> tuple[object, ...]:
    memory = f"{info.memory_bytes / 2**30:.1f} GiB"
    float64 = "yes" if info.has_float64 else "no"
    return info.name, info.model, memory, info.compute_units, float64, info.driver

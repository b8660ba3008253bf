"""How many threads this process can keep busy, and starting one when memory may be short."""

from __future__ import annotations

import _thread
import math
import os
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from queue import SimpleQueue

from tensorkiln.errors import LimitError
from tensorkiln.runtime.storage import require_memory

# A stack must not take the last of the memory: glibc aborts if it cannot allocate thread-locals.
_HEADROOM = 2**25  # bytes


def start_thread(work: Callable[[], None]) -> bool:
    """Start a daemon thread. Returns False if the system cannot.

    `threading.Thread.start` hangs if the new thread runs out of memory before its first line, and
    an interrupt can leave its locks held. This takes no lock.
    """
    started: SimpleQueue[object] = SimpleQueue()

    def main() -> None:
        started.put(True)
        work()

    died = weakref.ref(main, started.put)  # a thread that ends drops its function
    try:
        require_memory(_HEADROOM)
        _thread.start_new_thread(main, ())
    except (LimitError, MemoryError, RuntimeError):
        return False
    del main
    return started.get() is not died


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that this process may run on, or its container's quota if that is less."""
    return max(1, math.floor(_capacity(root)))


def useful_threads(wanted: int | None) -> int:
    """By default, one for each usable core. Threads beyond the cores would only take turns."""
    return min(wanted, math.ceil(_capacity(Path("/")))) if wanted else usable_cores()


def _capacity(root: Path) -> float:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([allowed or 1, *_quotas(root)])


def _quotas(root: Path) -> Iterator[float]:
    """The limits, in cores, of this process's control group and all above it, in cgroup 1 or 2."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / controllers / it for it in (group, *group.parents)):
            names = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
            fields = " ".join(_text(folder / name) for name in names).split()
            if len(fields) == 2 and fields[0].isdecimal():
                yield int(fields[0]) / int(fields[1])


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""

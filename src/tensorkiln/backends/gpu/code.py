"""A program compiled for a GPU, as plain data."""

from __future__ import annotations

from typing import NamedTuple

from tensorkiln.backends.gpu.commands import Action
from tensorkiln.graph import Origin
from tensorkiln.runtime.executable import Executable
from tensorkiln.runtime.explanation import Step

# A device's memory has no addresses that the host could add to. So an address in a register is
# the number of the register that its block was given to, above this many bits of offset.
OFFSET_BITS = 48


class Part(NamedTuple):
    """A command, whose groups, reach, buffers and sizes are the next arguments of its CALL."""

    action: Action
    buffers: int
    sizes: int


class DeviceCode(NamedTuple):
    """`parts` has the commands for each name in the executable's `kernels`."""

    executable: Executable
    parts: dict[str, tuple[Part, ...]]
    source: str
    lookups: tuple[Origin, ...]
    steps: tuple[Step, ...]

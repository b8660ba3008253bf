"""This machine: detecting its processor's features, and linking object code into the process.

LLVM can do both anywhere, but importing it would be a third of a cached program's start. So on
x86-64 Linux, `cpuid` and `elf` replace it.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from typing import Protocol

IS_X86_LINUX = sys.platform == "linux" and os.uname().machine == "x86_64" and sys.maxsize > 2**32


class Library(Protocol):
    """Linked code, which is freed with this object. It maps function names to addresses."""

    def __getitem__(self, name: str) -> int: ...


def link(code: bytes, names: Iterable[str]) -> Library:
    """An undefined symbol is an error now, rather than a crash when it is called."""
    if IS_X86_LINUX:
        from tensorkiln.backends.cpu.system.elf import ElfLibrary

        return ElfLibrary(code)
    from tensorkiln.backends.cpu.system.toolchain import JitLibrary

    return JitLibrary(code, names)

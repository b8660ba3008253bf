"""The processor that code is made for."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from functools import cache

from tensorkiln.backends.cpu.system import IS_X86_LINUX
from tensorkiln.errors import OptionError, UnsupportedError

CACHE_LINE = 64  # bytes


@dataclass(frozen=True)
class Target:
    """Code is tuned for `cpu`, but uses only the baseline instructions and `features`."""

    triple: str
    cpu: str
    features: frozenset[str] = frozenset()

    def __str__(self) -> str:
        family = "" if self.is_x86 else " AArch64"
        return f"{self.named().cpu}{family}, {self.vector_bytes * 8}-bit vectors"

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def has_avx512(self) -> bool:
        return {"avx512f", "avx512bw", "avx512dq", "avx512vl"} <= self.features

    @property
    def has_bf16(self) -> bool:
        return "avx512bf16" in self.features

    @property
    def vector_bytes(self) -> int:
        if self.has_avx512:
            return 64
        return 32 if "avx" in self.features else 16

    @property
    def lanes(self) -> int:
        """The float32 elements of one vector register."""
        return self.vector_bytes // 4

    @property
    def registers(self) -> int:
        return 16 if self.is_x86 and not self.has_avx512 else 32

    @property
    def cache_bytes(self) -> int:
        """The second-level cache that such a core usually has."""
        return 2**20 if self.has_avx512 else 2**19

    def named(self) -> Target:
        """This machine's processor gets its name only when that is needed, since it takes LLVM."""
        if self.cpu:
            return self
        from tensorkiln.backends.cpu.system import llvm_features

        return Target(self.triple, llvm_features.host_name(), self.features)

    def runs_here(self) -> bool:
        return self.triple == host().triple and self.features <= host().features


@cache
def host() -> Target:
    if IS_X86_LINUX:
        from tensorkiln.backends.cpu.system import cpuid

        return Target("x86_64-unknown-linux-gnu", "", cpuid.present_features())
    from tensorkiln.backends.cpu.system import llvm_features

    if not (triple := llvm_features.host_triple()).startswith(("x86_64", "aarch64", "arm64")):
        raise UnsupportedError(f"the cpu back end needs x86-64 or AArch64, not {triple}")
    return Target(triple, "", llvm_features.host_features())


def chosen_target(name: str | None = None) -> Target:
    """The processor that is named. Else this one, or the lesser one that `TENSORKILN_CPU` names."""
    if name is not None:
        return _named(name, f"cpu={name!r}")
    name = os.environ.get("TENSORKILN_CPU", "").strip()
    if not name:
        return host()
    target = _named(name, f"TENSORKILN_CPU={name!r}")
    if not target.runs_here():
        lacking = ", ".join(sorted(target.features - host().features)) or target.triple
        raise OptionError(f"TENSORKILN_CPU={name} needs what this processor lacks: {lacking}")
    return target


def _named(name: str, option: str) -> Target:
    """The target of that name, on this operating system. All AArch64 ones get the same code."""
    from tensorkiln.backends.cpu.system import llvm_features

    if not re.fullmatch(r"[\w.-]+", name, re.ASCII):
        raise OptionError(f"{option} is not the name of a processor")
    system = host().triple.partition("-")[2]
    if name in ("aarch64", "arm64"):
        return Target(f"aarch64-{system}" if host().is_x86 else host().triple, "generic")
    if "sse2" not in (features := llvm_features.features_of(name)):
        raise OptionError(f"{option} is neither aarch64 nor an x86-64 processor that LLVM knows")
    return Target(f"x86_64-{system}", name, features)

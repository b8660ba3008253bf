"""Choosing a target: this machine's processor, or one that is named."""

from __future__ import annotations

import dataclasses
import os
import re
from functools import cache

from tensorkiln.backends.cpu.system import IS_X86_LINUX
from tensorkiln.errors import OptionError, UnsupportedError
from tensorkiln.runtime.target import Target

CACHE_LINE = 64  # bytes


@cache
def host_target() -> Target:
    if IS_X86_LINUX:
        from tensorkiln.backends.cpu.system import cpuid

        return Target("x86_64-unknown-linux-gnu", "", cpuid.present_features())
    from tensorkiln.backends.cpu.system import llvm_features

    if not (triple := llvm_features.host_triple()).startswith(("x86_64", "aarch64", "arm64")):
        raise UnsupportedError(f"the cpu back end needs x86-64 or AArch64, not {triple}")
    return Target(triple, "", llvm_features.host_features())


def runs_here(target: Target) -> bool:
    return target.triple == host_target().triple and target.features <= host_target().features


def with_cpu_name(target: Target) -> Target:
    """This machine's processor is named only on demand, because that imports LLVM."""
    if target.cpu:
        return target
    from tensorkiln.backends.cpu.system import llvm_features

    return dataclasses.replace(target, cpu=llvm_features.host_name())


def chosen_target(name: str | None = None) -> Target:
    """The named processor; else the one in `TENSORKILN_CPU`, which must run here; else this one."""
    if name is not None:
        return _target_called(name, f"cpu={name!r}")
    name = os.environ.get("TENSORKILN_CPU", "").strip()
    if not name:
        return host_target()
    target = _target_called(name, f"TENSORKILN_CPU={name!r}")
    if not runs_here(target):
        lacking = ", ".join(sorted(target.features - host_target().features)) or target.triple
        raise OptionError(f"TENSORKILN_CPU={name} needs what this processor lacks: {lacking}")
    return target


def _target_called(name: str, option: str) -> Target:
    """The target of that name, on this operating system. AArch64 ones differ only in features."""
    from tensorkiln.backends.cpu.system import llvm_features

    if not re.fullmatch(r"[\w.-]+(\+dotprod)?", name, re.ASCII):
        raise OptionError(f"{option} is not the name of a processor")
    system = host_target().triple.partition("-")[2]
    architecture, *extensions = name.split("+")
    if architecture in ("aarch64", "arm64"):
        triple = f"aarch64-{system}" if host_target().is_x86 else host_target().triple
        return Target(triple, "generic", frozenset(extensions))
    if "sse2" not in (features := llvm_features.features_of(name)):
        raise OptionError(f"{option} is neither aarch64 nor an x86-64 processor that LLVM knows")
    return Target(f"x86_64-{system}", name, features)

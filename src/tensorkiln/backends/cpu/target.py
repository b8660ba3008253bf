"""The processor that code is made for."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm

from tensorkiln.errors import OptionError, UnsupportedError

CACHE_LINE = 64  # bytes

# LLVM does not tell what a named processor has, so it is shown code that could use each feature.
_PROBE = """
define <2 x double> @sse2(<2 x double> %a) {
  %r = fadd <2 x double> %a, %a
  ret <2 x double> %r
}
define <16 x float> @floats(<16 x half> %h, <16 x float> %a) {
  %wide = fpext <16 x half> %h to <16 x float>
  %sum = call <16 x float> @llvm.fmuladd(<16 x float> %wide, <16 x float> %a, <16 x float> %a)
  %r = call <16 x float> @llvm.floor(<16 x float> %sum)
  ret <16 x float> %r
}
define <64 x i8> @bytes(<64 x i8> %a, <64 x i8> %b) {
  %r = add <64 x i8> %a, %b
  ret <64 x i8> %r
}
define <16 x bfloat> @brain(<16 x float> %a) {
  %r = fptrunc <16 x float> %a to <16 x bfloat>
  ret <16 x bfloat> %r
}
define i32 @dot(<64 x i8> %a, <64 x i8> %b) {
  %left = zext <64 x i8> %a to <64 x i32>
  %right = sext <64 x i8> %b to <64 x i32>
  %products = mul <64 x i32> %left, %right
  %r = call i32 @llvm.vector.reduce.add(<64 x i32> %products)
  ret i32 %r
}
"""
_SIGNS = {
    "sse2": "addpd",
    "sse4.1": "roundps",
    "avx": "ymm",
    "avx2": "vpaddb.*[yz]mm",
    "fma": r"vfmadd\d",
    "f16c": "vcvtph2ps",
    "avxvnni": "{vex}.*vpdpbusd",
    **dict.fromkeys(["avx512f", "avx512bw", "avx512dq", "avx512vl"], "vpaddb.*zmm"),
    "avx512vnni": "vpdpbusd.*zmm",
    "avx512bf16": "vcvtneps2bf16.*zmm",
}


@dataclass(frozen=True)
class Target:
    """Code is tuned for `cpu`, but uses only the baseline instructions and `features`."""

    triple: str
    cpu: str
    features: frozenset[str] = frozenset()

    def __str__(self) -> str:
        return f"{self.cpu}, {self.vector_bytes * 8}-bit vectors"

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
        return 64 if self.has_avx512 else 32 if "avx" in self.features else 16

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

    def machine(self) -> llvm.TargetMachine:
        _initialise()
        flags = ",".join(f"+{name}" for name in sorted(self.features))
        baseline = "x86-64" if self.is_x86 else "generic"
        family = llvm.Target.from_triple(self.triple)
        return family.create_target_machine(baseline, flags, reloc="pic", codemodel="small")

    def runs_here(self) -> bool:
        return self.triple == host().triple and self.features <= host().features


@cache
def host() -> Target:
    _initialise()
    triple, present = llvm.get_process_triple(), llvm.get_host_cpu_features()
    if not triple.startswith(("x86_64", "aarch64", "arm64")):
        raise UnsupportedError(f"the cpu back end needs x86-64 or AArch64, not {triple}")
    features = frozenset(name for name in _SIGNS if present.get(name))
    return Target(triple, llvm.get_host_cpu_name(), features)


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
    """Its operating system is this one. All AArch64 processors get the same code."""
    if not re.fullmatch(r"[\w.-]+", name, re.ASCII):
        raise OptionError(f"{option} is not the name of a processor")
    system = host().triple.partition("-")[2]
    if name in ("aarch64", "arm64"):
        return Target(f"aarch64-{system}" if host().is_x86 else host().triple, "generic")
    if "sse2" not in (features := _features_of(name)):
        raise OptionError(f"{option} is neither aarch64 nor an x86-64 processor that LLVM knows")
    return Target(f"x86_64-{system}", name, features)


@cache
def _features_of(name: str) -> frozenset[str]:
    """Asks for 32-bit code, because for 64-bit code an unknown name ends the process."""
    family = llvm.Target.from_triple("i686-unknown-linux")
    machine = family.create_target_machine(name, codemodel="small")
    with llvm.create_context() as context, llvm.parse_assembly(_PROBE, context) as module:
        assembly = machine.emit_assembly(module)
    return frozenset(it for it, sign in _SIGNS.items() if re.search(sign, assembly))


@cache
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()

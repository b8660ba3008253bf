"""Processors' names and features, according to LLVM."""

from __future__ import annotations

import re
from functools import cache

import llvmlite.binding as llvm

from tensorkiln.backends.cpu.system.toolchain import llvm_target, using_llvm, with_parsed

# llvmlite cannot list a named processor's features. So this code, which could use each of them, is
# compiled for it, and the assembly is searched for their instructions.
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
_INSTRUCTIONS = {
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


@using_llvm()
def host_triple() -> str:
    return str(llvm.get_process_triple())


@using_llvm()
def host_name() -> str:
    return str(llvm.get_host_cpu_name())


@using_llvm()
def host_features() -> frozenset[str]:
    present = llvm.get_host_cpu_features()
    return frozenset(name for name in (*_INSTRUCTIONS, "dotprod") if present.get(name))


@cache
def features_of(name: str) -> frozenset[str]:
    """Compiles 32-bit code, because for 64-bit code LLVM aborts on an unknown name."""
    assembly = with_parsed(
        _PROBE,
        lambda: llvm_target("i686-unknown-linux").create_target_machine(name, codemodel="small"),
        llvm.TargetMachine.emit_assembly,
    )
    return frozenset(it for it, pattern in _INSTRUCTIONS.items() if re.search(pattern, assembly))

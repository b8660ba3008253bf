"""Atomic operations and spin waits."""

from __future__ import annotations

from dataclasses import dataclass

from tensorkiln.backends.cpu.llvm.builder import Function, Operand, Val
from tensorkiln.backends.cpu.llvm.types import I1, I32, I64, Type


@dataclass(frozen=True)
class Atomic:
    """An int64 in memory, with acquire and release ordering."""

    address: Val

    def get(self) -> Val:
        return self.address.function.effect(
            I64, f"load atomic i64, {self.address} acquire, align 8"
        )

    def set(self, value: Operand) -> None:
        f = self.address.function
        f.do(f"store atomic {f.integer(value)}, {self.address} release, align 8")

    def subtract(self, value: Val) -> None:
        self.address.function.effect(I64, f"atomicrmw sub {self.address}, {value} acq_rel")

    def compare_exchange(self, old: Operand, new: Operand) -> Val:
        """Store `new` if the word is `old`. Returns whether it was."""
        f = self.address.function
        text = f"cmpxchg {self.address}, {f.integer(old)}, {f.integer(new)} acq_rel acquire"
        return f.effect(I1, f"extractvalue {f.effect(Type('{i64, i1}'), text)}, 1")


def relax(f: Function) -> None:
    """Pause for some tens of cycles, inside a spin loop."""
    if f.target.is_x86:
        f.invoke("llvm.x86.sse2.pause")
    else:
        f.invoke("llvm.aarch64.isb", f.constant(I32, 15))


def yield_core(f: Function) -> None:
    """Let another thread run on this core, if one is waiting."""
    f.call("SwitchToThread" if "windows" in f.target.triple else "sched_yield", I32)

"""LLVM: from IR to object code, and from object code to addresses in this process."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING

import llvmlite.binding as llvm

from tensorkiln.backends.cpu.target import Target, host

if TYPE_CHECKING:
    from tensorkiln.backends.cpu.llvm import Module

# Every call into LLVM holds this lock, and a child must not inherit it from another thread.
_LOCK = llvm.ffi.lib._lock._lock
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_LOCK._at_fork_reinit
    )


@cache
def family_of(triple: str) -> llvm.Target:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple)


def _machine(target: Target) -> llvm.TargetMachine:
    flags = ",".join(f"+{name}" for name in sorted(target.features))
    family = family_of(target.triple)
    baseline = "x86-64" if target.is_x86 else "generic"
    return family.create_target_machine(baseline, flags, reloc="pic", codemodel="small")


def object_code(module: Module) -> bytes:
    machine = _machine(module.target)
    with _optimised(module, machine) as parsed:
        return bytes(machine.emit_object(parsed))


def assembly(module: Module) -> str:
    machine = _machine(module.target)
    with _optimised(module, machine) as parsed:
        return str(machine.emit_assembly(parsed))


def optimised_ir(module: Module) -> str:
    with _optimised(module, _machine(module.target)) as parsed:
        return str(parsed)


@contextmanager
def _optimised(module: Module, machine: llvm.TargetMachine) -> Iterator[llvm.ModuleRef]:
    with llvm.create_context() as context, llvm.parse_assembly(str(module), context) as parsed:
        parsed.data_layout = str(machine.target_data)
        parsed.verify()
        tuning = llvm.create_pipeline_tuning_options()
        with llvm.create_new_module_pass_manager() as passes:
            passes.add_sroa_pass()
            passes.add_instruction_combine_pass()
            passes.add_simplify_cfg_pass()
            with llvm.create_pass_builder(machine, tuning) as builder:
                passes.run(parsed, builder)
        yield parsed


class JitLibrary:
    def __init__(self, code: bytes, names: Iterable[str]) -> None:
        self._engine = llvm.create_lljit_compiler(_machine(host()))
        builder = llvm.JITLibraryBuilder().add_current_process().add_object_img(code)
        for name in names:
            builder.export_symbol(name)
        self._tracker = builder.link(self._engine, "kernels")
        self._tracker.detach()  # the engine frees everything, and must outlive what it tracks

    def __getitem__(self, name: str) -> int:
        return int(self._tracker[name])

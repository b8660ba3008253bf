"""From IR to object code, and from object code to addresses in this process."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

import llvmlite.binding as llvm

from tensorkiln.backends.cpu.target import host

if TYPE_CHECKING:
    from tensorkiln.backends.cpu.llvm import Module

# Every call into LLVM holds this lock, and a child must not inherit it from another thread.
_LOCK = llvm.ffi.lib._lock._lock
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_LOCK._at_fork_reinit
    )


def object_code(module: Module) -> bytes:
    machine = module.target.machine()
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
        return bytes(machine.emit_object(parsed))


class Library:
    """Linked code, which is freed with this object. A missing symbol is an error here."""

    def __init__(self, objects: Iterable[bytes], names: Iterable[str]) -> None:
        self._engine = llvm.create_lljit_compiler(host().machine())
        builder = llvm.JITLibraryBuilder().add_current_process()
        for code in objects:
            builder.add_object_img(code)
        for name in names:
            builder.export_symbol(name)
        self._tracker = builder.link(self._engine, "kernels")
        self._tracker.detach()  # the engine frees everything, and must outlive what it tracks

    def __getitem__(self, name: str) -> int:
        return int(self._tracker[name])

    def keep_forever(self) -> None:
        self._engine.detach()

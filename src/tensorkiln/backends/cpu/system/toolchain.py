"""LLVM: from IR to object code, and from object code to addresses in this process."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import TYPE_CHECKING, TypeAlias, TypeVar

import llvmlite.binding as llvm

from tensorkiln.backends.cpu.target import host_target
from tensorkiln.runtime.storage import require_room
from tensorkiln.runtime.target import Target

if TYPE_CHECKING:
    from tensorkiln.backends.cpu.llvm import Module

Result = TypeVar("Result")
Emit: TypeAlias = Callable[[llvm.TargetMachine, llvm.ModuleRef], Result]

_LEAST_ROOM, _ROOM_PER_CHARACTER = 2**23, 32  # bytes; two or three times what LLVM takes
_THREAD_HEAP = 2**27  # without room to reserve this, glibc spends a page on each small allocation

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
    return _optimised(module, lambda machine, parsed: bytes(machine.emit_object(parsed)))


def assembly(module: Module) -> str:
    return _optimised(module, lambda machine, parsed: str(machine.emit_assembly(parsed)))


def optimised_ir(module: Module) -> str:
    return _optimised(module, lambda machine, parsed: str(parsed))


def _optimised(module: Module, emit: Emit[Result]) -> Result:
    def optimise_and_emit(machine: llvm.TargetMachine, parsed: llvm.ModuleRef) -> Result:
        parsed.data_layout = str(machine.target_data)
        parsed.verify()
        with (
            llvm.create_pipeline_tuning_options() as tuning,
            llvm.create_new_module_pass_manager() as passes,
        ):
            passes.add_sroa_pass()
            passes.add_instruction_combine_pass()
            passes.add_simplify_cfg_pass()
            with llvm.create_pass_builder(machine, tuning) as builder:
                passes.run(parsed, builder)
        return emit(machine, parsed)

    return with_parsed(str(module), partial(_machine, module.target), optimise_and_emit)


def with_parsed(
    text: str, new_machine: Callable[[], llvm.TargetMachine], emit: Emit[Result]
) -> Result:
    """Parse IR, give it to `emit` with a target machine, and free both."""
    is_main = threading.get_ident() == threading.main_thread().ident
    require_room(_LEAST_ROOM + _ROOM_PER_CHARACTER * len(text) + (0 if is_main else _THREAD_HEAP))
    context = None
    try:
        with new_machine() as machine:
            context = llvm.create_context()
            with llvm.parse_assembly(text, context) as parsed:
                result = emit(machine, parsed)
        context.close()
        return result
    except BaseException:
        # An interrupt may have come while llvmlite held its lock, or before `with` had the module.
        # That module is freed later, and would be freed twice if its context were freed too.
        while _LOCK._is_owned():
            _LOCK.release()
        if context is not None:
            context.detach()
        raise


class JitLibrary:
    def __init__(self, code: bytes, names: Iterable[str]) -> None:
        self._engine = llvm.create_lljit_compiler(_machine(host_target()))
        builder = llvm.JITLibraryBuilder().add_current_process().add_object_img(code)
        for name in names:
            builder.export_symbol(name)
        self._tracker = builder.link(self._engine, "kernels")
        self._tracker.detach()  # the engine frees everything, and must outlive what it tracks

    def __getitem__(self, name: str) -> int:
        return int(self._tracker[name])

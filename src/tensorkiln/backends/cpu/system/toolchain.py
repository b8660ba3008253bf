"""LLVM: from IR to object code, and from object code to addresses in this process."""

from __future__ import annotations

import ctypes
import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, partial
from queue import SimpleQueue
from types import FrameType
from typing import TYPE_CHECKING, TypeAlias, TypeVar

import llvmlite
import llvmlite.binding as llvm
import xxhash
from llvmlite.binding import ffi

from tensorkiln.backends.cpu.system.archives import archive, members
from tensorkiln.errors import LimitError
from tensorkiln.garbage import no_collections
from tensorkiln.runtime.storage import require_memory
from tensorkiln.runtime.target import Target
from tensorkiln.runtime.threads import start_thread, usable_cores
from tensorkiln.version import VERSION

if TYPE_CHECKING:
    from tensorkiln.backends.cpu.llvm import Module

Result = TypeVar("Result")
Emit: TypeAlias = Callable[[llvm.TargetMachine, llvm.ModuleRef], Result]

# LLVM aborts when memory runs out, so two or three times its need is checked for first.
_MIN_MEMORY, _MEMORY_PER_CHARACTER = 2**23, 32  # bytes
_THREAD_HEAP = 2**27  # unless it can reserve this, glibc spends a page on each small allocation

_CHARACTERS_PER_THREAD = 20_000  # about 20 ms of compiling
_MAX_THREADS = 8

_INTERRUPTS = [it for it in signal.Signals if it.name in ("SIGINT", "SIGALRM")]

_lock = threading.RLock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _lock.acquire(),
        after_in_parent=lambda: _lock.release(),
        after_in_child=_renew_lock,
    )


@contextmanager
def using_llvm() -> Iterator[None]:
    """Surrounds every use of llvmlite, so that its internal lock is never left held.

    A fork would copy that lock held if another thread were in LLVM, so forks wait. And llvmlite
    takes and releases it in Python code, which an interrupt could cut short, so those wait too.
    """
    signals = _INTERRUPTS if _is_main_thread() else []  # handlers run only there
    handlers = {int(it): handler for it in signals if callable(handler := signal.getsignal(it))}
    pending: list[tuple[int, FrameType | None]] = []
    is_deferring = True

    def defer(number: int, frame: FrameType | None) -> None:
        if is_deferring:
            pending.append((number, frame))
        else:  # another signal has interrupted the restoring of the handlers
            handlers[number](number, frame)

    with _lock:
        try:
            for number in handlers:
                signal.signal(number, defer)
            yield
        finally:
            is_deferring = False
            for number, handler in handlers.items():
                signal.signal(number, handler)
            for number, frame in pending:
                handlers[number](number, frame)


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


@cache
def llvm_target(triple: str) -> llvm.Target:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple)


def _machine(target: Target) -> llvm.TargetMachine:
    flags = ",".join(f"+{name}" for name in sorted(target.features))
    backend = llvm_target(target.triple)
    baseline = "x86-64" if target.is_x86 else "generic"
    # Kernels come already scheduled and unrolled, so a higher level only takes longer.
    return backend.create_target_machine(baseline, flags, opt=1, reloc="pic", codemodel="small")


def object_code(module: Module, earlier: Iterable[bytes] = ()) -> bytes:
    """An archive. A function that one of the `earlier` archives holds is not compiled again."""
    maker = ascii((VERSION, llvmlite.__version__, sorted(module.target.features)))
    units = {xxhash.xxh3_128_digest((maker + it).encode()): it for it in module.units()}
    files: dict[bytes, bytes] = {}
    for code in earlier if units else ():
        files |= {key: file for key, file in members(code).items() if key in units}
        if len(files) == len(units):
            break
    files |= _compiled({key: it for key, it in units.items() if key not in files}, module.target)
    return archive({key: files[key] for key in units})


def _compiled(units: Mapping[bytes, str], target: Target) -> dict[bytes, bytes]:
    """An object file for each of these modules. Much code is shared out among the cores."""
    pending = iter(sorted(units.items(), key=lambda unit: -len(unit[1])))
    compiled: dict[bytes, bytes] = {}
    outcomes: SimpleQueue[BaseException | None] = SimpleQueue()

    def work() -> None:
        try:
            with _machine(target) as machine:
                for key, text in pending:
                    compiled[key] = _with_parsed(text, machine, _object_file)
            outcomes.put(None)
        except BaseException as error:
            outcomes.put(error)

    wanted = min(sum(map(len, units.values())) // _CHARACTERS_PER_THREAD, len(units), _MAX_THREADS)
    with using_llvm(), no_collections():  # freeing a `JitLibrary` on a helper would deadlock
        require_memory(_MIN_MEMORY)
        llvm_target(target.triple)
        helpers = 0
        with suppress(LimitError):
            for count in range(1, min(wanted, usable_cores()) if wanted > 1 else 1):
                require_memory(2 * count * _THREAD_HEAP)
                helpers += start_thread(work)
        work()
        errors = [outcomes.get() for _ in range(1 + helpers)]
    for error in filter(None, errors):
        raise error
    return compiled


def assembly(module: Module) -> str:
    return _listing(module, lambda machine, parsed: str(machine.emit_assembly(parsed)))


def optimised_ir(module: Module) -> str:
    return _listing(module, lambda machine, parsed: str(parsed))


def _listing(module: Module, emit: Emit[str]) -> str:
    def optimise_and_emit(machine: llvm.TargetMachine, parsed: llvm.ModuleRef) -> str:
        _optimise(machine, parsed)
        return emit(machine, parsed)

    return with_parsed(str(module), partial(_machine, module.target), optimise_and_emit)


def _optimise(machine: llvm.TargetMachine, parsed: llvm.ModuleRef) -> None:
    with machine.target_data as layout:
        parsed.data_layout = str(layout)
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


def _object_file(machine: llvm.TargetMachine, parsed: llvm.ModuleRef) -> bytes:
    """Like `emit_object`, but outside llvmlite's one lock: two contexts share nothing."""
    _optimise(machine, parsed)
    with ffi.OutputString() as message:
        buffer = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn(machine, parsed, 1, message)
        if not buffer:
            raise RuntimeError(str(message))
    try:
        start, nbytes = ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer)
        return ctypes.string_at(start, nbytes)
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)


@using_llvm()
def with_parsed(
    text: str, new_machine: Callable[[], llvm.TargetMachine], emit: Emit[Result]
) -> Result:
    """Parse IR, give it to `emit` with a target machine, and free both."""
    require_memory(_MIN_MEMORY)
    with new_machine() as machine:
        return _with_parsed(text, machine, emit)


def _with_parsed(text: str, machine: llvm.TargetMachine, emit: Emit[Result]) -> Result:
    heap = 0 if _is_main_thread() else _THREAD_HEAP
    require_memory(_MIN_MEMORY + _MEMORY_PER_CHARACTER * len(text) + heap)
    context = llvm.create_context()
    try:
        with llvm.parse_assembly(text, context) as parsed:
            result = emit(machine, parsed)
    except BaseException:
        context.detach()  # a module that `with` never got is freed later, and must not be twice
        raise
    context.close()
    return result


class JitLibrary:
    """Object code linked by LLVM's ORC JIT."""

    @using_llvm()
    def __init__(self, code: bytes, names: Iterable[str]) -> None:
        engine = llvm.create_lljit_compiler(_machine(Target(llvm.get_process_triple(), "")))
        weakref.finalize(self, using_llvm()(engine.close)).atexit = False
        builder = llvm.JITLibraryBuilder().add_current_process()
        for member in members(code).values():
            builder.add_object_img(member)
        for name in names:
            builder.export_symbol(name)
        self._tracker = builder.link(engine, "kernels")
        self._tracker.detach()  # the engine frees everything, and must outlive what it tracks

    def __getitem__(self, name: str) -> int:
        return int(self._tracker[name])

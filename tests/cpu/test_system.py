import numpy as np
import pytest
from native import check, random

from tensorkiln.backends.cpu import system
from tensorkiln.backends.cpu.llvm import I64, Function, Module
from tensorkiln.backends.cpu.system import llvm_features, toolchain
from tensorkiln.backends.cpu.target import host_target, with_cpu_name
from tensorkiln.errors import UnsupportedError
from tensorkiln.operators.elementwise import Atan

pytestmark = pytest.mark.skipif(not system.IS_X86_LINUX, reason="only LLVM serves this system")


def test_cpuid_agrees_with_llvm():
    assert host_target().features == llvm_features.host_features()


def test_llvms_linker_still_serves_other_systems(monkeypatch):
    monkeypatch.setattr(system, "IS_X86_LINUX", False)
    program = check(lambda x: Atan()(x) @ x.writer.constant(np.eye(9, dtype="f")), random((5, 9)))
    assert isinstance(program._compiled.default.runner._library, toolchain.JitLibrary)


def test_a_missing_function_is_named_before_anything_runs():
    module = Module(with_cpu_name(host_target()))
    function = Function(module, [], I64)
    function.ret(function.call("no_such_function", I64))
    module.define(function, "caller")
    with pytest.raises(UnsupportedError, match="no_such_function"):
        system.link(toolchain.object_code(module), ["caller"])

from dataclasses import replace

import pytest

from tensorkiln.backends.cpu.gemm import instructions
from tensorkiln.backends.cpu.target import chosen_target
from tensorkiln.errors import OptionError


def use_processor(name, monkeypatch):
    monkeypatch.setenv("TENSORKILN_CPU", name)
    try:
        target = chosen_target()
    except OptionError as error:
        pytest.skip(str(error))
    if name and not target.is_x86:
        pytest.skip("this is not an x86-64 processor")
    return target


@pytest.fixture(params=["", "haswell", "x86-64"], ids=["host", "haswell", "sse2"])
def cpu(request, monkeypatch):
    """Runs a test for this processor and for lesser ones."""
    return use_processor(request.param, monkeypatch)


def sdot_in_plain_code(acc, a, b):
    for shift in range(0, 32, 8):
        x, y = ((it << shift).binary("ashr", 24) for it in (a, b))
        acc += x * y
    return acc


@pytest.fixture(
    params=["", "alderlake", "skylake-avx512", "haswell", "sandybridge", "x86-64", "sdot"]
)
def byte_cpu(request, monkeypatch):
    """Runs a test for each way of multiplying bytes. Arm's rows are imitated on this processor."""
    if request.param != "sdot":
        return use_processor(request.param, monkeypatch)
    sdot = replace(instructions._SDOT, accumulate=sdot_in_plain_code, is_available=lambda _: True)
    others = [it for it in instructions.INSTRUCTIONS if it.a.bits >= 32]
    monkeypatch.setattr(instructions, "INSTRUCTIONS", [sdot, *others])
    monkeypatch.setattr(instructions, "BLOCK_INSTRUCTIONS", [sdot])
    monkeypatch.setattr(instructions, "_has_sdot", lambda _: True)
    return use_processor("", monkeypatch)

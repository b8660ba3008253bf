"""The device that the GPU tests run on, and making it pass for others."""

from functools import cache

import pytest

import tensorkiln as tk
from tensorkiln.backends.gpu.drivers import find_gpu
from tensorkiln.backends.gpu.kernels import in_dialect

ARCHITECTURES = (80, 90)


def found_gpu(name):
    """One that was asked for by name must be there, and so must NVRTC."""
    try:
        device = find_gpu(name or "opencl")
        compile_for_cuda("", 256, wide=False)
    except (tk.UnsupportedError, ImportError) as error:
        if name:
            raise
        pytest.skip(str(error))
    return device


@cache
def compile_for_cuda(source, group_size, wide):
    from tensorkiln.backends.gpu.drivers.nvrtc import compile_cuda

    for architecture in ARCHITECTURES:
        code = compile_cuda(in_dialect(source, "cuda", group_size, wide), architecture)
        assert code.startswith(b"\x7fELF")


def also_for_cuda(device):
    def compile(source, wide):
        compile_for_cuda(source, device.limits.group_size, wide)
        return type(device).compile(device, source, wide)

    return compile


def pretend(monkeypatch, name, **limits):
    """Kernels are then written as for a device that has these limits."""
    device = find_gpu(name)
    monkeypatch.setattr(device, "limits", device.limits._replace(**limits))
    return device

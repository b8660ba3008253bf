"""Tensors as users get them: able to find the back ends' devices."""

from __future__ import annotations

from tensorkiln.tensor.dense import DenseTensor
from tensorkiln.tensor.devices import HOST, Device


class Tensor(DenseTensor):
    """A dense tensor in the layout NHWC, NCHW or NC4HW4, on the host or on a device."""

    @staticmethod
    def _find_device(name: str) -> Device | None:
        return find_device(name)


def find_device(name: str) -> Device | None:
    """None for the host."""
    if name == HOST:
        return None
    from tensorkiln.backends.gpu.drivers import find_gpu  # most processes have no use for one

    return find_gpu(name)

"""The public tensor class, which knows the back ends' devices by name."""

from __future__ import annotations

from tensorkiln.driver.inputs import find_device
from tensorkiln.tensor.dense import DenseTensor
from tensorkiln.tensor.devices import Device


class Tensor(DenseTensor):
    """A dense tensor in the layout NHWC, NCHW or NC4HW4, on the host or on a device."""

    @staticmethod
    def _find_device(name: str) -> Device | None:
        return find_device(name)

"""What the public interface asks of a runner that works in a device's memory."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from tensorkiln.runtime.cancellation import NEVER, Cancellation
from tensorkiln.tensor.devices import Device, on_host
from tensorkiln.tensor.dtypes import Array
from tensorkiln.tensor.memory import Memory


class DeviceRunner(ABC):
    device: Device

    @abstractmethod
    def run_on_device(
        self, inputs: Sequence[Memory], cancellation: Cancellation, resident: bool
    ) -> list[Memory]:
        """Inputs are on the host or on this device. If `resident`, the outputs stay on it."""

    def run(self, inputs: Sequence[Array], cancellation: Cancellation = NEVER) -> list[Array]:
        return list(map(on_host, self.run_on_device(inputs, cancellation, resident=False)))

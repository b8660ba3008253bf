"""The base class of GPU drivers: a `Device` that also compiles and launches kernels."""

from __future__ import annotations

import math
import os
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property, partial
from typing import Any, ClassVar, TypeAlias

from tensorkiln.backends.gpu.commands import LibraryProduct, Limits
from tensorkiln.backends.gpu.kernels import Dialect, header, in_dialect
from tensorkiln.errors import LimitError, UnsupportedError
from tensorkiln.runtime.text_format import format_bytes
from tensorkiln.tensor.devices import Device, DeviceArray, Place
from tensorkiln.tensor.layouts import Form

Work: TypeAlias = Callable[[], object]  # enqueues a launch; its device must be `current`
# Binds a kernel to its buffers. Each call invalidates the `Work` of the one before.
Launcher: TypeAlias = Callable[[Sequence[Place]], Work]

MAX_GROUPS = 2**22  # per launch, since some devices count work items in 32 bits


class Gpu(Device):
    dialect: ClassVar[Dialect]
    limits: Limits

    def __init__(self, number: int) -> None:
        self._number, self._process = number, os.getpid()

    @staticmethod
    @abstractmethod
    def count() -> int:
        """The number of devices. With none, raises an UnsupportedError that says what to do."""

    @abstractmethod
    def _activated(self) -> AbstractContextManager[None]:
        """Makes the device current in this thread, and translates the library's errors."""

    @abstractmethod
    def _allocate(self, nbytes: int) -> Place: ...

    @abstractmethod
    def _compile(self, source: str) -> Any: ...

    @abstractmethod
    def _launcher(self, module: Any, name: str, groups: range, numbers: Sequence[int]) -> Launcher:
        """A kernel takes the number of its first group, its buffers, and then i64s."""

    def product_launcher(self, product: LibraryProduct, shape: Sequence[int]) -> Launcher:
        """For a device whose limits say that it has a library."""
        raise NotImplementedError

    def current(self) -> AbstractContextManager[None]:
        if os.getpid() != self._process:
            raise UnsupportedError(
                f"{self.info.name} was opened before this process was forked, which its driver "
                'does not survive; start processes with multiprocessing\'s "spawn" method'
            )
        return self._activated()

    def allocate(self, nbytes: int) -> Place:
        if nbytes > self.info.memory_bytes:
            raise self._out_of_memory(f"{format_bytes(nbytes)} are needed in one piece")
        with self.current():
            return self._allocate(max(nbytes, 1))  # no driver has empty blocks

    def compile(self, source: str, wide: bool) -> Any:
        with self.current():
            return self._compile(in_dialect(source, self.dialect, self.limits.group_size, wide))

    def launcher(self, module: Any, name: str, groups: int, numbers: Sequence[int]) -> Launcher:
        if groups <= MAX_GROUPS:
            return self._launcher(module, name, range(groups), numbers)

        def launch_in_batches(places: Sequence[Place]) -> None:
            for first in range(0, groups, MAX_GROUPS):
                batch = range(first, min(first + MAX_GROUPS, groups))
                self._launcher(module, name, batch, numbers)(places)()

        return lambda places: partial(launch_in_batches, places)

    def convert(
        self, source: DeviceArray, source_form: Form, target: DeviceArray, target_form: Form
    ) -> None:
        if target.size == 0:
            return
        batch, channels, *spatial = source_form.channels_first
        numbers = [_order(source_form), _order(target_form), target.size]
        numbers += [batch, channels, math.prod(spatial), target.dtype.itemsize]
        groups = math.ceil(target.size / self.limits.group_size)
        with self.current():
            launcher = self.launcher(self._relayout, "relayout", groups, numbers)
            work = launcher([source.place, target.place])
            work()

    @cached_property
    def _relayout(self) -> Any:
        return self.compile(header("relayout"), wide=True)

    def _out_of_memory(self, cause: object) -> LimitError:
        return LimitError(
            f"{self.info.name}, which has {format_bytes(self.info.memory_bytes)}, is out of "
            f"memory ({cause}); use smaller inputs, free other tensors and programs on it, "
            "or use the cpu back end"
        )


def _order(form: Form) -> int:
    """As relayout.h numbers them."""
    return 2 if form.is_packed else int(form.has_channels_last)

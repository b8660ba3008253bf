"""What a driver must do, beyond holding tensors; and all that can be done alike for both."""

from __future__ import annotations

import math
import os
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property, partial
from typing import Any, ClassVar, TypeAlias

from tensorkiln.backends.gpu.commands import LibraryProduct
from tensorkiln.backends.gpu.kernels.headers import Dialect, header, in_dialect
from tensorkiln.backends.gpu.limits import Limits
from tensorkiln.errors import LimitError, UnsupportedError
from tensorkiln.runtime.text_format import format_bytes
from tensorkiln.tensor.devices import Device, DeviceArray, Place
from tensorkiln.tensor.layouts import Form

Work: TypeAlias = Callable[[], object]  # queues something, while its device is `current`
# Binds a kernel to its buffers. Each call voids the work that it gave last.
Launcher: TypeAlias = Callable[[Sequence[Place]], Work]

MOST_GROUPS = 2**22  # in one launch: 32 bits then count its work items, as some devices require


class Gpu(Device):
    dialect: ClassVar[Dialect]
    limits: Limits

    def __init__(self, number: int) -> None:
        self._number, self._process = number, os.getpid()

    @staticmethod
    @abstractmethod
    def count() -> int:
        """Raises UnsupportedError, which says what to do, rather than give 0."""

    @abstractmethod
    def _activated(self) -> AbstractContextManager[None]:
        """Makes the device this thread's, and turns the library's errors into tensorkiln's."""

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
        if groups <= MOST_GROUPS:
            return self._launcher(module, name, range(groups), numbers)

        def launch_in_turns(places: Sequence[Place]) -> None:
            for first in range(0, groups, MOST_GROUPS):
                turn = range(first, min(first + MOST_GROUPS, groups))
                self._launcher(module, name, turn, numbers)(places)()

        return lambda places: partial(launch_in_turns, places)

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
            f"memory ({cause}); use smaller inputs, let go of other tensors and programs on it, "
            "or use the cpu back end"
        )


def _order(form: Form) -> int:
    """As relayout.h numbers them."""
    return 2 if form.is_packed else int(form.has_channels_last)

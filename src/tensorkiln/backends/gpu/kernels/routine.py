"""The builder of kernels' source, which also collects each kernel's parameters."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from tensorkiln.backends.gpu.commands import FAULT, Command, Limits
from tensorkiln.graph import Origin, Size, sizes
from tensorkiln.schedule.buffers import Buffer

_SIZE_BYTES, _BUFFER_BYTES = 8, 16  # as parameters, at most


class UnsupportedKernel(Exception):
    """The device cannot run a kernel. The message says what it lacks."""


class Module:
    """The kernels of one program. Those with the same text share a function."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.lookups: list[Origin] = []  # a fault reports its position here, counting from 1
        self._names: dict[str, str] = {}

    def define(self, text: str) -> str:
        return self._names.setdefault(text, f"kernel{len(self._names)}")

    @property
    def source(self) -> str:
        return "\n".join(f"KERNEL {name}{text}" for text, name in self._names.items())


class Routine:
    """One kernel. Sizes and buffers are numbered as they are used, so equal layers share code.

    No name from a model gets into the source. `group` and `item` are the work item's ids.
    """

    def __init__(self, module: Module) -> None:
        self.module, self.group_size = module, module.limits.group_size
        self._lines: list[str] = []
        self._depth = 1
        self._numbers: dict[str, Iterator[int]] = defaultdict(itertools.count)
        self._shared: dict[str, str] = {}
        self._buffers: dict[Buffer, str] = {}
        self._sizes: dict[Size, str] = {}
        self._reaches: set[Size] = set()

    # Statements

    def write(self, line: str) -> None:
        self._lines.append("  " * self._depth + line)

    def name(self, stem: str) -> str:
        return f"{stem}{next(self._numbers[stem])}"

    def let(self, type: str, expression: str, stem: str = "v") -> str:
        name = self.name(stem)
        self.write(f"{type} {name} = {expression};")
        return name

    @contextmanager
    def block(self, heading: str) -> Iterator[None]:
        self.write(f"{heading} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self.write("}")

    @contextmanager
    def loop(self, start: str | int, stop: str | int, step: str | int = 1) -> Iterator[str]:
        k = self.name("k")  # not "i": i8 and i32 are types
        with self.block(f"for (Index {k} = {start}; {k} < {stop}; {k} += {step})"):
            yield k

    def shared(self, type: str, name: str, *shape: int) -> str:
        """An array in the work-group's local memory. Asking again gives the same one."""
        self._shared[name] = f"  SHARED {type} {name}{''.join(f'[{size}]' for size in shape)};"
        return name

    # Parameters

    def elements(self, buffer: Buffer, type: str) -> str:
        return f"AT({type}, {self._buffers.setdefault(buffer, f'b{len(self._buffers)}')})"

    def parameter(self, size: Size) -> str:
        """An i64 parameter, which the host computes."""
        return self._sizes.setdefault(size, f"s{len(self._sizes)}")

    def reaches(self, magnitude: Size) -> None:
        """An Index must be able to hold this much."""
        self._reaches.add(magnitude)

    def report(self, origin: Origin, index: str, size: str) -> None:
        self.module.lookups.append(origin)
        lookup = self.parameter(len(self.module.lookups))
        self.write(f"report({self.elements(FAULT, 'i64')}, {lookup}, {index}, {size});")

    def command(self, groups: Size) -> Command:
        self.reaches(groups * self.group_size)
        name = self.module.define(self._text())
        reach = sizes.total(self._reaches)
        return Command(name, groups, reach, tuple(self._buffers), tuple(self._sizes))

    def _text(self) -> str:
        parameters = [
            "i64 first_group",
            *(f"BUFFER({name})" for name in self._buffers.values()),
            *(f"i64 {name}" for name in self._sizes.values()),
        ]
        place = "  Index group = first_group + GROUP, item = ITEM;"
        lines = [f"({', '.join(parameters)}) {{", *self._shared.values(), place, *self._lines, "}"]
        text, limits = "\n".join([*lines, ""]), self.module.limits
        nbytes = len(self._buffers) * _BUFFER_BYTES + (1 + len(self._sizes)) * _SIZE_BYTES
        if nbytes > limits.parameter_bytes:
            raise UnsupportedKernel(f"room for {len(parameters)} parameters")
        if "double" in text and not limits.has_float64:
            raise UnsupportedKernel("float64")
        return text

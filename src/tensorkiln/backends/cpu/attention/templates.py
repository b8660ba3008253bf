"""Writing a kernel once for all of a model's layers: its IR is long, and takes time to write.

A *template* is the kernel for operands whose buffers and symbolic sizes are placeholders.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from tensorkiln.backends.cpu.routine import Routine
from tensorkiln.graph import Size, Symbol, TensorType, sizes
from tensorkiln.runtime.assembler import Launch
from tensorkiln.schedule.buffers import Buffer
from tensorkiln.schedule.kernels import Heads, Strided
from tensorkiln.tensor.dtypes import DType

_BUFFERS = [Buffer(TensorType(DType.uint8, ())) for _ in Heads._fields]


def write_once(routine: Routine, heads: Heads, write: Callable[[Routine, Heads], Launch]) -> Launch:
    values: dict[Symbol, Size] = {}
    buffers: dict[Buffer, Buffer] = {}

    def placeholder(size: Size) -> Symbol:
        symbol = Symbol(f"#size{len(values)}", 2**62, signed=sizes.bounds(size)[0] < 0)
        values[symbol] = size
        return symbol

    def generic(item: Any) -> Any:
        if not isinstance(item, Strided):
            return placeholder(item) if isinstance(item, sizes.Expr) else item
        buffer = _BUFFERS[len(buffers)]
        buffers[buffer] = item.buffer
        # The start is never built in, as the layers' caches may be slices of one tensor.
        start, strides = placeholder(item.start), tuple(map(generic, item.strides))
        return Strided(buffer, item.dtype, start, strides)

    templates, key = routine.f.module.templates, (write, Heads(*map(generic, heads)))
    if key not in templates:
        templates[key] = write(routine, key[1])
    launch: Launch = templates[key]
    arguments = tuple(
        buffers[it] if isinstance(it, Buffer) else sizes.substitute(it, values)
        for it in launch.arguments
    )
    tasks, work = (sizes.substitute(it, values) for it in (launch.tasks, launch.work))
    return dataclasses.replace(launch, arguments=arguments, tasks=tasks, work=work)

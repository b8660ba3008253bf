"""What a device is told to do for one of a schedule's kernels."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from tensorkiln.graph import Size, TensorType
from tensorkiln.schedule.buffers import Buffer
from tensorkiln.tensor.dtypes import DType

if TYPE_CHECKING:
    from tensorkiln.backends.gpu.fallback import CpuKernel

# Memory that a run has besides the schedule's.
SCRATCH = Buffer(TensorType(DType.uint8, ()))  # between the commands of one kernel
FAULT = Buffer(TensorType(DType.int64, (3,)))  # which lookup failed, its index, and the size


class LibraryProduct(NamedTuple):
    """Its buffers are dense matrices: left, right and result. Its sizes: rows, depth, columns."""

    dtype: DType
    is_right_transposed: bool


Action: TypeAlias = "str | LibraryProduct | CpuKernel"  # a string names a kernel in the source


class Command(NamedTuple):
    """It is left out of a run in which it has no `groups`. No index in it exceeds `reach`."""

    action: Action
    groups: Size
    reach: Size
    buffers: tuple[Buffer, ...]
    sizes: tuple[Size, ...]


class Plan(NamedTuple):
    """`work` is a guess at the operations of all the commands; `scratch` is in bytes."""

    kind: str
    commands: list[Command]
    work: Size
    scratch: Size = 0

"""A device's limits, and the commands that it runs for one kernel of a schedule."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from tensorkiln.graph import Size, TensorType
from tensorkiln.schedule.buffers import Buffer
from tensorkiln.tensor.devices import Device, Place
from tensorkiln.tensor.dtypes import DType

SMALLEST_GROUP, LARGEST_GROUP = 64, 256

# Buffers that every run has in addition to the schedule's.
SCRATCH = Buffer(TensorType(DType.uint8, ()))  # passes results between the commands of one kernel
FAULT = Buffer(TensorType(DType.int64, (3,)))  # the failed index check, the index, the size


class Limits(NamedTuple):
    """Local memory is not listed, as no kernel needs more than the 32 KiB that all have."""

    group_size: int  # work items, a power of two
    units: int  # compute units
    has_float64: bool
    has_library: bool  # for large matrix products
    parameter_bytes: int  # of one kernel


class LibraryProduct(NamedTuple):
    """A GEMM in the vendor's library.

    Its buffers are dense matrices: left, right and result. Its sizes are rows, depth and columns.
    """

    dtype: DType
    is_right_transposed: bool


# A kernel that runs on the CPU, given the device, its buffers there and its sizes.
CpuKernel: TypeAlias = Callable[[Device, Sequence[Place], Sequence[int]], None]
Action: TypeAlias = str | LibraryProduct | CpuKernel  # a string names a kernel in the source


class Command(NamedTuple):
    """One launch, skipped if it has no work-`groups`. `reach` bounds the indices it computes."""

    action: Action
    groups: Size
    reach: Size
    buffers: tuple[Buffer, ...]
    sizes: tuple[Size, ...]


class Plan(NamedTuple):
    """`work` estimates the operations of all the commands; `scratch` is in bytes."""

    kind: str
    commands: list[Command]
    work: Size
    scratch: Size = 0

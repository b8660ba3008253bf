"""Holding tensors whose sizes only a run knows to the limit on one tensor."""

from __future__ import annotations

import math

from tensorkiln.graph import Graph, Origin, TensorType, guards, sizes
from tensorkiln.graph.guards import Guard
from tensorkiln.graph.sizes import Expr
from tensorkiln.graph.types import MAX_TENSOR_BYTES


def guard_tensor_sizes(graph: Graph) -> None:
    """Fusion may never store a tensor, so no allocation would refuse it.

    Of the tensors that have the same free sizes, only the largest needs a guard. The results of
    loops and branches need none: they are stored, unless the optimiser finds them unread.
    """
    origins: dict[TensorType, Origin] = {}
    for node in graph:
        for value in () if node.op.graphs else node.outputs:
            origins.setdefault(value.type, node.origin)
    largest: dict[tuple[Expr, ...], TensorType] = {}
    for type in origins:
        free = _free_sizes(type)
        largest[free] = max(largest.get(free, type), type, key=_fixed_bytes)
    for free, type in largest.items():
        if _fixed_bytes(type) * math.prod(max(size.high, 1) for size in free) > MAX_TENSOR_BYTES:
            graph.guards.setdefault(fits_a_tensor(type), origins[type])


def fits_a_tensor(type: TensorType) -> Guard:
    """`check_limits` for the run. An empty axis counts as 1 here too, as the rest have strides."""
    # Left unsimplified, the factors are not multiplied out. Terms of opposite signs could cancel
    # once they saturate, whereas one product stays large.
    count = sizes.product(sizes.Call("max", (size, 1)) for size in _free_sizes(type))
    shape = ", ".join(["{}"] * type.rank)
    limit = f"the limit of {MAX_TENSOR_BYTES // 2**30} GiB of memory a tensor"
    message = f"{type.dtype}[{shape}] {guards.BEYOND} {limit}"
    return Guard(MAX_TENSOR_BYTES // _fixed_bytes(type) - count, message, type.shape)


def _free_sizes(type: TensorType) -> tuple[Expr, ...]:
    return tuple(sorted((size for size in type.shape if isinstance(size, Expr)), key=hash))


def _fixed_bytes(type: TensorType) -> int:
    fixed = (max(size, 1) for size in type.shape if not isinstance(size, Expr))
    return math.prod(fixed) * type.dtype.itemsize

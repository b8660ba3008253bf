"""Checking a graph's structure, types and tensor sizes, and substituting pinned sizes."""

from __future__ import annotations

import math
from collections.abc import Mapping

from tensorkiln.errors import GraphError, LimitError
from tensorkiln.graph import Graph, Node, Origin, Size, Symbol, TensorType, Value, guards, sizes
from tensorkiln.graph.guards import DIVISION_BY_ZERO, Guard, error_for
from tensorkiln.graph.ir import MAX_NESTING
from tensorkiln.graph.sizes import Expr
from tensorkiln.graph.types import MAX_TENSOR_BYTES, check_limits
from tensorkiln.operators import Writer, op_of
from tensorkiln.operators.control import Fail
from tensorkiln.operators.inference import infer


def check_structure(graph: Graph) -> None:
    """Every value is assigned once, before it is read, and in the graph that reads it."""
    for kind, names in ("input", [x.name for x in graph.inputs]), ("output", graph.output_names):
        _require_distinct(kind, [name for name in names if name])
    assigned: set[Value] = set(graph.inputs)
    for node in [*graph, graph.end]:
        for port, value in enumerate(node.inputs):
            if value not in assigned and not value.is_constant:
                reader = "the graph's output" if node is graph.end else f"{node.origin}: input"
                raise GraphError(f"{reader} {port} is read before any node of this graph makes it")
        if not assigned.isdisjoint(node.outputs):
            raise GraphError(f"{node.origin}: a result is assigned twice")
        assigned.update(node.outputs)
    if _nesting(graph) > MAX_NESTING:
        raise LimitError(f"graphs are nested beyond the limit of {MAX_NESTING} levels")


def _require_distinct(kind: str, names: list[str]) -> None:
    seen: set[str] = set()
    for name in names:
        if name in seen:
            raise GraphError(f"there are two {kind}s named {name!r}")
        seen.add(name)


def _nesting(graph: Graph) -> int:
    depths = {graph: 0}
    for part in graph.walk():
        depths.update((nested, depths[part] + 1) for node in part for nested in node.op.graphs)
    return max(depths.values())


def infer_shapes(graph: Graph) -> None:
    """Give each result the type that its operator says, and the graph the guards it needs."""
    for value in graph.inputs:
        check_limits(value.type)
    for node in graph:
        inference = infer(op_of(node), node.inputs, node.origin)
        _require_results(node, len(inference.types))
        for value, type, known in zip(node.outputs, inference.types, inference.known, strict=True):
            graph.edits += value.type != type
            value.type, value.known = type, known
        for guard in inference.guards:
            graph.guards.setdefault(guard, node.origin)


def _require_results(node: Node, count: int) -> None:
    if len(node.outputs) != count:
        raise GraphError(f"{node.origin} gives {count} results, not {len(node.outputs)}")


def pin_sizes(graph: Graph, values: Mapping[Symbol, Size]) -> None:
    """Substitute sizes for symbols. A guard that now fails is an error only at the top level."""
    for part in graph.walk():
        for value in part.inputs:
            value.type = value.type.substitute(values)
        for node in part:
            node.op = node.op.substitute(values)
            for value in node.outputs:
                value.type, value.known = value.type.substitute(values), None
        guards = {guard.substitute(values): origin for guard, origin in part.guards.items()}
        part.guards = {guard: origin for guard, origin in guards.items() if not guard.always_holds}
        part.edits += 1
    for guard, origin in graph.guards.items():
        if guard.never_holds and guard.message != DIVISION_BY_ZERO:  # which is left to the run
            raise error_for(guard.describe()).at(str(origin))
    for part in graph.walk()[1:]:
        _fail_if_invalid(part)


def _fail_if_invalid(graph: Graph) -> None:
    """A branch that cannot run at the pinned sizes becomes a `Fail`, an error only if taken."""
    broken = [(guard, origin) for guard, origin in graph.guards.items() if guard.never_holds]
    if not broken:
        return
    guard, origin = broken[0]
    types = [x.type.with_shape(sizes.maximum(n, 0) for n in x.shape) for x in graph.outputs]
    nodes = list(graph)
    failure = Writer(graph, origin=origin)
    for port, result in enumerate(failure.apply(Fail(guard.describe(), tuple(types)))):
        graph.relink(graph.end, port, result.value)
    for node in reversed(nodes):
        graph.remove(node)
    graph.guards.clear()


def guard_tensor_sizes(graph: Graph) -> None:
    """Guard the limit on a tensor's size, as a fused tensor has no allocation to fail.

    Of the tensors that have the same free sizes, only the largest needs a guard. The results of
    loops and branches need none: they are allocated, unless the optimiser finds them unused.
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
            graph.guards.setdefault(within_tensor_limit(type), origins[type])


def within_tensor_limit(type: TensorType) -> Guard:
    """`check_limits` at run time. An empty axis counts as 1, since the others still get strides."""
    # Left unsimplified, the factors are not multiplied out. Terms of opposite signs could cancel
    # once they saturate, whereas one product stays large.
    count = sizes.product(sizes.Application("max", (size, 1)) for size in _free_sizes(type))
    shape = ", ".join(["{}"] * type.rank)
    limit = f"the limit of {MAX_TENSOR_BYTES // 2**30} GiB of memory a tensor"
    message = f"{type.dtype}[{shape}] {guards.BEYOND} {limit}"
    return Guard(MAX_TENSOR_BYTES // _fixed_bytes(type) - count, message, type.shape)


def _free_sizes(type: TensorType) -> tuple[Expr, ...]:
    return tuple(sorted((size for size in type.shape if isinstance(size, Expr)), key=hash))


def _fixed_bytes(type: TensorType) -> int:
    fixed = (max(size, 1) for size in type.shape if not isinstance(size, Expr))
    return math.prod(fixed) * type.dtype.itemsize

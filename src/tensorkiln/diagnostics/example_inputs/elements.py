"""Elements that suit an input, told from its name and from what the graph does with it."""

from __future__ import annotations

import math
import re
import zlib
from collections.abc import Iterator, Mapping

import numpy as np

from tensorkiln.graph import Graph, Node, Symbol, TensorType, Value, sizes
from tensorkiln.graph.interface import Declaration
from tensorkiln.graph.types import check_limits
from tensorkiln.operators.control import ControlFlow
from tensorkiln.operators.elementwise import Cast, Div, Equal, Log, Sqrt, Where
from tensorkiln.operators.indexing import Gather, Put, Take
from tensorkiln.operators.movement import Movement
from tensorkiln.tensor.dtypes import Array, DType

_SAMPLE_RATE = 16000
_RATE = re.compile(r"^sr$|sampl\w*rate", re.IGNORECASE)
_NEEDS_POSITIVE = {(Log, 0), (Sqrt, 0), (Div, 1)}


def made_up_array(
    declared: Declaration, shape: tuple[int, ...], graph: Graph, symbols: Mapping[Symbol, int]
) -> Array:
    """The same one every time."""
    dtype, name = declared.dtype or DType.float32, declared.name.lower()
    check_limits(TensorType(dtype, shape))
    generator = np.random.default_rng(zlib.crc32(ascii(name).encode()))
    uses = [use for value in graph.inputs if value.name == declared.name for use in _uses(value)]
    if "mask" in name or dtype is DType.bool:
        return np.ones(shape, dtype.numpy)
    if dtype.is_integer:
        limits = [limit for use in uses if (limit := _index_limit(*use, symbols))]
        limit = min(*limits, int(dtype.highest) + 1) if limits else None
        return _integers(name, TensorType(dtype, shape), limit, uses, generator)
    numbers: Array = generator.standard_normal(shape, np.float32)
    is_factor = not shape or "scale" in name
    if is_factor or any((type(node.op), port) in _NEEDS_POSITIVE for node, port in uses):
        numbers = np.abs(numbers) + 0.5
    return np.asarray(numbers, dtype.numpy)


def _integers(
    name: str,
    type: TensorType,
    limit: int | None,
    uses: list[tuple[Node, int]],
    generator: np.random.Generator,
) -> Array:
    """Without a sign of anything else they are 1, which suits counts, lengths and most indices."""
    shape, dtype = sizes.fixed(type.shape), type.dtype.numpy
    if name in ("axis", "axes"):
        return np.arange(math.prod(shape), dtype=dtype).reshape(shape)
    if "position" in name and shape:
        positions = np.arange(shape[-1]) % (limit or max(shape[-1], 1))
        return np.broadcast_to(positions, shape).astype(dtype)
    if limit or (type.dtype is DType.uint8 and type.rank > 1):
        return np.asarray(generator.integers(0, limit or 256, shape, dtype))
    expected = list(_compared_with(uses)) if type.size == 1 else []
    usual = [_SAMPLE_RATE] if _RATE.search(name) else []
    return np.full(shape, [*expected, *usual, 1][0]).astype(dtype)


def _uses(start: Value) -> Iterator[tuple[Node, int]]:
    """The readers of a value, and of those that only pass its elements on."""
    values, seen = [start], {start}
    for value in values:
        for node, port in value.uses:
            yield node, port
            onward = [it for it in _passed_on(node, port) if it not in seen]
            values += onward
            seen.update(onward)


def _passed_on(node: Node, port: int) -> list[Value]:
    if isinstance(node.op, ControlFlow):
        return [nested.inputs[port - 1] for nested in node.op.graphs if port > 0]
    is_data = port == 0 if isinstance(node.op, Gather) else port > 0 and isinstance(node.op, Where)
    return [node.output] if is_data or isinstance(node.op, Movement | Cast) else []


def _index_limit(node: Node, port: int, symbols: Mapping[Symbol, int]) -> int | None:
    """The size of the axis that this input of a node indexes, if it does and that is known."""
    first_index = 2 if isinstance(node.op, Put) else 1
    if not isinstance(node.op, Gather | Take | Put) or port < first_index:
        return None
    axis = node.op.axis if isinstance(node.op, Gather) else port - first_index
    size = sizes.substitute(node.inputs[0].shape[axis], symbols)
    return size if isinstance(size, int) else None


def _compared_with(uses: list[tuple[Node, int]]) -> Iterator[int]:
    """A model that asks whether its rate is 16000 is likely to want that."""
    for node, port in uses:
        other = node.inputs[1 - port].array if isinstance(node.op, Equal) else None
        if other is not None and other.size == 1 and other.item() > 0:
            yield int(other.item())

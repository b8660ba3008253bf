"""Index maps: loop counters as symbols, and the index in a view's input for one in its result."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import lru_cache

from tensorkiln.graph import Node, Operator, Shape, Size, Symbol, sizes
from tensorkiln.operators.movement import Expand, Reshape, Slice, Transpose
from tensorkiln.operators.windows import Unfold
from tensorkiln.schedule.buffers import Index, ravel_index, unravel_index

MAX_RESHAPES = 6  # in one index map; each may double the length of its formulas
_RESHAPE_WEIGHT = 4  # in slices, each of which adds a term
MAX_VIEW_WEIGHT = (MAX_RESHAPES + 1) * _RESHAPE_WEIGHT - 1


def view_weight(op: Operator) -> int:
    """How much a view adds to an index map."""
    return _RESHAPE_WEIGHT if isinstance(op, Reshape) else int(isinstance(op, Slice))


def loop(name: str, extent: Size) -> Symbol:
    """A symbol that runs over `range(extent)`."""
    return Symbol(f"#{name}", extent)


@lru_cache(maxsize=1024)
def loops_over(shape: Shape) -> Index:
    """A loop for each axis, or 0 where the axis has one element."""
    return tuple(0 if size == 1 else loop(f"i{n}", size) for n, size in enumerate(shape))


def loops_in(offset: Size) -> frozenset[Symbol]:
    return frozenset(it for it in sizes.symbols_in([offset]) if it.name.startswith("#"))


def trip_count(loops: Iterable[Symbol]) -> Size:
    return sizes.product(it.limit for it in loops)


def only_loops(index: Index) -> tuple[Symbol, ...]:
    return tuple(coord for coord in index if isinstance(coord, Symbol))


def source_index(view: Node, index: Index) -> Index:
    op, source = view.op, view.inputs[0]
    match op:
        case Reshape():
            return reshaped(index, op.shape, source.shape)
        case Transpose():
            return tuple(index[op.perm.index(axis)] for axis in range(len(index)))
        case Expand():
            return broadcast_index(index, op.shape, source.shape)
        case Slice():
            axis = source.type.axis(op.axis)
            return with_coord(index, axis, op.start + index[axis] * op.step)
        case Unfold():
            taps = index[-len(op.windows) :]
            slid = zip(op.windows, index[2:], taps, strict=False)
            return index[:2] + tuple(at * it.stride + tap * it.dilation for it, at, tap in slid)
    raise NotImplementedError(op.name)


def with_coord(index: Index, axis: int, coord: Size) -> Index:
    return (*index[:axis], coord, *index[axis + 1 :])


def broadcast_index(index: Index, shape: Shape, source: Shape) -> Index:
    """A size that may or may not be 1 gets a stride of 0 or 1 at run time."""
    if source == shape:
        return index
    skipped = len(shape) - len(source)
    return tuple(
        coord if size == wanted else coord * sizes.clamp(size - 1, 0, 1)
        for coord, wanted, size in zip(index[skipped:], shape[skipped:], source, strict=True)
    )


@lru_cache(maxsize=4096)
def reshaped(index: Index, old: Shape, new: Shape) -> Index:
    """The index in shape `new` of the element that has this index in shape `old`."""
    coords: list[Size] = [0] * len(new)
    for old_axes, new_axes in matching_axes(old, new):
        position = ravel_index([index[n] for n in old_axes], [old[n] for n in old_axes])
        parts = unravel_index(position, [new[n] for n in new_axes])
        for axis, coord in zip(new_axes, parts, strict=True):
            coords[axis] = coord
    return tuple(coords)


@lru_cache(maxsize=1024)
def matching_axes(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The smallest groups of axes that have the same elements in both shapes. Ignores size 1."""
    old_axes = [axis for axis, size in enumerate(old) if size != 1]
    new_axes = [axis for axis, size in enumerate(new) if size != 1]
    leading = list(_leading_groups(old, old_axes, new, new_axes))
    old_axes, new_axes = old_axes[::-1], new_axes[::-1]
    trailing = [(a[::-1], b[::-1]) for a, b in _leading_groups(old, old_axes, new, new_axes)]
    return [*leading, (old_axes[::-1], new_axes[::-1]), *reversed(trailing)]


def _leading_groups(
    old: Shape, old_axes: list[int], new: Shape, new_axes: list[int]
) -> Iterator[tuple[list[int], list[int]]]:
    """Removes the groups that it finds from both lists, but leaves an axis in each."""
    while True:
        new_counts = {
            sizes.product(new[axis] for axis in new_axes[:count]): count
            for count in reversed(range(1, len(new_axes)))
        }
        for count in range(1, len(old_axes)):
            if matched := new_counts.get(sizes.product(old[axis] for axis in old_axes[:count])):
                yield old_axes[:count], new_axes[:matched]
                del old_axes[:count], new_axes[:matched]
                break
        else:
            return


@lru_cache(maxsize=4096)
def stride_along(size: Size, symbol: Symbol) -> Size | None:
    """How much a size grows when the symbol grows by 1; None if it is not affine in it."""
    steps = []
    for monomial, coefficient in sizes.terms_of(size):
        involved = [atom for atom in monomial if symbol in atom.symbols]
        if involved == [symbol]:
            steps.append((tuple(atom for atom in monomial if atom != symbol), coefficient))
        elif involved:
            return None
    return sizes.from_terms(steps)


def step_of(offset: Size, loop: Symbol) -> Size:
    """The stride of an offset that is known to be affine in the loop."""
    stride = stride_along(offset, loop) if loop.limit != 1 else 0
    assert stride is not None
    return stride


def canonical(offset: Size) -> Size:
    """The offset with 0 for each loop of one iteration."""
    return sizes.substitute(offset, {it: 0 for it in sizes.symbols_in([offset]) if it.limit == 1})

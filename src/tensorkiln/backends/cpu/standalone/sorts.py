"""Stable sorting and selection of signed integer keys, as functions that kernels share.

Neither branches on a comparison of two keys, which a processor could not predict. A few keys are
ranked, each against all; more go through a radix sort. Selection first finds a bound that few keys
are within, and sorts only those.
"""

from __future__ import annotations

from collections.abc import Callable

from tensorkiln.backends.cpu.llvm import I8, I64, PTR, Function, Type, Val, Variable
from tensorkiln.backends.cpu.standalone.pointers import (
    Pointer,
    first_lanes,
    increment,
    lanes_of,
    positions_where,
)
from tensorkiln.graph import Size, sizes

_RANKED_VECTORS = 12  # of float32's lanes; more keys than that are sorted faster by their digits
_DIGITS = 256
_ROUNDS = 4  # keys that join a group's minimum at once, to hide the latency of its store
_MIN_CAPACITY = 4096


def bytes_per_key(key: Type) -> int:
    return 4 * key.nbytes + 3 * I64.nbytes


def capacity_for(length: Size, count: Size) -> Size:
    """The keys that a workspace must hold to select `count` of `length`."""
    return sizes.minimum(length, 4 * count + _MIN_CAPACITY)


class Workspace:
    """Memory in which some of a row's keys are collected, with their positions, and sorted."""

    def __init__(self, memory: Val, key: Type, capacity: Val) -> None:
        self.memory, self.capacity, self._f = memory, capacity, memory.function
        self.order = Pointer(memory + capacity * (4 * key.nbytes), I64)  # after the radix sort's
        self._positions = self.order + capacity
        self.keys = (self._positions + capacity).viewed(key)
        self.count = Variable(self._f.integer(0))

    def append(self, row: Pointer, position: Val) -> None:
        place = increment(self.count)
        self.keys[place], self._positions[place] = row[position], position

    def sort(self, keys: Pointer, count: Val, order: Pointer) -> None:
        _share("argsort", _argsort, keys, count, order.address, self.memory)

    def write_smallest(self, count: Val, result: Pointer) -> None:
        """The positions of the smallest keys that were appended, in order."""
        self.sort(self.keys, self.count.get(), self.order)
        with self._f.loop(0, count) as rank:
            result[rank] = self._positions[self.order[rank]]

    def select(self, row: Pointer, length: Val, count: Val, result: Pointer) -> None:
        """The positions of a row's smallest keys, in order. `count` is from 1 to `length`."""
        _share("select", _select, row, length, count, result.address, self.memory, self.capacity)


def _share(name: str, write: Callable[..., None], keys: Pointer, *arguments: Val) -> None:
    module = keys.f.module

    def function() -> Function:
        f = Function(module, [PTR, *(it.type for it in arguments)])
        write(Pointer(f.parameters[0], keys.element), *f.parameters[1:])
        return f

    keys.f.invoke(module.helper(f"{name}_{keys.element}", function), keys.address, *arguments)


def _lowest(key: Type) -> int:
    return -1 << (key.bits - 1)


# Sorting


def _argsort(keys: Pointer, length: Val, order: Val, memory: Val) -> None:
    f = keys.f
    is_short = length <= _RANKED_VECTORS * f.target.lanes
    with f.when(is_short):
        _rank(keys, length, Pointer(order, I64))
    with f.when(~is_short):
        _radix_sort(keys, length, Pointer(order, I64), memory)


def _rank(keys: Pointer, length: Val, order: Pointer) -> None:
    """A key's rank is the number of smaller keys, and of equal ones before it."""
    f, key = keys.f, keys.element
    lanes = 2 * lanes_of(f, key)
    spilled = Pointer(f.stack(key, lanes), key)
    with f.loop(0, length, lanes) as start:
        own = keys.load(start, lanes, first_lanes(length - start, lanes))
        places, end = f.numbers(key, range(lanes)) + start.resized(key), length.min(start + lanes)
        ranks = Variable(own.like(0))

        def count(is_ahead: Val, ranks: Variable = ranks) -> None:
            increment(ranks, is_ahead.resized(key, signed=False))

        with f.loop(0, start) as other:
            count(keys[other] <= own)
        with f.loop(start, end) as other:
            rival = keys[other]
            count((rival < own) | ((rival <= own) & (other.resized(key) < places)))
        with f.loop(end, length) as other:
            count(keys[other] < own)
        spilled[0] = ranks.get()
        with f.loop(start, end) as position:
            order[spilled[position - start]] = position


def _radix_sort(keys: Pointer, length: Val, order: Pointer, memory: Val) -> None:
    """Byte by byte from the lowest, on items that are an unsigned key and its position."""
    f, key = keys.f, keys.element
    item, counts = key.times(2), Pointer(f.stack(key, key.nbytes * _DIGITS), key)
    source, target = Variable(memory), Variable(memory.offset(item, length))
    f.clear(counts.address, f.integer(key.nbytes**2 * _DIGITS))
    with f.loop(0, length) as position:
        unsigned = keys[position] ^ _lowest(key)
        new = Pointer(memory.offset(item, position), key)
        new[0], new[1] = unsigned, position.resized(key)
        for level in range(key.nbytes):
            digit = (unsigned >> 8 * level) & (_DIGITS - 1)
            counts[level * _DIGITS + digit.resized(I64, signed=False)] += 1
    with f.loop(0, key.nbytes) as byte:
        places, items, moved = counts + byte * _DIGITS, source.get(), target.get()

        def digit_at(address: Val) -> Val:
            return f.load(I8, address + byte).resized(I64, signed=False)

        with f.when(places[digit_at(items)] < length.resized(key)):  # or all share this digit
            total = Variable(f.constant(key, 0))
            with f.loop(0, _DIGITS) as digit:
                places[digit] = increment(total, places[digit])
            with f.loop(0, length) as number:
                address = items.offset(item, number)
                digit = digit_at(address)
                place = places[digit]
                places[digit] = place + 1
                f.store(f.load(item, address), moved.offset(item, place))
            source.set(moved)
            target.set(items)
    positions = Pointer(source.get(), key) + 1
    with f.loop(0, length) as rank:
        order[rank] = positions[2 * rank].resized(I64)


# Selection


def _select(row: Pointer, length: Val, count: Val, found: Val, memory: Val, capacity: Val) -> None:
    f, space, result = row.f, Workspace(memory, row.element, capacity), Pointer(found, I64)
    lanes = lanes_of(f, row.element)
    groups = (2 * count + lanes - 1) & -lanes
    with f.when(length < 2 * groups):
        is_whole = count.equals(length)
        space.sort(row, length, Pointer(is_whole.select(found, space.order.address), I64))
        with f.loop(0, is_whole.select(0, count)) as rank:
            result[rank] = space.order[rank]
        f.ret()
    bound = Variable(_bound(row, length, count, groups, space))

    def may_be_selected(keys: Val) -> Val:
        """Once there are enough keys, one that equals the bound comes too late."""
        limit = bound.get()
        is_strict = (space.count.get() >= count) & (limit > _lowest(limit.type))
        return keys <= is_strict.select(limit - 1, limit)

    for position in positions_where(row, length, may_be_selected):
        with f.when(space.count.get().equals(capacity)):
            space.write_smallest(count, result)
            space.count.set(f.integer(0))
            with f.loop(0, count) as rank:
                space.append(row, result[rank])
            bound.set(space.keys[count - 1])
        space.append(row, position)
    space.write_smallest(count, result)


def _bound(row: Pointer, length: Val, count: Val, groups: Val, space: Workspace) -> Val:
    """A key that at least `count` keys do not exceed: of the minima of groups, the `count`th.

    The groups are interleaved, so that a sorted or smooth row does no worse than a random one. With
    twice `count` groups, about 1.4 times `count` keys are within the bound.
    """
    f, minima, lanes = row.f, space.keys, lanes_of(row.f, row.element)
    last = (length // groups - 1) * groups
    with f.loop(0, groups, lanes) as group:
        minima[group] = row.load(group, lanes)
    with f.loop(groups, last + 1, _ROUNDS * groups) as start, f.loop(0, groups, lanes) as group:
        starts = [(start + number * groups).min(last) for number in range(_ROUNDS)]
        least, *others = (row.load(it + group, lanes) for it in starts)
        for keys in (*others, minima.load(group, lanes)):
            least = least.min(keys)
        minima[group] = least
    space.sort(minima, groups, space.order)
    return minima[space.order[count - 1]]

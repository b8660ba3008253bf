"""Telling quickly whether the Python state that a function was traced on is still the same."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from xxhash import xxh3_128_digest

from tensorkiln.driver.jit import captures
from tensorkiln.driver.jit.arguments import is_plain_object
from tensorkiln.driver.jit.captures import Capture, Read, captures_of
from tensorkiln.graph.ir import Traced
from tensorkiln.tensor.dtypes import Array

Test: TypeAlias = Callable[[Any], bool]

_LARGE_ARRAY = 2**16  # bytes; a larger one is compared by its digest, and not with a copy


class StateGuard:
    """What a function captures, as it is after a trace. It does not keep the arguments alive.

    Data that the function closes over was copied by the trace, so only its identity is checked.
    An object's attributes are compared by value.
    """

    def __init__(
        self, function: Callable[..., Any], objects: Sequence[object], before: list[Capture]
    ) -> None:
        """`before` are the captures from before the trace."""
        self._function = function
        self._steps: list[tuple[int, Read, Any, Test | int]] = []
        found = captures_of(function, objects)
        owners, counters = {it.owner for it in found}, _counters(before, found)
        closed_over = _closed_over(found)
        for position, capture in enumerate(found, 2):
            owner, read, key, value, first = capture
            is_listing = read in (captures.keys, captures.items)
            test: Test | int
            if position in counters:
                read, test = _nothing, operator.not_
            elif first != position:
                test = first
            elif position in closed_over and captures.is_array(value):
                test = _identity_test(value)
            elif owner in closed_over and is_listing and len(value) > captures.MANY_ITEMS:
                read, test = _length, partial(operator.eq, len(value))
            else:
                test = _test_for(capture, position in owners)
            self._steps.append((owner, read, key, test))

    def __bool__(self) -> bool:
        """Whether the function captures anything."""
        return bool(self._steps)

    def holds(self, objects: Sequence[object]) -> bool:
        """A step's test is a function of the value, or the position of the same object."""
        values: list[Any] = [self._function, objects]
        for owner, read, key, test in self._steps:
            value = read(values[owner], key)
            if not (value is values[test] if isinstance(test, int) else test(value)):
                return False
            values.append(value)
        return True


def arrays_closed_over(found: list[Capture]) -> list[Array]:
    """Those that a guard knows only by their identity, so that it would miss a write to one."""
    values = (found[position - 2].value for position in _closed_over(found))
    return [np.asarray(value) for value in values if captures.is_array(value)]


def _closed_over(found: list[Capture]) -> set[int]:
    """The positions of variables, and of items in them, that no object holds too."""
    variables: set[int] = set()
    held: set[int] = set()
    for position, (owner, read, _, _, first) in enumerate(found, 2):
        is_item = read in captures.ITEM_READS and owner in variables
        if is_item or read in captures.VARIABLE_READS:
            variables.add(position)
        else:
            held.add(first)
    for position, (owner, read, _, _, first) in enumerate(found, 2):
        if read in captures.ITEM_READS and owner in held:
            held |= {position, first}
    return variables - held


def _counters(before: list[Capture], after: list[Capture]) -> set[int]:
    """The positions of integers and lengths that tracing itself changed, such as a log's length.

    If they were guarded, the traces for two signatures would invalidate each other for ever.
    """
    old, new = _counts(before), _counts(after)
    return {new[path][0] for path in old.keys() & new.keys() if old[path][1] != new[path][1]}


def _counts(found: list[Capture]) -> dict[Hashable, tuple[int, object]]:
    """The position and value of each, by the path that leads to it."""
    paths: list[Hashable] = [0, 1]
    counts: dict[Hashable, tuple[int, object]] = {}
    for position, (owner, read, key, value, _) in enumerate(found, 2):
        paths.append((paths[owner], read, key))
        if type(value) is int or read in (captures.keys, captures.items):
            counts[paths[-1]] = position, len(value) if read is captures.items else value
    return counts


def _test_for(capture: Capture, has_parts: bool) -> Test:
    """A container or a proxy may be replaced by another, as its parts have tests of their own."""
    value, kind = capture.value, type(capture.value)
    if capture.read is captures.keys:
        return partial(operator.eq, value)
    if capture.read is captures.items:
        return lambda it: len(it) == len(value) and all(map(operator.is_, it, value))
    if kind in weakref.ProxyTypes:
        return lambda it: type(it) is kind
    if isinstance(value, captures.SCALARS):  # 0.0 equals -0.0, but does not trace alike
        return lambda it: it is value or (type(it) is kind and bool(it == value and value))
    if captures.is_array(value):
        is_large = np.asarray(value).nbytes > _LARGE_ARRAY
        return _large_array_test(value) if is_large else _small_array_test(value)
    is_in_signature = capture.owner == 1 and not is_plain_object(value)
    if is_in_signature or isinstance(value, (*captures.CONTAINERS, Traced)):
        return lambda it: type(it) is kind
    if kind in captures.WRAPPERS:  # only their names tell built-in methods apart
        name = getattr(value, "__name__", None)
        return lambda it: type(it) is kind and getattr(it, "__name__", None) == name
    if has_parts and not kind.__weakrefoffset__:
        address = id(value)
        return lambda it: type(it) is kind and id(it) == address
    return _identity_test(value)


def _identity_test(value: object) -> Test:
    if not type(value).__weakrefoffset__:
        return partial(operator.is_, value)
    reference = weakref.ref(value)
    return lambda it: it is reference() and it is not None


def _small_array_test(value: object) -> Test:
    kind, array = type(value), np.asarray(value)
    dtype, shape, elements = array.dtype, array.shape, array.tobytes()

    def is_equal(it: object) -> bool:
        if type(it) is not kind:
            return False
        now = np.asarray(it)
        return now.shape == shape and now.dtype == dtype and now.tobytes() == elements

    return is_equal


def _large_array_test(value: object) -> Test:
    if _is_read_only(value):
        is_same = _identity_test(value)
        return lambda it: is_same(it) and _is_read_only(it)
    kind, content = type(value), _content(value)
    return lambda it: type(it) is kind and _content(it) == content


def _is_read_only(value: object) -> bool:
    """Whether the array is read-only, and so is each array that it is a view of."""
    array: object = np.asarray(value)
    while isinstance(array, np.ndarray) and not array.flags.writeable:
        array = array.base
    return not isinstance(array, np.ndarray)


def _content(value: object) -> Hashable:
    array = np.asarray(value)
    stored = array[tuple(slice(None if stride else 1) for stride in array.strides)].ravel("K")
    elements = stored.tobytes() if array.dtype.hasobject else stored.view(np.uint8).data
    return array.dtype, array.shape, array.strides, xxh3_128_digest(elements)


def _length(container: Any, _: None) -> int:
    return len(container)


def _nothing(owner: object, key: object) -> None:
    return None

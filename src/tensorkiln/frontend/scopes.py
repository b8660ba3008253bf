"""The state of tracing: the graph that is being built, its captures and its constants."""

from __future__ import annotations

import linecache
import os
import sys
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType

import xxhash

from tensorkiln.errors import Error, GraphError, LimitError
from tensorkiln.graph import Graph, Origin, Size, TensorType, Value
from tensorkiln.graph.ir import MAX_NESTING
from tensorkiln.graph.types import check_limits
from tensorkiln.operators import Term, Writer
from tensorkiln.operators.shape_code import assumed_sizes
from tensorkiln.tensor.dtypes import Array, DType
from tensorkiln.tensor.memory import raw_bytes

_LONGEST_SHOWN_LINE = 80

ACTIVE: ContextVar[Scope | None] = ContextVar("scope", default=None)


class Scope:
    """A graph that is being traced. Values captured from enclosing scopes become its inputs.

    So do the constants that the `lifter` chooses, except masks, which determine sizes.
    """

    def __init__(self, name: str, lifter: ConstantLifter | None = None) -> None:
        self.parent = ACTIVE.get()
        self.depth: int = self.parent.depth + 1 if self.parent else 0
        if self.depth > MAX_NESTING:
            raise LimitError(f"loops, branches and gradients nest beyond {MAX_NESTING} levels")
        self.graph, self.lifter = Graph(name), lifter
        self.writer = Writer(self.graph)
        self.captured: dict[Value, Value] = {}  # from the parent's value to this graph's input
        self._outer: dict[Value, Value] = self.parent._outer if self.parent else {}  # the reverse
        self._copies: dict[Hashable, Array] = {}  # equal arrays share one copy
        self._arrays: dict[Hashable, Value] = {}

    @staticmethod
    def active() -> Scope:
        if (scope := ACTIVE.get()) is None:
            raise _escaped()
        return scope

    @contextmanager
    def entered(self) -> Iterator[Scope]:
        token = ACTIVE.set(self)
        try:
            yield self
        finally:
            ACTIVE.reset(token)

    @contextmanager
    def labelled(self, operation: str) -> Iterator[None]:
        """Label nodes and errors with the outermost operation's name, and the user's line."""
        if self.writer.origin is not None:
            yield
            return
        origin = Origin(operation, source=_users_line())
        self.writer = Writer(self.graph, origin=origin)
        try:
            yield
        except Error as error:
            if " at " in str(error).partition(": ")[0]:
                raise
            raise error.at(str(origin)) from None
        finally:
            self.writer = Writer(self.graph)

    def term(self, value: Value, home: Scope) -> Term:
        """A term for a value of `home`, which is this scope or an enclosing one."""
        return self.writer.term(self._capture(value, home))

    def assumed_size(self, x: Term, is_divided: bool = False) -> Size | None:
        """An integer scalar as a size expression, if it has one. A guard rules out overflow."""
        found = assumed_sizes(x, self._outer, is_divided=is_divided)
        return found[0] if found else None

    def array(self, array: Array) -> Term:
        """A snapshot of an array, as a constant or as a lifted input."""
        check_limits(TensorType(DType.of(array.dtype), array.shape))
        copy = array.astype(array.dtype.newbyteorder("="), order="C")
        root = self
        while root.parent:
            root = root.parent
        lifter = None if copy.dtype.kind == "b" else root.lifter
        digest = xxhash.xxh3_128_digest(raw_bytes(copy))
        if lifter and not lifter.lifts(copy, digest, self.writer.origin):
            lifter = None
        if copy.ndim == 0 and not lifter:
            return self.writer.constant(copy)
        home, key = root if lifter else self, (copy.dtype, copy.shape, digest, bool(lifter))
        if key not in home._arrays:
            copy = root._copies.setdefault(key, copy)
            value = Value.constant(copy)
            if lifter:
                value = root.graph.add_input(f"constant {len(lifter.arrays)}", value.type)
                lifter.arrays[value.name] = copy
            home._arrays[key] = value
        return self.term(home._arrays[key], home)

    def _capture(self, value: Value, home: Scope) -> Value:
        if home is self:
            return value
        if self.parent is None:
            raise _escaped()
        if value.known is not None and not value.dtype.is_float:
            return self._rematerialise(value)
        outer = self.parent._capture(value, home)
        if outer not in self.captured:
            self.captured[outer] = self.graph.add_input("", outer.type)
            self._outer[self.captured[outer]] = outer
        return self.captured[outer]

    def _rematerialise(self, value: Value) -> Value:
        """Known integers are rebuilt and not captured, so that they stay usable as sizes."""
        assert value.known is not None
        if value.array is not None:
            return Value.constant(value.array)
        return self.writer.sizes(value.known.flat, value.known.shape).astype(value.dtype).value


@contextmanager
def outside_any_scope() -> Iterator[None]:
    token = ACTIVE.set(None)
    try:
        yield
    finally:
        ACTIVE.reset(token)


def _escaped() -> GraphError:
    return GraphError(
        "a traced value is used outside the function, loop or branch that made it; return it"
    )


def users_frame() -> tuple[FrameType | None, int]:
    """The innermost one of the user's code, and its `stacklevel` for a warning by the caller."""
    frame: FrameType | None = sys._getframe(1)
    level = 1
    while frame and frame.f_globals.get("__name__", "").startswith(_LIBRARIES):
        frame, level = frame.f_back, level + 1
    return frame, level


def _users_line() -> str:
    frame, _ = users_frame()
    if frame is None:
        return ""
    file, number = frame.f_code.co_filename, frame.f_lineno
    text = linecache.getline(file, number, frame.f_globals).strip()
    if len(text) > _LONGEST_SHOWN_LINE:
        text = f"{text[: _LONGEST_SHOWN_LINE - 3]}..."
    place = f"{os.path.basename(file)}:{number}"
    return f"{place} `{text}`" if text else place


_LIBRARIES = ("tensorkiln.", "numpy.", "contextlib", "functools")


class ConstantLifter:
    """Chooses the constants that become inputs, so that new values for them need no compile.

    This one lifts every array, and no scalar. `arrays` holds the new inputs by name, in order.
    """

    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}

    def lifts(self, constant: Array, digest: bytes, origin: Origin | None) -> bool:
        return constant.ndim > 0


class ChangedConstantLifter(ConstantLifter):
    """Lifts only the arrays and scalars that have differed between traces of one function.

    The others stay constants, which can be folded and packed. A constant is identified across
    traces by its source line, its type, and how many such came before it.
    """

    def __init__(self, history: Mapping[Hashable, bytes | None]) -> None:
        super().__init__()
        self.history = dict(history)  # each constant's digest, or None once it has changed
        self._counts = Counter[Hashable]()

    def lifts(self, constant: Array, digest: bytes, origin: Origin | None) -> bool:
        kind = origin, constant.dtype, constant.shape
        self._counts[kind] += 1
        key = kind, self._counts[kind]
        if self.history.setdefault(key, digest) != digest:
            self.history[key] = None
        return self.history[key] is None

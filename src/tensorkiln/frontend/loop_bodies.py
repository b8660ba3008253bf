"""Tracing a loop's body until its state's types settle: a Python number takes the body's type.

Each such trace visits the inner loops again. They start from the types that they settled on
before, or the work would double with each level of nesting.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import NamedTuple, TypeAlias

from tensorkiln.errors import Error
from tensorkiln.frontend.operands import Operand, common_dtype, dtype_of
from tensorkiln.frontend.scopes import Scope
from tensorkiln.frontend.tracer import Tracer, is_number
from tensorkiln.frontend.tracing import Parameter, Trace
from tensorkiln.graph import Origin, Value
from tensorkiln.tensor.dtypes import DType

Body: TypeAlias = Callable[..., list[Operand]]
_Types: TypeAlias = tuple[tuple[DType, bool], ...]  # of a state, each with whether it is weak


class _Settled(NamedTuple):
    """The types of a loop's state, and of what its body then captured and returned."""

    state: _Types
    captured: list[DType]
    results: _Types


class _History:
    """One loop, over all the traces of the loops around it."""

    def __init__(self, *enclosing: _History) -> None:
        self.state: _Types = ()  # in the latest trace
        self.settled: dict[Hashable, _Settled] = {}  # by `context`
        self.reach = 1  # how many of the enclosing loops have a say in its types
        self._enclosing = enclosing  # innermost first
        self._inner = defaultdict[Hashable, _History](lambda: _History(self, *enclosing))
        self._visits = Counter[Origin | None]()

    def of_next_loop(self, origin: Origin | None) -> _History:
        self._visits[origin] += 1
        return self._inner[origin, self._visits[origin]]

    def context(self, initial: list[Parameter]) -> Hashable:
        return _types(initial), *(it.state for it in self._enclosing[: self.reach])

    def trace(self, body: Body, parameters: list[Parameter]) -> tuple[Trace, _Settled]:
        self.state = _types(parameters)
        self._visits.clear()
        token = _current.set(self)
        try:
            trace = Trace(body, parameters, "body")
        finally:
            _current.reset(token)
        with trace.scope.entered():
            results = tuple((dtype_of(it), is_number(it)) for it in trace.result)
        return trace, _Settled(self.state, [it.dtype for it in trace.scope.captured], results)


_current: ContextVar[_History | None] = ContextVar("loop", default=None)


def trace_body(body: Body, initial: list[Parameter]) -> tuple[Trace, list[Parameter]]:
    """The last trace, and its parameters."""
    history = (_current.get() or _History()).of_next_loop(Scope.active().writer.origin)
    if earlier := history.settled.get(history.context(initial)):
        pairs = zip(initial, earlier.state, strict=True)
        parameters = [Parameter(it.type.with_dtype(dtype), weak) for it, (dtype, weak) in pairs]
        with suppress(Error):  # one that is not due to the earlier types is raised again below
            trace, found = history.trace(body, parameters)
            if found == earlier:
                return trace, parameters
        history.reach += 1
    parameters = initial
    while True:
        trace, found = history.trace(body, parameters)
        with trace.scope.entered():
            promoted = list(map(_promoted, parameters, trace.inputs, trace.result))
        if promoted == parameters:
            break
        parameters = promoted
    if parameters != initial:
        history.settled[history.context(initial)] = found
    return trace, parameters


def _promoted(parameter: Parameter, value: Value, result: Operand) -> Parameter:
    if not parameter.weak:
        return parameter
    dtype = common_dtype(Tracer(value, Scope.active(), weak=True), result)
    return Parameter(parameter.type.with_dtype(dtype), is_number(result))


def _types(parameters: Sequence[Parameter]) -> _Types:
    return tuple((it.type.dtype, it.weak) for it in parameters)

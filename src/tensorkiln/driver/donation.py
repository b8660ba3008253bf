"""The caller's side of `CompileOptions.aliases`: which arrays a run may overwrite, and its failure.

Whoever runs a model with aliases on a user's arrays does so like this:

    unfit = unfit_to_overwrite(state, others)  # these must be copied, or not be aliased
    with StateUpdate(state, inputs, remedy, cancellation) as update:
        model.run(inputs, update)

Arrays are known by their addresses, so that views of one are known too.
"""

from __future__ import annotations

import bisect
import weakref
from collections.abc import Iterable, Mapping
from functools import cached_property
from threading import get_ident
from typing import Self, TypeAlias

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tensorkiln.errors import Error, InputError
from tensorkiln.runtime.cancellation import NEVER, Cancellation, Watch
from tensorkiln.tensor.dense import DenseTensor, unpacked
from tensorkiln.tensor.dtypes import Array
from tensorkiln.tensor.memory import DATA_POINTERS

_Span: TypeAlias = tuple[int, int]  # the address of the first byte, and of the one after the last

# No lock guards these, since an interrupt could leave it held. Each step on them is atomic.
_running: dict[object, StateUpdate] = {}  # by thread, so that a stale entry is soon replaced
_half_written: set[_Span] = set()


def unfit_to_overwrite(state: Mapping[str, Array], others: Iterable[Array]) -> dict[str, str]:
    """The arrays of `state` that a run must not be given as aliased inputs, each with the reason.

    `others` are all the other arrays that the run reads.
    """
    unfit = {
        name: "is not dense, aligned and native" if array.flags.writeable else "is read-only"
        for name, array in state.items()
        if not (array.flags.carray and array.dtype.isnative)
    }
    spans = [*map(span_of, (*state.values(), *others))]
    names = [*state]
    reach, furthest = 0, 0  # the highest end so far, and the number of its array
    for number in sorted(range(len(spans)), key=spans.__getitem__):
        start, end = spans[number]
        if start < reach and start < end:
            for name in (names[it] for it in (number, furthest) if it < len(names)):
                unfit.setdefault(name, "shares memory with another array that the run reads")
        if end > reach:
            reach, furthest = end, number
    return unfit


class StateUpdate(Watch):
    """A context for one run that overwrites the arrays of `state`. Pass it as the cancellation.

    Entering raises `InputError` if one of the `inputs`, which include the state, is half written,
    or is being overwritten by another run. Inputs that are not arrays are ignored. `sources` are
    the user's own objects, such as another library's tensors, that the state's arrays were made of.

    An exception that leaves the context before the first write changes nothing. After that, all of
    the state counts as half written, until it is freed or passed to `mark_refilled`. The exception
    then names those arrays, and ends with the `remedy`, which tells the user how to go on.
    """

    def __init__(
        self,
        state: Mapping[str, Array],
        inputs: Mapping[str, object],
        remedy: str,
        cancellation: Cancellation = NEVER,
        sources: Mapping[str, object] | None = None,
    ) -> None:
        super().__init__(cancellation)
        self._state, self._inputs, self._remedy, self._sources = state, inputs, remedy, sources
        self._thread: object = get_ident()

    def for_another_thread(self) -> Self:
        """Call this before entering, if the run is to go on while this thread makes others."""
        self._thread = object()
        return self

    def __enter__(self) -> Self:
        try:
            _running[self._thread] = self  # first, so that of two threads one sees the other
            if _half_written or len(_running) > 1:
                self._require_whole_inputs()
        except BaseException:
            _running.pop(self._thread, None)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and self.has_overwritten and self._state:
            for name, array in self._state.items():
                _mark_half_written(array, (self._sources or {}).get(name))
            note = f"{', '.join(map(repr, self._state))} may be half written; {self._remedy}"
            if isinstance(error, Error):
                error.args = (f"{error}\n  {note}",)
            else:
                error.add_note(note)
        _running.pop(self._thread, None)

    @cached_property
    def _spans(self) -> list[_Span]:
        return sorted(map(span_of, self._state.values()))

    def _require_whole_inputs(self) -> None:
        spans = {name: span_of(x) for name, x in self._inputs.items() if isinstance(x, np.ndarray)}
        if names := _overlapping(spans, sorted(_half_written.copy())):
            raise InputError(f"a failed run may have left {names} half written; {self._remedy}")
        for other in _running.copy().values():
            if other is not self and (names := _overlapping(spans, other._spans)):
                raise InputError(f"another run is overwriting {names}; wait until it has ended")


def _mark_half_written(array: Array, source: object) -> None:
    """Until the memory may be freed. PyTorch lends it by an object that dies with the array."""
    owner = _owner(array)
    is_foreign = source is not None and not isinstance(source, np.ndarray | DenseTensor)
    is_lent = not (isinstance(owner, np.ndarray) and owner.flags.owndata)
    if is_foreign and is_lent and type(source).__weakrefoffset__:
        owner = source
    _half_written.add(span := span_of(array))
    weakref.finalize(owner, _half_written.discard, span).atexit = False


def mark_refilled(arrays: Iterable[Array]) -> None:
    """The user has made these whole again. A part of a half-written array does not count."""
    for start, end in map(span_of, arrays):
        refilled = [it for it in _half_written.copy() if start <= it[0] and it[1] <= end]
        _half_written.difference_update(refilled)


def span_of(array: Array) -> _Span:
    if not array.flags.forc:
        return byte_bounds(array)
    start = DATA_POINTERS[id(array) >> 3]
    return start, start + array.nbytes


def _overlapping(spans: Mapping[str, _Span], disjoint: list[_Span]) -> str:
    """The names of the spans that overlap one of these sorted ones, for a message."""
    others, names = [(start, end) for start, end in disjoint if start < end], []
    for name, (start, end) in spans.items():
        before = bisect.bisect_left(others, (end,))
        if before and start < min(end, others[before - 1][1]):
            names.append(repr(name))
    return ", ".join(names)


def _owner(view: object) -> object:
    """What keeps an array's memory alive, as far as weak references can follow that."""
    base: object = None
    if isinstance(view, np.ndarray | memoryview):
        base = view.base if isinstance(view, np.ndarray) else view.obj
    elif isinstance(view, DenseTensor):
        base = unpacked(view)
    return _owner(base) if type(base).__weakrefoffset__ else view

"""The one path from a session's run to the compiled model, and from its errors back."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from numpy import ndarray

from tensorkiln.compat.onnxruntime.exceptions import Fail, InvalidArgument, RuntimeException, also
from tensorkiln.compat.onnxruntime.feeds import Feeds
from tensorkiln.compat.onnxruntime.options import RunOptions
from tensorkiln.compat.onnxruntime.profiler import Profiler
from tensorkiln.driver.compiled_model import CompiledModel
from tensorkiln.driver.compiler import compile_source
from tensorkiln.driver.inputs import checked_inputs
from tensorkiln.driver.lru import Lru
from tensorkiln.errors import (
    Cancelled,
    Error,
    InputError,
    RunError,
    ShapeError,
    translate_exhaustion,
)
from tensorkiln.runtime.cancellation import NEVER, Cancellation
from tensorkiln.tensor.dtypes import Array

_MAX_ALIASINGS = 4  # each has a copy of the packed weights


class Executor:
    """A small model runs in microseconds, so `run` leaves all that is rare to other methods."""

    def __init__(self, model: CompiledModel, profiler: Profiler | None) -> None:
        self.feeds, self._model, self._profiler = Feeds(model.interface), model, profiler
        self._run: Callable[..., tuple[object, dict[str, Any]]] = model.run
        if profiler:
            self._run = partial(profiler.timed, "model_run", model.run)
        self._all_outputs = tuple(declared.name for declared in model.interface.outputs)
        self._listed, self._output_set = list(self._all_outputs), frozenset(self._all_outputs)
        self._unranked: dict[frozenset[str], Executor] = {}  # by the scalars that it frees
        self._aliasing = Lru[Executor](_MAX_ALIASINGS)

    def run(
        self,
        output_names: Iterable[str] | None,
        feed: Mapping[str, Any],
        options: RunOptions | Cancellation | None,
        into: Mapping[str, Array] | None,
    ) -> list[Any]:
        if output_names is None or (type(output_names) is list and output_names == self._listed):
            names, wanted = self._all_outputs, None
        else:
            names = wanted = self.chosen(output_names)
        if type(feed) is dict:
            for given in feed.values():
                if type(given) is not ndarray or not given.flags.c_contiguous:
                    feed = self.feeds.adapted(feed)
                    break
        else:
            feed = self.feeds.adapted(feed)
        if self._unranked and (other := self._unranked.get(self.feeds.ranked_scalars(feed))):
            return other.run(names, feed, options, into)
        try:
            cancellation = NEVER if options is None else cancellation_of(options)
            _, outputs = self._run(feed, cancellation, into, False, wanted)
        except Exception as error:
            if isinstance(error, InputError) and (other := self._with_scalars_freed(feed)):
                return other.run(names, feed, options, into)
            raise self._translated(error, feed) from None
        if len(names) == 1:
            return [outputs[names[0]]]
        return [outputs[name] for name in names]

    def chosen(self, output_names: Iterable[str] | None) -> tuple[str, ...]:
        """No names stand for all."""
        if isinstance(output_names, str) and output_names:
            fault = f"output_names must be a list, such as [{output_names!r}], or None"
            raise also(TypeError, InputError(fault))
        try:
            names = tuple(output_names or self._all_outputs)
            if self._output_set.issuperset(names):
                return names
        except TypeError:
            fault = f"output_names must be a list of names, not {output_names!r}"
            raise also(TypeError, InputError(fault)) from None
        unknown = next(name for name in names if name not in self._output_set)
        known = ", ".join(map(repr, self._all_outputs))
        fault = f"there is no output {unknown!r}; the model gives {known}"
        raise also(InvalidArgument, InputError(fault))

    def with_aliases(self, aliases: tuple[tuple[str, str], ...]) -> Executor:
        """For the same model, with each of these outputs written over its input."""
        if (executor := self._aliasing.get(aliases)) is None:
            with translate_exhaustion():
                executor = Executor(self._model.with_aliases(aliases), self._profiler)
            self._aliasing.put(aliases, executor)
        return executor

    def _with_scalars_freed(self, feed: Mapping[str, Any]) -> Executor | None:
        """For the same model with no shape declared for the scalars that this feed gives axes."""
        if not (scalars := self.feeds.ranked_scalars(feed)):
            return None
        from tensorkiln.compat.onnxruntime.edits import without_shapes  # it imports onnx

        if (source := without_shapes(self._model.model, scalars)) is None:
            return None
        model = CompiledModel(compile_source(source, self._model.options), self._model.options)
        return self._unranked.setdefault(scalars, Executor(model, self._profiler))

    def _translated(self, error: Exception, feed: Mapping[str, Any]) -> Exception:
        try:
            with translate_exhaustion():
                raise error
        except InputError as fault:
            self.feeds.require_complete(feed)
            return also(Fail if self._admits(feed) else InvalidArgument, fault)
        except RunError as fault:
            return also(InvalidArgument, fault)
        except ShapeError as fault:  # packages still catch what older releases raised for this
            return also(Fail, also(RuntimeException, fault))
        except Error as fault:
            return also(Fail, fault)

    def _admits(self, feed: Mapping[str, Any]) -> bool:
        """ONNX Runtime checks each input alone. If they do not fit together, a node fails."""
        try:
            checked_inputs(feed, self._model.interface)
        except InputError:
            return False
        return True


def cancellation_of(options: RunOptions | Cancellation | None) -> Cancellation:
    """Anything is taken as options, but only the stand-in's can stop a run that has begun."""
    if isinstance(options, Cancellation):
        return options
    if getattr(options, "terminate", False):
        raise Cancelled("the run was cancelled, as its options have `terminate` set")
    return getattr(options, "_cancellation", NEVER)

"""The choices of one compile, which every variant of the program is then built by."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, TypeAlias

from tensorkiln.errors import OptionError, OptionLimitError
from tensorkiln.graph import Graph
from tensorkiln.graph.sizes import MAX_FREE_SIZE
from tensorkiln.runtime.protocol import Backend, Options, Progress, Runner

if TYPE_CHECKING:
    from tensorkiln.passes import Engine

MAX_THREADS = 1024
PRECISIONS = ("fp32", "bf16")

Shapes: TypeAlias = Mapping[str, Sequence[int | None]]


def _cpu(options: Options) -> Backend:
    from tensorkiln.backends.cpu.backend import CpuBackend
    from tensorkiln.backends.cpu.target import chosen_target

    return CpuBackend(chosen_target(options.cpu))


def _reference(options: Options) -> Backend:
    from tensorkiln.backends.reference import ReferenceBackend

    return ReferenceBackend()


def _gpu(device: str, options: Options) -> Backend:
    from tensorkiln.backends.gpu.backend import GpuBackend
    from tensorkiln.backends.gpu.drivers import find_gpu

    return GpuBackend(find_gpu(device))


# The compiler is imported only when it is needed, which a program from the cache is not.
BACKENDS: dict[str, Callable[[Options], Backend]] = {
    "cpu": _cpu,
    "reference": _reference,
    "opencl": partial(_gpu, "opencl"),
    "cuda": partial(_gpu, "cuda"),
}


def no_progress(activity: str, done: int, total: int) -> None:
    """For a compile that nobody watches."""


def checked_progress(progress: Progress | None) -> Progress:
    if progress is not None and not callable(progress):
        raise OptionError(f"progress must be a function, not {progress!r}")
    return progress or no_progress


@dataclass(frozen=True)
class Recipe:
    backend: str
    options: Options
    shapes: dict[str, tuple[int | None, ...]] | None
    cache: bool
    engine: Engine | None
    mmap: bool = False

    @staticmethod
    def checked(
        backend: str,
        options: Options,
        shapes: Shapes | None,
        cache: bool,
        engine: Engine | None = None,
        mmap: bool = False,
    ) -> Recipe:
        engine = None if engine is None else _own_engine(engine)
        choices = [*BACKENDS, *_users_backends(engine)]
        _require_choice("backend", _without_device_number(backend), choices)
        _require_choice("precision", options.precision, PRECISIONS)
        require_flags(cache=cache, mmap=mmap)
        if options.cpu is not None and (backend != "cpu" or not isinstance(options.cpu, str)):
            raise OptionError(f"cpu names a processor for the cpu back end, not {options.cpu!r}")
        threads = whole_number("threads", options.threads, 1, MAX_THREADS)
        seed = whole_number("seed", options.seed, 0, 2**64 - 1)
        return Recipe(
            backend,
            Options(threads, options.precision, seed, options.cpu),
            None if shapes is None else _checked_shapes(shapes),
            cache,
            engine,
            mmap,
        )

    def compiler(self) -> tuple[Backend, Engine]:
        """The back end, and an engine with all the passes that come before it."""
        from tensorkiln.passes.pipeline import add_validation, standard_engine

        backend = self._chosen_backend()
        engine = self.engine.copy() if self.engine else standard_engine()
        if self.engine:
            add_validation(engine, "validate again")  # a user's passes may have broken the graph
        backend.add_stages(engine, self.options)
        return backend, engine

    def build(self, graph: Graph, progress: Progress = no_progress) -> Runner:
        """The graph is used up."""
        backend, engine = self.compiler()
        stages = list(engine.stages)
        engine.add_callbacks(lambda stage, *_: progress(stage, stages.index(stage), len(stages)))
        engine.run(graph)
        return backend.build(graph, self.options, progress)

    def _chosen_backend(self) -> Backend:
        from tensorkiln.backends.delegation import Delegating

        if users := _users_backends(self.engine).get(self.backend):
            return Delegating(self.backend, users, _cpu(self.options))
        return BACKENDS.get(self.backend, partial(_gpu, self.backend))(self.options)


def _users_backends(engine: Engine | None) -> Mapping[str, Any]:
    return getattr(engine, "backends", {})


def _without_device_number(backend: object) -> object:
    """As in "opencl:1"."""
    numbered = isinstance(backend, str) and re.fullmatch("(opencl|cuda):[0-9]+", backend)
    return numbered[1] if numbered else backend


def _own_engine(engine: object) -> Engine:
    from tensorkiln.passes import Engine

    if not isinstance(engine, Engine):
        raise OptionError(f"engine must be a tensorkiln.Engine, not {engine!r}")
    return engine.copy()


def _checked_shapes(shapes: Shapes) -> dict[str, tuple[int | None, ...]]:
    if not isinstance(shapes, Mapping):
        raise OptionError(f"shapes must be a dict from input names to shapes, not {shapes!r}")
    checked = {}
    for name, shape in shapes.items():
        role = f"the shape of {name!r}"
        if not isinstance(shape, tuple | list):
            raise OptionError(f"{role} must be a tuple of sizes, not {shape!r}")
        checked[name] = tuple(
            whole_number(f"a size in {role}", size, 0, MAX_FREE_SIZE, is_limit=True)
            for size in shape
        )
    return checked


def whole_number(
    option: str, given: object, least: int, most: int, is_limit: bool = False
) -> int | None:
    """`is_limit` says that `most` is one of the stated limits."""
    if given is None:
        return None
    complaint = f"{option} must be a whole number from {least} to {most}, not {given!r}"
    if isinstance(given, bool) or not isinstance(given, Integral) or int(given) < least:
        raise OptionError(complaint)
    if int(given) > most:
        raise OptionLimitError(complaint) if is_limit else OptionError(complaint)
    return int(given)


def require_flags(**options: object) -> None:
    for option, given in options.items():
        if not isinstance(given, bool):
            raise OptionError(f"{option} must be True or False, not {given!r}")


def require_amount(option: str, given: object) -> None:
    if not isinstance(given, Real) or not 0 <= float(given) < math.inf:
        raise OptionError(f"{option} must be a finite number that is not negative, not {given!r}")


def _require_choice(option: str, given: object, choices: Collection[str]) -> None:
    if not isinstance(given, str) or given not in choices:
        raise OptionError(f"{option} cannot be {given!r}; it may be {', '.join(choices)}")

"""The choices of one compile, which every variant of the program is then built by."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from numbers import Integral

from tensorkiln.errors import OptionError
from tensorkiln.graph import Graph
from tensorkiln.passes import Engine, standard_engine
from tensorkiln.passes.pipeline import add_validation
from tensorkiln.runtime.protocol import Backend, Options, Progress, Runner

MAX_THREADS = 1024
PRECISIONS = ("fp32", "bf16")


def _cpu() -> Backend:
    from tensorkiln.backends.cpu import CpuBackend  # LLVM is slow to import

    return CpuBackend()


def _reference() -> Backend:
    from tensorkiln.backends.reference import ReferenceBackend

    return ReferenceBackend()


BACKENDS: dict[str, Callable[[], Backend]] = {"cpu": _cpu, "reference": _reference}


def no_progress(activity: str, done: int, total: int) -> None:
    """For a compile that nobody watches."""


@dataclass(frozen=True)
class Recipe:
    backend: str
    options: Options
    engine: Engine | None = None

    @staticmethod
    def checked(
        backend: str, threads: int | None, precision: str, seed: int | None, engine: Engine | None
    ) -> Recipe:
        _require_choice("backend", backend, BACKENDS)
        _require_choice("precision", precision, PRECISIONS)
        if not isinstance(engine, Engine | None):
            raise OptionError(f"engine must be a tensorkiln.Engine, not {engine!r}")
        threads = whole_number("threads", threads, 1, MAX_THREADS)
        seed = whole_number("seed", seed, 0, 2**64 - 1)
        return Recipe(backend, Options(threads, precision, seed), engine and engine.copy())

    def build(self, graph: Graph, progress: Progress = no_progress) -> Runner:
        """The graph is used up."""
        backend = BACKENDS[self.backend]()
        engine = self.engine.copy() if self.engine else standard_engine()
        if self.engine:
            add_validation(engine, "validate again")  # a user's passes may have broken the graph
        backend.add_stages(engine, self.options)
        stages = list(engine.stages)
        engine.add_callbacks(lambda stage, *_: progress(stage, stages.index(stage), len(stages)))
        engine.run(graph)
        return backend.build(graph, self.options, progress)


def whole_number(option: str, given: object, least: int, most: int) -> int | None:
    if given is None:
        return None
    if (
        isinstance(given, bool)
        or not isinstance(given, Integral)
        or not least <= int(given) <= most
    ):
        raise OptionError(f"{option} must be a whole number from {least} to {most}, not {given!r}")
    return int(given)


def _require_choice(option: str, given: object, choices: Collection[str]) -> None:
    if not isinstance(given, str) or given not in choices:
        raise OptionError(f"{option} cannot be {given!r}; it may be {', '.join(choices)}")

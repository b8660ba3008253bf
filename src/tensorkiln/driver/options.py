"""The options of a compile, and the checks of what users give for them."""

from __future__ import annotations

import re
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, TypeAlias

from tensorkiln.errors import OptionError, OptionLimitError
from tensorkiln.graph.sizes import MAX_FREE_SIZE
from tensorkiln.runtime.protocol import Options, Progress

if TYPE_CHECKING:
    from tensorkiln.passes import Engine

MAX_THREADS = 1024
BACKENDS = ("cpu", "reference", "opencl", "cuda")
PRECISIONS = ("fp32", "bf16", "int8")

Shapes: TypeAlias = Mapping[str, Sequence[int | None]]


@dataclass(frozen=True)
class CompileOptions(Options):
    """The back end's options and the driver's own. Every variant of a model is built with them."""

    backend: str = "cpu"
    shapes: dict[str, tuple[int | None, ...]] | None = None
    cache: bool = True
    engine: Engine | None = None
    mmap: bool = False


def checked_options(
    backend: str,
    threads: int | None,
    precision: str,
    cache: bool,
    shapes: Shapes | None = None,
    cpu: str | None = None,
    engine: Engine | None = None,
    seed: int | None = None,
    mmap: bool = False,
) -> CompileOptions:
    engine = None if engine is None else _copied_engine(engine)
    backends = [*BACKENDS, *users_backends(engine)]
    require_choice("backend", _without_device_number(backend), backends)
    require_choice("precision", precision, PRECISIONS)
    require_flags(cache=cache, mmap=mmap)
    if cpu is not None and (backend != "cpu" or not isinstance(cpu, str)):
        raise OptionError(f"cpu names a processor for the cpu back end, not {cpu!r}")
    threads = whole_number("threads", threads, 1, MAX_THREADS)
    seed = whole_number("seed", seed, 0, 2**64 - 1)
    pins = checked_shapes(shapes)
    return CompileOptions(threads, precision, seed, cpu, backend, pins, cache, engine, mmap)


def no_progress(activity: str, done: int, total: int) -> None:
    """For a compile that nobody watches."""


def checked_progress(progress: Progress | None) -> Progress:
    if progress is not None and not callable(progress):
        raise OptionError(f"progress must be a function, not {progress!r}")
    return progress or no_progress


def users_backends(engine: Engine | None) -> Mapping[str, Any]:
    return getattr(engine, "backends", {})


def _without_device_number(backend: object) -> object:
    """As in "opencl:1"."""
    numbered = isinstance(backend, str) and re.fullmatch("(opencl|cuda):[0-9]+", backend)
    return numbered[1] if numbered else backend


def _copied_engine(engine: object) -> Engine:
    from tensorkiln.passes import Engine

    if not isinstance(engine, Engine):
        raise OptionError(f"engine must be a tensorkiln.Engine, not {engine!r}")
    return engine.copy()


def checked_shapes(shapes: Shapes | None) -> dict[str, tuple[int | None, ...]] | None:
    if shapes is None:
        return None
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


def checked_names(option: str, names: object) -> Sequence[str] | None:
    if names is None:
        return None
    if not isinstance(names, list | tuple) or not all(isinstance(it, str) for it in names):
        raise OptionError(f"{option} must be a list of names, not {names!r}")
    return list(dict.fromkeys(names))


def whole_number(
    option: str, given: object, least: int, most: int, is_limit: bool = False
) -> int | None:
    """With `is_limit`, `most` is a documented limit, so passing it is also a `LimitError`."""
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
    if not isinstance(given, Real) or given < 0 or not given <= sys.float_info.max:
        raise OptionError(f"{option} must be a finite number that is not negative, not {given!r}")


def require_choice(option: str, given: object, choices: Collection[str]) -> None:
    if not isinstance(given, str) or given not in choices:
        raise OptionError(f"{option} cannot be {given!r}; it may be {', '.join(choices)}")

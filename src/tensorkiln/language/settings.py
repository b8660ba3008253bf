"""The arguments of `generate` that say how to write, and their checks."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable
from typing import Any, NamedTuple

from tensorkiln.driver.options import whole_number
from tensorkiln.errors import OptionError
from tensorkiln.language.sampling import Sampling


class Settings(NamedTuple):
    max_tokens: int | None
    sampling: Sampling
    seed: int | None
    stops: list[str]


def checked_settings(
    max_tokens: int | None,
    temperature: float | None,
    top_k: int | None,
    top_p: float | None,
    seed: int | None,
    stop: str | Iterable[str] | None,
) -> Settings:
    return Settings(
        whole_number("max_tokens", max_tokens, 0, 2**63 - 1),
        Sampling.checked(temperature, top_k, top_p),
        whole_number("seed", seed, 0, 2**64 - 1),
        _checked_stops(stop),
    )


def _checked_stops(stop: Any) -> list[str]:
    is_one = isinstance(stop, str)
    stops = [] if stop is None else [*stop] if isinstance(stop, Iterable) and not is_one else [stop]
    if not all(isinstance(it, str) and it for it in stops):
        rule = "stop must be a string or a list of strings, and none may be empty"
        raise OptionError(f"{rule}, not {reprlib.repr(stop)}")
    return stops

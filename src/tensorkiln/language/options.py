"""How a language model is to be loaded."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from tensorkiln.driver.options import CompileOptions
from tensorkiln.runtime.protocol import Progress

Tensor: TypeAlias = Any  # a tracer
Architecture: TypeAlias = Callable[[Any, Tensor], Tensor]  # from a `Module` and token ids to logits

QUANTIZATIONS = ("q8", "q4")


class LoadOptions(NamedTuple):
    """A kind of source refuses the `weights` or the `architecture` that it cannot honour."""

    compile: CompileOptions
    progress: Progress
    weights: str | None = None
    architecture: Architecture | None = None

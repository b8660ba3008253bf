"""Arrays of the caller's that stand for a graph's inputs and outputs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from tensorkiln.tensor.dtypes import Array


@dataclass(frozen=True)
class Bindings:
    """Metadata: each run reads the `inputs` that it is not given, and writes the `outputs`."""

    inputs: Mapping[str, Array]
    outputs: Mapping[str, Array]

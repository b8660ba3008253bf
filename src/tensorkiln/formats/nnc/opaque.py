"""An operator that holds one of NNC's commands verbatim."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tensorkiln.errors import UnsupportedError
from tensorkiln.graph import Graph, Origin, TensorType
from tensorkiln.operators import Op
from tensorkiln.tensor.dtypes import Array

ANY_FORMAT, EMPTY_SLOT = 0, -1


@dataclass(frozen=True)
class Opaque(Op):
    """It can be inspected and saved, but not run, for the `reason` given.

    `reads` and `writes` hold the format of the tensor in each of the command's slots; the
    node's inputs and results are those of the slots that are not empty. `info` and `hint` are
    the command's blocks of bytes, in hexadecimal.
    """

    code: int
    types: tuple[TensorType, ...]
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    info: str = ""
    hint: str = ""
    reason: str = ""
    arity = (0, math.inf)
    computes = False
    pure = False

    def infer(self, *inputs: TensorType) -> Sequence[TensorType]:
        return self.types

    def reference(self, *inputs: Array) -> Sequence[Array]:
        raise UnsupportedError(self.reason)


def opaque_reasons(graph: Graph) -> dict[Origin, str]:
    """The commands that cannot be run, here and in nested graphs."""
    nodes = (node for part in graph.walk() for node in part)
    return {node.origin: node.op.reason for node in nodes if isinstance(node.op, Opaque)}


def refuse_opaque_nodes(graph: Graph) -> None:
    if lines := [f"{origin}: {reason}" for origin, reason in opaque_reasons(graph).items()]:
        raise UnsupportedError("\n  ".join(["these commands cannot be run:", *lines]))

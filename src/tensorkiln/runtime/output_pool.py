"""Memory for large outputs. It is used again once the caller has dropped them.

`malloc` gives the pages of a dropped KV cache back to the system, and touching new ones for the
first time takes several times as long as filling them.
"""

from __future__ import annotations

import weakref
from collections import defaultdict, deque
from typing import NamedTuple

import numpy as np

from tensorkiln.runtime.storage import aligned_bytes
from tensorkiln.tensor.dtypes import Array

MIN_POOLED_BYTES = 2**17
_WORTH_POOLING = 2**21  # bytes of all outputs
_MALLOC_KEEPS = 2**25  # bytes at most, and only up to twice its largest block
_GENERATIONS = 2  # a run's outputs are often the next one's inputs


def defeats_malloc(sizes: list[int]) -> bool:
    """Whether outputs need the pool even if these sizes never change. It costs microseconds."""
    total = sum(sizes)
    return total >= _MALLOC_KEEPS or (total >= _WORTH_POOLING and total > 2 * max(sizes))


class _Loan:
    """The base of an output, which lives for as long as any view of that does."""

    def __init__(self, block: Array) -> None:
        self._block, self.__array_interface__ = block, block.__array_interface__


class _Entry(NamedTuple):
    block: Array
    loan: weakref.ref[_Loan]


class OutputPool:
    """It keeps the latest blocks of each output, whether or not they are still in use."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._entries: dict[int, deque[_Entry]] = defaultdict(deque)

    def take(self, output: int, nbytes: int) -> Array:
        """Aligned bytes. `output` is any number that tells the outputs apart."""
        entries = self._entries[output]
        for number, (block, earlier) in enumerate(entries):
            if earlier() is None and nbytes <= len(block) <= 2 * nbytes:
                del entries[number]
                break
        else:
            if len(entries) == _GENERATIONS:
                self.nbytes -= len(entries.popleft().block)
            block = aligned_bytes(nbytes + nbytes // 8)
            self.nbytes += len(block)
        loan = _Loan(block[:nbytes])
        entries.append(_Entry(block, weakref.ref(loan)))
        return np.asarray(loan)

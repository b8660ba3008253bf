"""Which of a binding's outputs are in the very memory of an input, and can be updated in place."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping

import numpy as np

from tensorkiln.driver.donation import span_of, unfit_to_overwrite
from tensorkiln.tensor.dtypes import Array


class Aliasing:
    """A pair counts only if nothing else that is bound overlaps it.

    `aliases` has the names of each output and its input, and `state` their array, by the latter.
    """

    def __init__(self, inputs: Mapping[str, object], outputs: Mapping[str, Array]) -> None:
        places = {_place(it): name for name, it in outputs.items() if it.size}
        pairs = {
            name: output
            for name, it in inputs.items()
            if isinstance(it, np.ndarray) and (output := places.get(_place(it)))
        }
        paired = set(pairs.values())
        others = [it for name, it in outputs.items() if name not in paired]
        others += [it for name in inputs.keys() - pairs.keys() for it in _arrays_in(inputs[name])]
        state = {name: outputs[output] for name, output in pairs.items()}
        unfit = unfit_to_overwrite(state, others)
        self.state = {name: it for name, it in state.items() if name not in unfit}
        self.aliases = tuple(sorted((pairs[name], name) for name in self.state))
        self._spans = [span for span, *_ in places]

    def depends_on(self, given: object) -> bool:
        """Whether to bind or unbind this input could change the pairs."""
        return any(
            low < end and start < high
            for start, end in map(span_of, _arrays_in(given))
            for low, high in self._spans
        )


def _place(array: Array) -> tuple[tuple[int, int], Hashable]:
    return span_of(array), (array.shape, array.dtype, array.flags.c_contiguous)


def _arrays_in(given: object) -> Iterator[Array]:
    """An input may also be a sequence of arrays, or another library's tensor."""
    items = given if isinstance(given, list | tuple) else [given]
    return (np.asarray(it) for it in items if hasattr(it, "__array__"))

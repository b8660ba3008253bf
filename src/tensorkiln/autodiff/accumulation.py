"""Adding up gradients. That of a few elements is added to those elements alone."""

from __future__ import annotations

from tensorkiln.graph import Shape, sizes
from tensorkiln.operators import Term
from tensorkiln.operators.indexing import Put
from tensorkiln.operators.movement import Expand, Pad, Reshape
from tensorkiln.operators.terms import made_by


def summed_to(flow: Term, shape: Shape) -> Term:
    """Undo a broadcast. A free size may be 1 or the whole, which only the run can tell."""
    if flow.rank < len(shape):
        flow = flow.expand(shape)
    if extra := flow.rank - len(shape):
        flow = flow.sum(range(extra))
    pairs = list(enumerate(zip(shape, flow.shape, strict=True)))
    if ones := [axis for axis, (size, whole) in pairs if size == 1 != whole]:
        flow = flow.sum(ones, keepdims=True)
    for axis, (size, whole) in pairs:
        if size not in (1, whole) and whole != 1:
            flow = flow.split_axis(axis, (whole // sizes.maximum(size, 1), size)).sum([axis])
    return flow.expand(shape)


def added(total: Term, flow: Term) -> Term:
    """So the way back through a loop that reads `x[i]` does not pass over all of `x` each round."""
    for dense, sparse in (total, flow), (flow, total):
        if (scatters := _scatters_of(sparse)) is not None:
            for shape, operands in reversed(scatters):
                dense = Put("add")(dense.reshape(shape), *operands)
            return dense.reshape(total.shape)
    return flow + total


def _scatters_of(flow: Term) -> list[tuple[Shape, list[Term]]] | None:
    """If a flow is zeros but for some sums: the shape and operands of each, the last first."""
    scatters = []
    while not _is_zero(flow):
        if reshape := made_by(flow, Reshape):
            (flow,) = reshape[1]
        elif (put := made_by(flow, Put)) and put[0].combine == "add":
            flow, *operands = put[1]
            scatters.append((flow.shape, operands))
        elif operands := _moving_window(flow):
            return [*scatters, (flow.shape, operands)]
        else:
            return None
    return scatters


def _moving_window(flow: Term) -> list[Term]:
    """The gradient of a slice that starts where the data say, as a scatter's operands."""
    pad = made_by(flow, Pad)
    if not pad or not _is_zero(pad[1][1]):
        return []
    before, window = pad[0].before, pad[1][0]
    if all(symbol.low >= 0 for symbol in sizes.symbols_in(before)):  # sizes, not data
        return []
    count = max(axis for axis, width in enumerate(before) if width != 0) + 1
    if window.shape[count:] != flow.shape[count:]:
        return []
    starts = enumerate(before[:count])
    places = [(flow.writer.iota(window.shape[it]) + start).along(it, count) for it, start in starts]
    return [window, *places]


def _is_zero(flow: Term) -> bool:
    while spread := made_by(flow, Expand):
        (flow,) = spread[1]
    return flow.rank == 0 and flow.value.array is not None and flow.value.array == 0

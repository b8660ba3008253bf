"""From the bounds of a slice to its first position and its count."""

from __future__ import annotations

from tensorkiln.graph import sizes
from tensorkiln.graph.sizes import Size


def slice_range(
    size: Size, start: Size | None, stop: Size | None, step: int, starts_inside: bool = False
) -> tuple[Size, Size]:
    """Python's rule. ONNX's is `starts_inside`: a backward slice starts at 0 at the least."""
    first, last = (0, size) if step > 0 else (-1, size - 1)
    entry, exit = (first, last) if step > 0 else (last, first)
    begin = entry if start is None else _from_front(start, size)
    end = exit if stop is None else _from_front(stop, size)
    begin = sizes.maximum(begin, 0) if starts_inside and step < 0 else begin
    position, sign = sizes.clamp(begin, first, last), 1 if step > 0 else -1
    if isinstance(start, sizes.Expr) or isinstance(stop, sizes.Expr):
        span = (sizes.clamp(end, first, last) - position) * sign
    else:  # one flat minimum, so that `x[1:]` and `x[:-1]` get the same count
        span = sizes.minimum(*((b - a) * sign for a in (begin, entry) for b in (end, exit)))
    return position, sizes.maximum(sizes.ceildiv(span, abs(step)), 0)


def _from_front(index: Size, size: Size) -> Size:
    if isinstance(index, int) and abs(index) >= sizes.MAX_FREE_SIZE and not isinstance(size, int):
        return size if index > 0 else -1
    return index + sizes.is_negative(index) * size

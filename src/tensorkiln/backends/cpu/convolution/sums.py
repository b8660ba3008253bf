"""The loop over the terms of a tile of sums."""

from __future__ import annotations

from collections.abc import Iterator

from tensorkiln.backends.cpu import summation
from tensorkiln.backends.cpu.llvm import Val, Variable


def summing_loop(
    start: Val, stop: Val, step: int, sums: list[Variable], block: int | None
) -> Iterator[Val]:
    """Each iteration adds to `sums`, which are compensated after each `block` of iterations."""
    f = start.function
    if block is None:
        with f.loop(start, stop, step) as index:
            yield index
        return
    vector = sums[0].get().type
    totals = f.stack(vector, len(sums))
    addresses = [totals.offset(vector, number) for number in range(len(sums))]
    f.clear(totals, f.integer(len(sums) * vector.nbytes))
    with f.loop(start, stop, block * step) as first:
        with f.loop(first, (first + block * step).min(stop), step) as index:
            yield index
        for address, part in zip(addresses, sums, strict=True):
            total, error = summation.compensated_add(f.load(vector, address), part.get())
            f.store(total, address)
            part.set(error)
    for address, part in zip(addresses, sums, strict=True):
        part.set(f.load(vector, address) + part.get())


def even_part(count: int, limit: int) -> int:
    """The size of the fewest nearly equal parts of at most `limit`."""
    return -(-count // -(-count // limit))

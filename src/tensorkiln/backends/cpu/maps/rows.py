"""Row kernels, such as softmax and the norms: reductions over a row, and then a pass over it.

Each pass waits for the result of the one before, and in a short row that wait takes longer than the
work. So a pass is made over a block of rows at a time, which the processor overlaps.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from tensorkiln.backends.cpu import casts, costs
from tensorkiln.backends.cpu.formulas import evaluate
from tensorkiln.backends.cpu.llvm import Val
from tensorkiln.backends.cpu.maps.strides import PaddedBuffer
from tensorkiln.backends.cpu.points import Point
from tensorkiln.backends.cpu.routine import Routine
from tensorkiln.graph import Symbol, TensorType, sizes
from tensorkiln.schedule import indexing
from tensorkiln.schedule.buffers import Buffer, ravel_index
from tensorkiln.schedule.formulas import (
    Formula,
    Load,
    Reduce,
    Select,
    Store,
    dependencies,
    invariant_reductions,
    postorder,
)

_WORTH_CACHING = 8  # cycles
_BLOCK_ELEMENTS, _MAX_BLOCK_ROWS = 1024, 16


def has_row_passes(body: Formula, row: Sequence[Symbol]) -> bool:
    nodes = postorder([body])
    loops = {it.loops for it in nodes if isinstance(it, Reduce)}
    return loops == {tuple(row)} and not any(isinstance(it, Select) for it in nodes)


class RowPasses:
    """Edits the body, so that costly values, such as a softmax's exponentials, are computed once.

    The first pass that needs one stores it in scratch memory, and later passes load it.
    """

    def __init__(self, routine: Routine, body: Formula, row: Sequence[Symbol]) -> None:
        self._routine, self._row = routine, row
        length = sizes.maximum(indexing.trip_count(row), 1)
        self._height = sizes.clamp(_BLOCK_ELEMENTS // length, 1, _MAX_BLOCK_ROWS)
        self._cached_rows: dict[Buffer, tuple[Val, Val]] = {}  # the first address, and the pitch
        self._body = body
        self._cache_common_subexpressions(body)

    def rows(self, point: Point, loop: Symbol, start: Val, stop: Val) -> Iterator[Point]:
        """Open a loop over the rows, for the last pass. Its points know the reductions' values."""
        f, height = point.f, self._routine.size(self._height)
        results: dict[Formula, Val] = {}  # an array for each, with an element for each row

        def block_rows(first: Val) -> Iterator[tuple[Point, Val]]:
            with f.loop(0, (stop - first).min(height)) as number:
                row = point.at({loop: first + number})
                for buffer, (address, pitch) in self._cached_rows.items():
                    self._routine.thread_local[buffer] = address + number * pitch
                for reduction, array in results.items():
                    type = casts.memory_type(reduction.dtype)
                    value = f.load(type, array.offset(type, number))
                    row.values[reduction] = casts.from_memory(value, reduction.dtype)
                yield row, number

        with f.loop(start, stop, height) as first:
            for reduction in invariant_reductions(self._body, [*point.symbols, loop], self._row):
                array = f.stack(casts.memory_type(reduction.dtype), _MAX_BLOCK_ROWS)
                for row, number in block_rows(first):
                    value = casts.to_memory(evaluate(reduction, row))
                    f.store(value, array.offset(value.type, number))
                results[reduction] = array
            for row, _ in block_rows(first):
                yield row

    def _cache_common_subexpressions(self, body: Formula) -> None:
        needs = dependencies([body])
        roots = [*(it for it in needs if isinstance(it, Reduce)), body]
        passes = list(map(costs.same_loop, roots))
        readers = Counter(part for parts in passes for part in parts)
        cached: dict[Formula, tuple[int, Store, Load]] = {}
        for number, parts in enumerate(passes):
            for part in (it for it in parts if readers[it] == 1):
                for port, operand in enumerate(part.operands):
                    is_shared = readers[operand] > 1 and not needs[operand].isdisjoint(self._row)
                    if is_shared and costs.loop_cycles(operand) >= _WORTH_CACHING:
                        if operand not in cached:
                            cached[operand] = (number, *self._row_buffer(operand, roots[number]))
                        first, store, load = cached[operand]
                        part.operands[port] = store if number == first else load

    def _row_buffer(self, formula: Formula, storing_pass: Formula) -> tuple[Store, Load]:
        """The load has the storing pass as an operand, so that no pass with it comes earlier."""
        routine, shape = self._routine, tuple(loop.limit for loop in self._row)
        buffer = PaddedBuffer(TensorType(formula.dtype, shape))
        vectors = sizes.ceildiv(buffer.type.size, routine.target.lanes) + (len(shape) > 1)
        pitch = vectors * routine.target.lanes * formula.dtype.itemsize
        address = routine.thread_local[buffer] = routine.scratch(pitch * self._height)
        self._cached_rows[buffer] = address, routine.size(pitch)
        routine.mutable.add(buffer)
        indices = (ravel_index(self._row, shape),)
        store = Store(formula.dtype, buffer, operands=[formula], indices=indices)
        return store, Load(formula.dtype, buffer, operands=[storing_pass], indices=indices)

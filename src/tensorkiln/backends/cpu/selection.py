"""Selecting the smallest keys of each row, with a heap whose root is the largest so far.

An *item* is one integer with a key in its high half and a position in its low half, so that ties go
to the first. Few keys are below the root's, so the others are skipped a vector at a time.
"""

from __future__ import annotations

from tensorkiln.backends.cpu.llvm import I1, I64, Operand, Type, Val, Variable
from tensorkiln.backends.cpu.routine import Routine
from tensorkiln.graph import sizes
from tensorkiln.runtime.assembler import Launch
from tensorkiln.schedule.kernels import Selection

_CYCLES_PER_RESULT = 200


def write_selection(routine: Routine, kernel: Selection) -> Launch:
    f, key = routine.f, Type(f"i{kernel.source.type.dtype.bits}")
    count, columns = routine.size(kernel.count), routine.size(kernel.columns)
    lanes, item = routine.target.vector_bytes // key.nbytes, Type(f"i{2 * key.bits}")
    heap = _Heap(routine.scratch((kernel.count + 1) * item.nbytes), item)
    rows = kernel.rows * sizes.minimum(kernel.count, 1)
    work = rows * (kernel.columns // lanes + kernel.count * _CYCLES_PER_RESULT)
    first, last, tasks = routine.split_by_work(rows, work)
    with f.loop(first, last) as row:
        keys = routine.address(kernel.source).offset(key, row * columns)
        results = routine.address(kernel.result).offset(I64, row * count)

        def item_at(position: Val) -> Val:
            high = f.load(key, keys.offset(key, position)).resized(item) << key.bits
            return high | position.resized(item)

        with f.loop(0, count) as position:
            heap[position] = item_at(position)
        heap.build(count)
        with f.loop(count, columns, lanes) as start:
            is_inside = f.numbers(key, range(lanes)) < (columns - start).min(lanes).resized(key)
            vector = f.load(key.times(lanes), keys.offset(key, start), is_inside)
            is_below = is_inside & (vector < (heap[0] >> key.bits).resized(key))
            hits = Variable(is_below.viewed(Type(f"i{lanes}")).resized(I64, signed=False))
            with f.repeat() as leave_if:
                leave_if((left := hits.get()).equals(0))
                hits.set(left & (left - 1))
                found = item_at(start + f.call("llvm.cttz.i64", I64, left, f.constant(I1, 1)))
                with f.when(found < heap[0]):
                    heap.sift_down(found, 0, count)
        with f.loop(0, count) as taken:
            rank = count - 1 - taken
            position = heap.pop(rank).resized(key).resized(I64)
            f.store(position, results.offset(I64, rank))
    return routine.launch("selection", tasks, work)


class _Heap:
    """A binary heap. The lowest integer follows its items, so every parent has two children."""

    def __init__(self, memory: Val, item: Type) -> None:
        self._f, self._memory, self._item = memory.function, memory, item
        self._lowest = self._f.constant(item, -(2 ** (item.bits - 1)))

    def __getitem__(self, place: Operand) -> Val:
        return self._f.load(self._item, self._memory.offset(self._item, place))

    def __setitem__(self, place: Operand, item: Val) -> None:
        self._f.store(item, self._memory.offset(self._item, place))

    def build(self, count: Val) -> None:
        self[count] = self._lowest
        with self._f.loop(0, count // 2) as done:
            parent = count // 2 - 1 - done
            self.sift_down(self[parent], parent, count)

    def pop(self, remaining: Val) -> Val:
        largest, last = self[0], self[remaining]
        self[remaining] = self._lowest
        self.sift_down(last, 0, remaining)
        return largest

    def sift_down(self, item: Val, start: Operand, count: Val) -> None:
        """Put the item in the place of the one at `start`."""
        hole = Variable(self._f.integer(start))
        with self._f.repeat() as leave_if:
            place = hole.get()
            child = 2 * place + 1
            leave_if(child >= count)
            left, right = self[child], self[child + 1]
            leave_if(left.max(right) <= item)
            self[place] = left.max(right)
            hole.set(child + (left < right).resized(I64, signed=False))
        self[hole.get()] = item

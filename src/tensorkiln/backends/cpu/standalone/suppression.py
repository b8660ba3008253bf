"""The kernels of non-maximum suppression.

Boxes are tried in order of their scores, each against a vector of the picked ones at a time. Often
the first few fill the quota, so they are sorted in batches that grow.
"""

from __future__ import annotations

from typing import NamedTuple

from tensorkiln.backends.cpu.llvm import I8, I64, Type, Val, Variable
from tensorkiln.backends.cpu.routine import Routine
from tensorkiln.backends.cpu.standalone.pointers import (
    Pointer,
    first_lanes,
    increment,
    lanes_of,
    operands,
    positions_where,
)
from tensorkiln.backends.cpu.standalone.sorts import Workspace, bytes_per_key
from tensorkiln.backends.cpu.trees.keys import input_keys
from tensorkiln.graph import sizes
from tensorkiln.runtime.assembler import Launch
from tensorkiln.schedule.kernels import OperatorKernel
from tensorkiln.schedule.standalone.suppression import PickBoxes

_GROWTH = 4  # of the batches
_CYCLES_PER_PICK = 100


class _Box(NamedTuple):
    """A coordinate that is NaN makes the area NaN, and such a box overlaps none."""

    top: Val
    left: Val
    bottom: Val
    right: Val
    area: Val

    @staticmethod
    def at(numbers: Pointer, centred: bool) -> _Box:
        y0, x0, y1, x1 = (numbers[it] for it in range(4))
        if centred:
            y0, x0, y1, x1 = y0 - y1 * 0.5, x0 - x1 * 0.5, y0 + y1 * 0.5, x0 + x1 * 0.5
        top, left, bottom, right = y0.min(y1), x0.min(x1), y1.max(y0), x1.max(x0)
        return _Box(top, left, bottom, right, (bottom - top) * (right - left))

    def overlap(self, other: _Box) -> Val:
        """The intersection over the union."""
        height = self.bottom.min(other.bottom) - self.top.max(other.top)
        width = self.right.min(other.right) - self.left.max(other.left)
        shared = height.max(0) * width.max(0)
        return shared / (self.area + other.area - shared)


class _Picked:
    """The boxes so far, as an array for each of their fields."""

    def __init__(self, memory: Pointer, capacity: Val) -> None:
        self._f, self._lanes = memory.f, lanes_of(memory.f, memory.element)
        self._fields = [memory + capacity * number for number in range(len(_Box._fields))]
        self.count = Variable(self._f.integer(0))

    def append(self, box: _Box) -> None:
        place = increment(self.count)
        for field, value in zip(self._fields, box, strict=True):
            field[place] = value

    def suppresses(self, box: _Box, max_overlap: Val) -> Val:
        f, lanes, count = self._f, self._lanes, self.count.get()
        checked, is_hit = Variable(f.integer(0)), Variable(count < 0)
        with f.repeat() as leave_if:
            leave_if((start := increment(checked, lanes)) >= count)
            mask = first_lanes(count - start, lanes)
            others = _Box(*(field.load(start, lanes, mask) for field in self._fields))
            is_hit.set(((others.overlap(box) > max_overlap) & mask).any())
            leave_if(is_hit.get())
        return is_hit.get()


def write_suppression(routine: Routine, kernel: OperatorKernel) -> Launch:
    assert isinstance(kernel.op, PickBoxes)
    f, (boxes, scores, max_overlap, min_score, picks) = routine.f, operands(routine, kernel)
    images, classes, columns = kernel.inputs[1].type.shape
    rows, quota = images * classes, kernel.result.type.shape[2] - 1
    key = Type(f"i{scores.element.bits}")
    work = rows * (columns + quota * _CYCLES_PER_PICK)
    first, last, tasks = routine.split_by_work(rows, work)
    length, most = routine.size(columns), routine.size(quota)
    overlap, floor = max_overlap[0], min_score[0]
    with f.loop(first, last) as row:
        own_boxes = boxes + row // routine.size(classes) * length * 4
        own_scores, result = scores + row * length, picks + row * (most + 1)

        def array(element: Type, per_box: int = 1) -> Pointer:
            nbytes = columns * per_box * element.nbytes
            return Pointer(routine.scratch_of(row, rows, nbytes), element)

        keys, numbers, order = array(key), array(I64), array(I64)
        fields, memory = array(boxes.element, len(_Box._fields)), array(I8, bytes_per_key(key))
        candidates = Variable(f.integer(0))
        for number in positions_where(own_scores, length, lambda it: it > floor):
            place = increment(candidates)
            keys[place], numbers[place] = -input_keys(own_scores.viewed(key)[number]), number
        picked, tried, total = _Picked(fields, most), Variable(f.integer(0)), candidates.get()
        with f.repeat() as finish_if:
            finish_if(tried.get().equals(total) | picked.count.get().equals(most))
            batch = (_GROWTH * tried.get()).max(2 * most).min(total)
            Workspace(memory.address, key, length).select(keys, total, batch, order)
            with f.repeat() as leave_if:
                leave_if(tried.get().equals(batch) | picked.count.get().equals(most))
                number = numbers[order[increment(tried)]]
                box = _Box.at(own_boxes + 4 * number, kernel.op.centred)
                with f.when(~picked.suppresses(box, overlap)):
                    picked.append(box)
                    result[picked.count.get()] = number
        result[0] = picked.count.get()
    return routine.launch("suppression", tasks, work)


def write_picks(routine: Routine, kernel: OperatorKernel) -> Launch:
    f, (picks, ends, result) = routine.f, operands(routine, kernel)
    images, classes, width = kernel.inputs[0].type.shape
    work = images * classes + kernel.result.type.size
    first, last, tasks = routine.split_by_work(sizes.product([images, classes]), work)
    with f.loop(first, last) as row:
        own, kinds = picks + row * routine.size(width), routine.size(classes)
        count = own[0]
        triples = result + 3 * (ends[row] - count)
        with f.loop(0, count) as number:
            for column, value in enumerate((row // kinds, row % kinds, own[number + 1])):
                triples[3 * number + column] = value
    return routine.launch("listing", tasks, work)

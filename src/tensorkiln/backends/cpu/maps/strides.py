"""Loads at small strides. A gather takes a cycle or two a lane, and a shuffle half a cycle."""

from __future__ import annotations

import dataclasses

from tensorkiln.backends.cpu import casts, costs
from tensorkiln.backends.cpu.llvm import Val
from tensorkiln.backends.cpu.points import Point
from tensorkiln.schedule.buffers import Buffer
from tensorkiln.schedule.formulas import Access


class PaddedBuffer(Buffer):
    """Scratch memory with room for whole vectors.

    It is used without masks, as a load cannot take its value from a masked store under way.
    """


class ShufflingPoint(Point):
    """It loads the whole vectors that the lanes' elements lie in, and picks those out."""

    def store(self, access: Access, value: Val) -> None:
        Point.store(self._for(access), access, value)

    def load(self, access: Access) -> Val:
        stride, lanes = costs.shuffled_stride(self._stride(access.offset)), self.lanes
        has_masked_loads = access.dtype.bits >= 32 or self.routine.target.has_avx512
        if stride is None or (self.mask is not None and not has_masked_loads):
            return Point.load(self._for(access), access)
        places = range(0, lanes * stride, stride)
        last = max(places) + 1 - lanes  # so that nothing beyond the elements is read
        value = self.f.constant(casts.memory_type(access.dtype).times(lanes), 0)
        for start in (*range(min(places), last, lanes), last):
            span = range(start, start + lanes)
            picks = [lanes + at - start if at in span else lane for lane, at in enumerate(places)]
            value = value.shuffle(self._load_span(access, span, places), picks)
        return casts.from_memory(value, access.dtype)

    def _for(self, access: Access) -> Point:
        is_padded = isinstance(access.buffer, PaddedBuffer) and not self.arbitrary_mask
        return dataclasses.replace(self, mask=None) if is_padded else self

    def _load_span(self, access: Access, span: range, places: range) -> Val:
        """Both ranges count elements from lane 0's. An element takes the mask of its lane."""
        address = self.address(access).offset(casts.memory_type(access.dtype), span.start)
        if (mask := self.mask) is not None:
            owners = [places.index(at) if at in places else self.lanes for at in span]
            mask = mask.shuffle(mask.like(0), owners)
        return self._load(access, self._safe(address), self.lanes, mask)

"""The operators whose kernels take them just as they are."""

from __future__ import annotations

from tensorkiln.operators import Op, Term
from tensorkiln.operators.linalg import Det
from tensorkiln.operators.sampling import Interpolate
from tensorkiln.operators.selection import SearchSorted
from tensorkiln.passes.rewriter import Outcome
from tensorkiln.schedule.preparation import own_kernels
from tensorkiln.schedule.primitives import Standalone


class Elimination(Det, Standalone):
    pass


class Interpolation(Interpolate, Standalone):
    pass


class BinarySearch(SearchSorted, Standalone):
    pass


_KERNELS: dict[type[Op], Op] = {
    Det: Elimination(),
    Interpolate: Interpolation(),
    SearchSorted: BinarySearch(),
}


@own_kernels.on(*_KERNELS)
def take_as_it_is(op: Op, *inputs: Term) -> Outcome:
    return _KERNELS[type(op)](*inputs)

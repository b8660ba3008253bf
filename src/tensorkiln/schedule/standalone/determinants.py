"""`Det` by elimination."""

from __future__ import annotations

from tensorkiln.operators import Term
from tensorkiln.operators.linalg import Det
from tensorkiln.passes.rewriter import Outcome
from tensorkiln.schedule.preparation import own_kernels
from tensorkiln.schedule.primitives import Standalone


class Elimination(Det, Standalone):
    pass


@own_kernels.on(Det)
def eliminate(op: Det, x: Term) -> Outcome:
    return Elimination()(x)

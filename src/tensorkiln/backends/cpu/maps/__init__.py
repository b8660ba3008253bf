"""Map kernels: elementwise work, copies, pooling, and row kernels such as softmax and the norms.

`tasks` chooses a kernel's form, and the others write it:

    nests       The plain form: a nest of loops, whose last one is vectorised
    rows        The passes of a row kernel, and the values that they share
    borders     Keeps the tests for padding out of the interior
    unrolling   Writes out short loops, so that a long one is left to vectorise
    strides     Loads at small strides, by shuffles rather than gathers
    tiles       Kernels that transpose, a tile at a time

`substitution` has the edits of formulas that they share.
"""

from tensorkiln.backends.cpu.maps.nests import MapWriter, row_ranges
from tensorkiln.backends.cpu.maps.tasks import write_map

__all__ = ["MapWriter", "row_ranges", "write_map"]

"""What one rank holds of a tensor that the team factors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tensorkiln.distributed.grid import own_cell
from tensorkiln.distributed.rows import SharedRows
from tensorkiln.distributed.shares import share_of
from tensorkiln.distributed.team import Team, fingerprint
from tensorkiln.factorization.compression import CompressedTensor, compressed, used_rows
from tensorkiln.tensor.dtypes import DType
from tensorkiln.tensor.sparse import SparseTensor, adopted


class Part(NamedTuple):
    entries: CompressedTensor
    modes: list[SharedRows]


def own_part(
    tensor: SparseTensor, team: Team, grid: Sequence[int], dtype: DType, threads: int
) -> Part:
    if team.size == 1:
        with team.together():
            entries = compressed(tensor, dtype, threads)
        return Part(entries, [SharedRows(team, rows) for rows in entries.rows])
    cell = own_cell(_without_copies(tensor, team), grid, team)
    with team.together():
        used = used_rows(cell)
    modes = [SharedRows(team, rows) for rows in used]
    with team.together():
        entries = CompressedTensor(cell, [mode.indices for mode in modes], dtype, threads)
    return Part(entries, modes)


def _without_copies(tensor: SparseTensor, team: Team) -> SparseTensor:
    """Ranks that have each loaded the whole tensor mean that tensor, and not a multiple of it."""
    arrays = [*tensor.indices, tensor.values]
    signatures = team.gather(None if tensor.ranks > 1 else fingerprint(arrays))
    if None in signatures or len(set(signatures)) > 1:
        return tensor
    share = share_of(team.rank, team.size, tensor.nnz)
    own = slice(share.start, share.stop)
    return adopted(tensor.indices[:, own], tensor.values[own], tensor.shape, team.size)

"""Compare the formulas of docs/sparse.md with measured bytes. Run it under mpiexec."""

from __future__ import annotations

import argparse
import tracemalloc
from pathlib import Path

import numpy as np
from mpi4py import MPI
from sparse_costs import RANK, Costs, costs, print_table

import tensorkiln as tk
from tensorkiln.distributed.communicator import open_communicator
from tensorkiln.distributed.partition import default_grid, distribute_nonzeros


class CountingComm(MPI.Intracomm):
    """Counts the bytes of this rank's point-to-point sends. Its duplicates count too."""

    sent = 0

    def Isend(self, buffer: np.ndarray, dest: int) -> MPI.Request:
        CountingComm.sent += buffer.nbytes
        return super().Isend(buffer, dest)


def measured(share: tk.sparse.SparseTensor, comm: MPI.Intracomm) -> Costs:
    """The result's factors go to rank 0, and are left out."""
    marks = []

    def mark(_: tk.sparse.Iteration) -> None:
        marks.append((*tracemalloc.get_traced_memory(), CountingComm.sent))

    CountingComm.sent = 0
    tracemalloc.start()
    tk.sparse.cpd(share, RANK, max_iters=2, tol=0, comm=comm, root=0, progress=mark)
    result = 0 if comm.rank else 8 * RANK * sum(share.shape)
    (_, _, sent_first), (held, peak, sent_second) = marks
    each = sent_second - sent_first
    return Costs(held - result, peak - result, sent_first - each, each)


def predicted(share: tk.sparse.SparseTensor, comm: MPI.Intracomm, path: Path) -> Costs:
    with open_communicator(comm) as communicator:
        cell = distribute_nonzeros(
            share, default_grid(share.shape, communicator.size), communicator
        )
    return costs(cell.nnz, _rows_of(cell), _rows_of(tk.sparse.load(path)), comm.size)


def _rows_of(tensor: tk.sparse.SparseTensor) -> np.ndarray:
    return np.array([len(np.unique(indices)) for indices in tensor.indices])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tensor", type=Path, help="a .bin file, such as sparse.py makes")
    path, comm = parser.parse_args().tensor, CountingComm(MPI.COMM_WORLD)
    tk.sparse.cpd(tk.sparse.load(path, comm), RANK, max_iters=1, comm=comm)  # compiles the kernels
    share = tk.sparse.load(path, comm)
    formulas = comm.gather(predicted(share, comm, path))
    measurements = comm.gather(measured(share, comm))
    if comm.rank == 0:
        columns = {
            "Formula, mean": np.mean(formulas, axis=0),
            "Measured, mean": np.mean(measurements, axis=0),
            "Measured, most": np.max(measurements, axis=0),
        }
        print_table({heading: Costs(*column) for heading, column in columns.items()})


if __name__ == "__main__":
    main()

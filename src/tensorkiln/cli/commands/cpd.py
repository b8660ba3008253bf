"""`tensorkiln cpd`: factor a sparse tensor. Its flags and output files follow SPLATT's."""

from __future__ import annotations

import os
import time
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import tensorkiln as tk
from tensorkiln.cli import options
from tensorkiln.cli.files import read_standard_input
from tensorkiln.cli.terminal import echo
from tensorkiln.distributed.communicator import launched_world, open_communicator
from tensorkiln.formats.overwrite_guard import require_unused
from tensorkiln.runtime.text_format import format_seconds

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

    from tensorkiln.sparse import Iteration, SparseTensor

_DTYPES = {"fp64": "float64", "fp32": "float32"}


def cpd(
    tensor: Annotated[
        Path, typer.Argument(help="A .bin, .tns or .tns.gz file.", show_default=False)
    ],
    rank: Annotated[int, typer.Option("--rank", "-r", help="The number of components.")] = 10,
    iters: Annotated[int, typer.Option("--iters", "-i", help="The most iterations.")] = 50,
    tol: Annotated[float, typer.Option(help="Stop when the fit changes by less.")] = 1e-5,
    threads: Annotated[
        int | None, typer.Option("--threads", "-t", help="For each rank; by default, its cores.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Of the random first factors.")] = 0,
    stem: Annotated[
        str | None, typer.Option("--stem", "-s", help="Write STEM.lambda.mat and so on.")
    ] = None,
    nowrite: Annotated[bool, typer.Option("--nowrite", help="Write no files.")] = False,
    grid: Annotated[
        str | None, typer.Option("--distribute", "-d", metavar="2x2x1", help="The grid of ranks.")
    ] = None,
    base: options.Base = None,
    precision: Annotated[str, typer.Option(help="fp64 or fp32.")] = "fp64",
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Also time each phase.")] = False,
    reg: Annotated[float, typer.Option(hidden=True)] = 0,
    csf: Annotated[str | None, typer.Option(hidden=True)] = None,
    tile: Annotated[bool, typer.Option("--tile", hidden=True)] = False,
) -> None:
    """Factor a sparse tensor by CP-ALS. Under mpiexec, the ranks do it together."""
    comm = launched_world()
    is_root = comm is None or comm.Get_rank() == 0
    with _errors_on_root(comm):
        if precision not in _DTYPES:
            raise tk.OptionError(f"precision cannot be {precision!r}; it may be fp64, fp32")
        layers = None if grid is None else _parse_grid(grid)
        if reg or csf or tile:
            warnings.warn("--reg, --csf and --tile have no effect", tk.Notice, stacklevel=1)
        with open_communicator(comm) as communicator, _timed("loading", verbose and is_root):
            with communicator.fail_together():
                if is_root and not nowrite:
                    _require_folder(stem)
                source = read_standard_input() if is_root and str(tensor) == "-" else tensor
            entries = tk.sparse.load(source, comm, base=options.parse_base(base))
            with communicator.fail_together():
                if is_root and not nowrite:
                    _require_unused(stem, entries.ndim)
        heading = f"{tensor}: {_describe(entries, comm)}"
        if is_root:
            echo(heading, style="bold")
        with _timed("factoring", verbose and is_root):
            result = tk.sparse.cpd(
                entries,
                rank,
                max_iters=iters,
                tol=tol,
                threads=threads,
                comm=comm,
                seed=seed,
                dtype=_DTYPES[precision],
                progress=_show_iteration if is_root else None,
                grid=layers,
                root=0,
            )
    if is_root:
        echo(f"Final fit: {result.fit:.5f}")
    if is_root and not nowrite:
        with _timed("writing", verbose):
            echo(f"wrote {', '.join(map(str, tk.sparse.save_factors(result, stem)))}")


def _parse_grid(argument: str) -> list[int]:
    sizes = argument.lower().split("x")
    if not all(size.isdecimal() for size in sizes):
        raise tk.OptionError(f"a grid is given as 2x2x1, not as {argument!r}")
    return list(map(int, sizes))


def _require_folder(stem: str | None) -> None:
    """Fail now, not after hours of work, if the factors cannot be written."""
    folder = os.path.dirname(stem or "") or "."
    if not (os.path.isdir(folder) and os.access(folder, os.W_OK)):
        raise tk.OptionError(f"cannot write the factors: {folder} is not a writable folder")


def _require_unused(stem: str | None, modes: int) -> None:
    from tensorkiln.formats.sparse.writer import matrix_paths  # slow to import

    for path in matrix_paths(stem, modes):
        require_unused(path)


def _describe(share: SparseTensor, comm: Intracomm | None) -> str:
    sizes = " x ".join(map(str, share.shape))
    if comm is None:
        return f"{sizes}, {share.nnz:,} entries"
    return f"{sizes}, {comm.allreduce(share.nnz):,} entries, on {share.ranks} ranks"


def _show_iteration(iteration: Iteration) -> None:
    number, fit, change, seconds = iteration
    echo(f"  its = {number:3} ({seconds:.3f}s)  fit = {fit:.5f}  delta = {change:+.4e}")


@contextmanager
def _timed(activity: str, is_shown: bool) -> Iterator[None]:
    started = time.perf_counter()
    yield
    if is_shown:
        echo(f"{activity} took {format_seconds(time.perf_counter() - started)}")


@contextmanager
def _errors_on_root(comm: Intracomm | None) -> Iterator[None]:
    """All ranks raise the same errors and notices, so only rank 0 prints them."""
    if comm is None:
        yield
        return
    if comm.Get_rank():
        warnings.simplefilter("ignore", tk.Notice)
    try:
        yield
    except tk.Error:
        if comm.Get_rank():
            raise typer.Exit(1) from None
        raise
    except KeyboardInterrupt:  # ranks that are blocked in MPI never see the signal
        comm.Abort(130)
    except Exception:  # only this rank failed, and the others would wait for it forever
        traceback.print_exc()
        comm.Abort(1)

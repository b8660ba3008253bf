"""Sparse tensors, in SPLATT's binary format or as text."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import tensorkiln as tk
from tensorkiln.cli.kinds.base import Choices, Kind
from tensorkiln.cli.opening import GivenFile
from tensorkiln.cli.terminal import say, show_table
from tensorkiln.formats.sparse.files import TEXT_SUFFIXES, SparseFile
from tensorkiln.tensor.sparse import SparseTensor, slice_sizes

_OUTPUT_SUFFIXES = (".bin", *TEXT_SUFFIXES, ".txt")


class TensorFile(NamedTuple):
    source: SparseFile
    tensor: SparseTensor


def recognises(given: GivenFile) -> bool:
    """Text has no magic number, so the kinds that have one are asked first."""
    return not given.is_database and SparseFile.of(given.content).looks_like_tensor()


def read(given: GivenFile, choices: Choices) -> TensorFile:
    """Loading checks all that can be checked."""
    return TensorFile(
        SparseFile.of(given.content), tk.sparse.load(given.content, base=choices.base)
    )


def convert(given: GivenFile, destination: Path, choices: Choices) -> None:
    tensor = read(given, choices).tensor
    if not destination.name.lower().removesuffix(".gz").endswith(_OUTPUT_SUFFIXES):
        raise tk.OptionError(f"a sparse tensor goes to .bin, .tns or .tns.gz, not to {destination}")
    tk.sparse.save(tensor, destination)


def summarise(file: TensorFile) -> dict[str, Any]:
    source, tensor = file
    summary: dict[str, Any] = {"format": "SPLATT binary" if source.is_binary() else "SPLATT text"}
    if source.is_binary():
        summary |= {"index_width": tensor.indices.itemsize, "value_width": tensor.values.itemsize}
    finite = tensor.values[np.isfinite(tensor.values)]
    return summary | {
        "shape": list(tensor.shape),
        "nnz": tensor.nnz,
        "density": tensor.nnz / max(math.prod(tensor.shape), 1),
        "empty_slices": [
            size - len(slice_sizes(tensor, mode)[0]) for mode, size in enumerate(tensor.shape)
        ],
        "lowest": float(finite.min()) if finite.size else None,
        "highest": float(finite.max()) if finite.size else None,
        "not_finite": tensor.nnz - finite.size,
    }


def show(file: TensorFile) -> None:
    summary = summarise(file)
    say(f"sparse tensor: {summary['format']}", style="bold")
    facts = [("entries", f"{summary['nnz']:,}"), ("density", f"{summary['density']:.3g}")]
    if summary["lowest"] is not None:
        facts.append(("values", f"{summary['lowest']:g} to {summary['highest']:g}"))
    if summary["not_finite"]:
        facts.append(("NaN or infinite", f"{summary['not_finite']:,}"))
    if "index_width" in summary:
        facts.append(
            ("widths", "{index_width}-byte indices, {value_width}-byte values".format(**summary))
        )
    show_table(("", ""), facts)
    say("")
    modes = enumerate(zip(summary["shape"], summary["empty_slices"], strict=True))
    rows = [(mode, f"{size:,}", f"{empty:,}") for mode, (size, empty) in modes]
    show_table(("mode", "size", "empty slices"), rows)


KIND = Kind("a sparse tensor", recognises, read, summarise, show, convert=convert, takes=("base",))

"""Sparse tensors, in SPLATT's binary format or as text."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import numpy as np

import tensorkiln as tk
from tensorkiln.cli.files import FileArgument
from tensorkiln.cli.kinds.base import FileKind
from tensorkiln.cli.terminal import echo, echo_table
from tensorkiln.formats.sparse.files import TEXT_SUFFIXES, SparseFile
from tensorkiln.tensor.sparse import SparseTensor, slice_sizes

_OUTPUT_SUFFIXES = (".bin", *TEXT_SUFFIXES, ".txt")


class SparseTensorFile(FileKind):
    name = "a sparse tensor"
    accepted_options = ("base",)

    @staticmethod
    def recognises(file: FileArgument) -> bool:
        return not file.is_database and SparseFile.of(file.content).looks_like_tensor()

    def summary(self) -> dict[str, Any]:
        is_binary, tensor = SparseFile.of(self.file.content).is_binary(), self._load()
        summary: dict[str, Any] = {"format": "SPLATT binary" if is_binary else "SPLATT text"}
        if is_binary:
            summary.update(index_width=tensor.indices.itemsize, value_width=tensor.values.itemsize)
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

    def show(self) -> None:
        summary = self.summary()
        echo(f"sparse tensor: {summary['format']}", style="bold")
        facts = [("entries", f"{summary['nnz']:,}"), ("density", f"{summary['density']:.3g}")]
        if summary["lowest"] is not None:
            facts.append(("values", f"{summary['lowest']:g} to {summary['highest']:g}"))
        if summary["not_finite"]:
            facts.append(("NaN or infinite", f"{summary['not_finite']:,}"))
        if "index_width" in summary:
            widths = "{index_width}-byte indices, {value_width}-byte values".format(**summary)
            facts.append(("widths", widths))
        echo_table(("", ""), facts)
        echo("")
        modes = enumerate(zip(summary["shape"], summary["empty_slices"], strict=True))
        rows = [(mode, f"{size:,}", f"{empty:,}") for mode, (size, empty) in modes]
        echo_table(("mode", "size", "empty slices"), rows)

    def verify(self) -> None:
        self._load()

    def convert(self, destination: Path) -> None:
        tensor = self._load()
        if not destination.name.lower().removesuffix(".gz").endswith(_OUTPUT_SUFFIXES):
            raise tk.OptionError(
                f"a sparse tensor goes to .bin, .tns or .tns.gz, not to {destination}"
            )
        tk.sparse.save(tensor, destination)

    def _load(self) -> SparseTensor:
        return tk.sparse.load(self.file.content, base=self.options.base)

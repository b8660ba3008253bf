"""Writing a tensor in the format that the file's name implies, and a decomposition's matrices."""

from __future__ import annotations

import gzip
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO, cast

import numpy as np

from tensorkiln.errors import OptionError
from tensorkiln.formats.output_files import replacing
from tensorkiln.formats.sparse.binary import header_for, write_binary
from tensorkiln.formats.sparse.text import write_text
from tensorkiln.tensor.dtypes import Array
from tensorkiln.tensor.sparse import SparseTensor

_GZIP_LEVEL = 6  # that of the gzip command; Python's own default is several times slower


def save_tensor(
    tensor: SparseTensor, path: Path, header: bool, index_width: int | None, value_width: int | None
) -> None:
    name = path.name.lower()
    if name.endswith(".bin.gz"):
        raise OptionError(f"cannot write {path}: only text is gzipped, as in .tns.gz")
    if name.endswith(".bin"):
        if header:
            raise OptionError(f"header=True is for text, and {path} is binary")
        chosen = header_for(tensor, index_width, value_width)
        with replacing(path) as file:
            write_binary(tensor, chosen, file)
        return
    if (index_width, value_width) != (None, None):
        raise OptionError(f"widths are for .bin files, and {path} is text")
    with replacing(path) as file, ExitStack() as stack:
        if name.endswith(".gz"):
            compressor = gzip.GzipFile("", "wb", _GZIP_LEVEL, file, mtime=0)
            file = cast(BinaryIO, stack.enter_context(compressor))
        write_text(tensor, file, header)


def matrix_paths(stem: str | None, modes: int) -> list[Path]:
    """SPLATT's names for the weights and for each factor. A stem that ends in / is a folder."""
    prefix = stem or ""
    if prefix and not prefix.endswith(("/", "\\")):
        prefix += "."
    names = ["lambda", *(f"mode{mode + 1}" for mode in range(modes))]
    return [Path(f"{prefix}{name}.mat") for name in names]


def save_matrices(weights: Array, factors: Sequence[Array], stem: str | None) -> list[Path]:
    """No file is replaced before all are written."""
    paths = matrix_paths(stem, len(factors))
    patterns = ["%e", *["%+.8e " * len(weights)] * len(factors)]
    with ExitStack() as pending:
        for path, matrix, pattern in zip(paths, [weights, *factors], patterns, strict=True):
            file = pending.enter_context(replacing(path))
            np.savetxt(file, matrix, pattern)
            file.flush()  # so that a full disk fails before any file is replaced
    return paths

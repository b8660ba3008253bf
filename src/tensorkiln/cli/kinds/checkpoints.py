"""Named tensors, in an NNC checkpoint or in an .npz file."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import tensorkiln as tk
from tensorkiln.api.stores import load_checkpoint, save_checkpoint
from tensorkiln.cli.arrays import read_arrays, write_arrays
from tensorkiln.cli.files import FileArgument
from tensorkiln.cli.kinds.base import FileKind
from tensorkiln.cli.terminal import echo, echo_table
from tensorkiln.formats.input_files import InputFile
from tensorkiln.formats.nnc import checkpoints, database
from tensorkiln.formats.nnc.checkpoints import Entry
from tensorkiln.formats.output_files import replacing
from tensorkiln.graph import TensorType
from tensorkiln.runtime.text_format import format_bytes
from tensorkiln.tensor.dtypes import Array

_ZIP_MAGIC = b"PK"


def has_checkpoint(file: FileArgument) -> bool:
    """Whether the file is a database that holds a checkpoint, with or without a graph."""
    if not file.is_database:
        return False
    with database.reading(InputFile(file.content)) as connection:
        return checkpoints.has_tensors(connection)


class Checkpoint(FileKind):
    name = "a checkpoint"
    accepted_options = ("palette", "strict_nnc")

    @staticmethod
    def recognises(file: FileArgument) -> bool:
        if not file.is_database:
            return file.head.startswith(_ZIP_MAGIC)
        with database.reading(InputFile(file.content)) as connection:
            return checkpoints.is_checkpoint(connection)

    def summary(self) -> dict[str, Any]:
        tensors = [
            {
                "name": it.name,
                "dtype": it.type.dtype.name,
                "shape": it.type.shape,
                "palette": it.palette and {"bits": it.palette.bits, "block": it.palette.block},
                "bytes": it.nbytes,
            }
            for it in self._entries()
        ]
        return {"tensors": tensors}

    def show(self) -> None:
        entries = self._entries()
        total = format_bytes(sum(entry.nbytes for entry in entries))
        echo(f"a checkpoint of {len(entries)} tensors, {total}", style="bold")
        rows = [
            (it.name, it.type, f"{it.palette.bits}-bit palettes" if it.palette else "")
            for it in entries
        ]
        echo_table(("name", "type", "stored as"), rows)

    def verify(self) -> None:
        if not self.file.is_database:
            self._entries()
            return
        source = InputFile(self.file.content)
        database.check_integrity(source)
        for _ in checkpoints.read_checkpoint(source):
            pass

    def convert(self, destination: Path) -> None:
        """Between databases, existing palettes are kept unless --palette is given."""
        if destination.suffix.lower() in (".onnx", ".kiln", ".npy", ".tns"):
            raise tk.OptionError(f"a checkpoint goes to .npz or .sqlite3, not to {destination}")
        if destination.suffix.lower() == ".npz":
            if self.options.palette is not None:
                raise tk.OptionError("an .npz file cannot hold palettes")
            with replacing(destination) as file:
                write_arrays(file, self._arrays())
        elif self.file.is_database and self.options.palette is None:
            nbytes = sum(entry.nbytes for entry in self._entries())
            tensors = partial(checkpoints.read_checkpoint, InputFile(self.file.content))
            checkpoints.write_checkpoint(tensors, destination, nbytes)
        else:
            save_checkpoint(self._arrays(), destination, palette_bits=self.options.palette)

    def _entries(self) -> list[Entry]:
        if self.file.is_database:
            return checkpoints.list_checkpoint(InputFile(self.file.content))
        return [Entry(name, TensorType.of(it)) for name, it in self._arrays().items()]

    def _arrays(self) -> dict[str, Array]:
        if self.file.is_database:
            return load_checkpoint(self.file.content)
        if isinstance(self.file.content, bytes):
            raise tk.OptionError("give an .npz file by its path")
        return read_arrays([str(self.file.content)])

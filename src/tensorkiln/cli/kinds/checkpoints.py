"""Named tensors, in an NNC checkpoint or in an .npz file."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import tensorkiln as tk
from tensorkiln.api.storing import load_checkpoint, save_checkpoint
from tensorkiln.cli.arrays import read_inputs, write_outputs
from tensorkiln.cli.kinds.base import Choices, Kind
from tensorkiln.cli.opening import GivenFile
from tensorkiln.cli.terminal import say, show_table
from tensorkiln.formats.input_files import InputFile
from tensorkiln.formats.nnc import checkpoints, database
from tensorkiln.formats.nnc.checkpoints import Entry
from tensorkiln.formats.output_files import replacing
from tensorkiln.graph import TensorType
from tensorkiln.runtime.text_format import format_bytes
from tensorkiln.tensor.dtypes import Array

_ZIP_MAGIC = b"PK"


def recognises(given: GivenFile) -> bool:
    if not given.is_database:
        return given.head.startswith(_ZIP_MAGIC)
    with database.reading(InputFile(given.content)) as connection:
        return checkpoints.is_checkpoint(connection)


def is_in_store(given: GivenFile) -> bool:
    """Whether it is a database with a checkpoint, and perhaps a graph."""
    if not given.is_database:
        return False
    with database.reading(InputFile(given.content)) as connection:
        return checkpoints.has_tensors(connection)


def read_entries(given: GivenFile) -> list[Entry]:
    if given.is_database:
        return checkpoints.list_checkpoint(InputFile(given.content))
    return [Entry(name, TensorType.of(it)) for name, it in _arrays(given).items()]


def summarise(entries: Sequence[Entry]) -> dict[str, Any]:
    tensors = [
        {
            "name": it.name,
            "dtype": it.type.dtype.name,
            "shape": it.type.shape,
            "palette": it.palette and {"bits": it.palette.bits, "block": it.palette.block},
            "bytes": it.nbytes,
        }
        for it in entries
    ]
    return {"tensors": tensors}


def show(entries: Sequence[Entry]) -> None:
    total = format_bytes(sum(entry.nbytes for entry in entries))
    say(f"a checkpoint of {len(entries)} tensors, {total}", style="bold")
    rows = [
        (it.name, it.type, f"{it.palette.bits}-bit palettes" if it.palette else "")
        for it in entries
    ]
    show_table(("name", "type", "stored as"), rows)


def verify(given: GivenFile) -> None:
    if not given.is_database:
        read_entries(given)
        return
    source = InputFile(given.content)
    database.check_integrity(source)
    for _ in checkpoints.read_checkpoint(source):
        pass


def convert(given: GivenFile, destination: Path, choices: Choices) -> None:
    """From one checkpoint to another, palettes stay as they are unless new ones are asked for."""
    if destination.suffix.lower() in (".onnx", ".kiln", ".npy", ".tns"):
        raise tk.OptionError(f"a checkpoint goes to .npz or .sqlite3, not to {destination}")
    if destination.suffix.lower() == ".npz":
        if choices.palette is not None:
            raise tk.OptionError("an .npz file cannot hold palettes")
        with replacing(destination) as file:
            write_outputs(file, _arrays(given))
    elif given.is_database and choices.palette is None:
        nbytes = sum(entry.nbytes for entry in read_entries(given))
        tensors = partial(checkpoints.read_checkpoint, InputFile(given.content))
        checkpoints.write_checkpoint(tensors, destination, nbytes)
    else:
        save_checkpoint(_arrays(given), destination, palette_bits=choices.palette)


def _arrays(given: GivenFile) -> dict[str, Array]:
    if given.is_database:
        return load_checkpoint(given.content)
    if isinstance(given.content, bytes):
        raise tk.OptionError("give an .npz file by its path")
    return read_inputs([str(given.content)])


KIND = Kind(
    "a checkpoint",
    recognises=recognises,
    read=lambda given, _: read_entries(given),
    summarise=summarise,
    show=show,
    verify=verify,
    convert=convert,
    takes=("palette", "strict_nnc"),
)

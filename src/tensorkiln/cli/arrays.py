"""Reading and writing NumPy's .npy and .npz files."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np

from tensorkiln.errors import FormatError, InputError, OptionError
from tensorkiln.formats.input_files import InputFile
from tensorkiln.graph.interface import Interface
from tensorkiln.graph.parts import KEYS, VALUES, numbered_parts, part
from tensorkiln.tensor.dtypes import Array

_STORED_AS = {"bfloat16": "float32", "object": "U"}  # NumPy would have to pickle these


def read_arrays(arguments: Sequence[str] | None) -> dict[str, Array]:
    """Each argument is `inputs.npz` or `name=file.npy`."""
    inputs: dict[str, Array] = {}
    for argument in arguments or ():
        for name, array in _read_argument(argument).items():
            if name in inputs:
                raise InputError(f"input {name!r} is given twice")
            inputs[name] = array
    return inputs


def _read_argument(argument: str) -> dict[str, Array]:
    name, equals, path = argument.partition("=")
    is_named = equals and not os.path.exists(argument)
    content = _read_file(path if is_named else argument)
    if isinstance(content, dict):
        if is_named:
            raise OptionError(f"{path} names its own arrays, so give it as -i {path}")
        return content
    if not is_named:
        raise OptionError(f"{argument} holds one array, so name its input: -i NAME={argument}")
    return {name: content}


def _read_file(path: str) -> Array | dict[str, Array]:
    with InputFile(path).opened() as file:
        try:
            content = np.load(file)
            arrays = {"": content} if isinstance(content, np.ndarray) else dict(content)
        except Exception as error:  # zipfile, its codecs and NumPy raise many different types
            fault = "is not a .npy or .npz file of numbers, or is cut short"
            reason = "" if isinstance(error, ValueError) else f" ({error})"
            raise FormatError(f"{path} {fault}{reason}") from None
    for name, array in arrays.items():
        if not isinstance(array, np.ndarray):
            raise FormatError(f"{path} holds {name!r}, which is not a .npy file")
    return content if isinstance(content, np.ndarray) else arrays


def as_inputs(arrays: Mapping[str, Array], interface: Interface) -> dict[str, Any]:
    """The inverse of `as_arrays`."""
    inputs: dict[str, Any] = dict(arrays)
    for declared in interface.inputs:
        name, items = declared.name, numbered_parts(declared.name, arrays)
        labels = part(name, KEYS), part(name, VALUES)
        if declared.keys and all(label in arrays for label in labels):
            keys, values = (inputs.pop(label).ravel().tolist() for label in labels)
            if len(keys) != len(values):
                raise InputError(f"input {name!r} has {len(keys)} keys and {len(values)} values")
            inputs[name] = dict(zip(keys, values, strict=True))
        elif declared.sequence and items:
            inputs[name] = list(map(inputs.pop, items))
    return inputs


def as_arrays(outputs: Mapping[str, Any]) -> dict[str, Array]:
    """A sequence gives its items, and a sequence of maps its keys and a table of their values."""
    arrays = {}
    for name, output in outputs.items():
        maps = [output] if isinstance(output, dict) else output
        if isinstance(output, np.ndarray):
            arrays[name] = output
        elif maps and isinstance(maps[0], dict):
            keys = list(maps[0])
            arrays[part(name, KEYS)] = np.array(keys, object if str in map(type, keys) else None)
            arrays[part(name, VALUES)] = np.array([[*it.values()] for it in maps])
        else:
            arrays |= {part(name, number): item for number, item in enumerate(output or ())}
    return arrays


def write_arrays(file: BinaryIO, arrays: Mapping[str, Array]) -> None:
    """`np.savez` would mistake arrays named "file" or "allow_pickle" for its own arguments."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            storable = array.astype(_STORED_AS.get(array.dtype.name, array.dtype), copy=False)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, storable)

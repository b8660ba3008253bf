"""Folders as transformers saves them: config.json, safetensors files and a tokenizer."""

from __future__ import annotations

import math
import os
from functools import partial
from pathlib import Path

from tensorkiln.errors import FormatError, UnsupportedError
from tensorkiln.formats.input_files import InputFile
from tensorkiln.formats.readers import errors_at, file_errors
from tensorkiln.language.checkpoint import FLOAT_TYPES, Checkpoint, ModelFiles, StoredTensor
from tensorkiln.language.compiler import compile_checkpoint
from tensorkiln.language.config import Config, read_json, require_known
from tensorkiln.language.decoder import OpenedModel
from tensorkiln.language.options import LoadOptions
from tensorkiln.language.vocabulary import FOLDER_FILES, Vocabulary
from tensorkiln.tensor.dtypes import Array

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
SMALL_FILES = tuple(dict.fromkeys([CONFIG, INDEX, *FOLDER_FILES]))

_DERIVED = ".rotary_emb.inv_freq"  # old checkpoints store what follows from the configuration


def open_folder(folder: Path, options: LoadOptions) -> OpenedModel:
    names = [name for name in SMALL_FILES if os.path.isfile(folder / name)] + weight_files(folder)
    files = ModelFiles(InputFile(folder / name) for name in names)
    return compile_checkpoint(folder, files, partial(_read, folder), options)


def weight_files(folder: Path) -> list[str]:
    if os.path.exists(folder / WEIGHTS) or not os.path.exists(folder / INDEX):
        return [WEIGHTS]
    with errors_at(folder / INDEX):
        shards = set(map(str, read_json(folder / INDEX).section("weight_map").values()))
        if not shards or any(
            Path(it).name != it or not it.endswith(".safetensors") for it in shards
        ):
            raise FormatError("its weight_map must name safetensors files in the same folder")
    return sorted(shards)


def read_config(folder: Path) -> Config:
    with errors_at(CONFIG):
        config = read_json(folder / CONFIG)
    if quantization := config.section("quantization_config"):
        method = quantization.get("quant_method", "quantization_config")
        advice = 'load the original with weights="q4", or a GGUF file'
        raise UnsupportedError(f"weights quantised by {method!r} are not supported; {advice}")
    return config


def _read(folder: Path, files: ModelFiles) -> Checkpoint:
    config, tensors = read_config(folder), dict[str, StoredTensor]()
    for file in (it for it in files if it.name.endswith(".safetensors")):
        with errors_at(Path(file.name).name):
            shard = _tensors(file, files.map(file))
            if repeated := shard.keys() & tensors.keys():
                raise FormatError(f"the tensor {min(repeated)!r} is in another file too")
        tensors |= {name: it for name, it in shard.items() if not name.endswith(_DERIVED)}
    return Checkpoint(config, tensors, partial(Vocabulary.from_folder, folder))


def _tensors(file: InputFile, content: Array) -> dict[str, StoredTensor]:
    """safetensors would copy each. It does check that they follow each other to the file's end."""
    from safetensors import SafetensorError, safe_open  # a warm start does not need it

    with file_errors("it", SafetensorError), safe_open(str(file.path), "numpy") as opened:
        slices = {name: opened.get_slice(name) for name in opened.offset_keys()}
        forms = {name: (it.get_dtype(), tuple(it.get_shape())) for name, it in slices.items()}
    tensors, end = {}, len(content)
    for name, (type, shape) in reversed(forms.items()):
        require_known(f"the type of {name!r}", type, FLOAT_TYPES)
        dtype = FLOAT_TYPES[type].numpy
        start = end - math.prod(shape) * dtype.itemsize
        tensors[name] = StoredTensor(type, shape, content[start:end].view(dtype).reshape(shape))
        end = start
    return tensors

"""Folders as onnxruntime-genai's model builder writes them: ONNX, a configuration, a tokenizer."""

from __future__ import annotations

from functools import partial
from pathlib import Path

from tensorkiln.errors import FormatError, OptionError, UnsupportedError
from tensorkiln.formats.external_weights import ExternalWeights
from tensorkiln.formats.input_files import InputFile
from tensorkiln.formats.readers import errors_at
from tensorkiln.language.checkpoint import ModelFiles
from tensorkiln.language.compiler import StepModel, compile_step
from tensorkiln.language.config import Config, read_json
from tensorkiln.language.decoder import OpenedModel
from tensorkiln.language.options import LoadOptions
from tensorkiln.language.vocabulary import FOLDER_FILES, Vocabulary

CONFIG = "genai_config.json"

_OTHER_PARTS = ("vision", "speech", "encoder", "embedding")


def open_folder(folder: Path, options: LoadOptions) -> OpenedModel:
    config, name = read_config(folder, options)
    file = InputFile(folder / name)
    files = ModelFiles(
        [file, *(InputFile(folder / it) for it in FOLDER_FILES if (folder / it).is_file())]
    )
    external = ExternalWeights(file.path, mmap=False)

    def load(options: LoadOptions) -> StepModel:
        from tensorkiln.language.sources.genai_graph import step_graph  # it imports onnx

        graph, context = step_graph(file, external, config)
        return StepModel(graph, context, partial(Vocabulary.from_folder, folder))

    return compile_step(folder, files, load, options, external)


def read_config(folder: Path, options: LoadOptions) -> tuple[Config, str]:
    """Its section on the model, and the name of the ONNX file. It must be a decoder of text."""
    for option in ("weights", "architecture"):
        if getattr(options, option):
            raise OptionError(f"{option}= is not for ONNX folders, which run as they were exported")
    with errors_at(folder / CONFIG):
        config = read_json(folder / CONFIG).section("model")
        decoder, kind = config.section("decoder"), config.text("type", "decoder")
        parts = [it for it in _OTHER_PARTS if config.get(it)]
        if parts := parts + ["pipeline"] * bool(decoder.get("pipeline")):
            found = f"a model of type {kind!r}, with the parts {', '.join(parts)}"
            raise UnsupportedError(f"{found}, is not supported; only a single decoder of text is")
        name = decoder.text("filename")
        if Path(name).name != name:
            raise FormatError(f"its filename must name a file in the same folder, not {name!r}")
    return config, name

"""Changing an ONNX model as a session's options ask, and saving it if they ask for that."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
from onnx import GraphProto, TensorProto, numpy_helper

from tensorkiln.compat.onnxruntime.exceptions import InvalidArgument, also
from tensorkiln.compat.onnxruntime.options import Edits, SessionOptions
from tensorkiln.driver.sources import (
    MAX_ONNX_BYTES,
    Loadable,
    OnnxFile,
    Source,
    StoredModel,
    model_file,
    open_source,
)
from tensorkiln.errors import OptionError
from tensorkiln.formats.container.kiln.programs import ONNX, Portable
from tensorkiln.formats.documents import Document
from tensorkiln.formats.external_weights import ExternalWeights
from tensorkiln.formats.onnx.skeleton import split_weights, tensors_in
from tensorkiln.formats.onnx.source import parse
from tensorkiln.formats.output_files import replacing
from tensorkiln.tensor.memory import raw_bytes

_SAVED_WEIGHTS = "session.optimized_model_external_initializers_file_name"
_PAGE = 4096  # ONNX Runtime maps the external tensors that start at a page


class _Weights(ExternalWeights):
    """Files that the caller holds in memory come before those in the folder."""

    def __init__(self, model: Path | None, in_memory: Mapping[str, bytes]) -> None:
        super().__init__(model, mmap=False)
        self._in_memory = in_memory

    def read(self, location: str, offset: int, nbytes: int) -> memoryview:
        content = self._in_memory.get(os.path.normpath(location))
        if content is None:
            return super().read(location, offset, nbytes)
        return memoryview(content)[offset : offset + nbytes]


def edited(given: Loadable, options: SessionOptions, weights_folder: str | None) -> Source:
    """The edited model. It is saved too, if the options name a file for that."""
    file, edits = model_file(given), options._edits
    if not isinstance(open_source(file.content), OnnxFile):
        raise OptionError(f"the options change or save the model, but {file} is no ONNX file")
    model = parse(file.read(), file.name)
    _fix_sizes(model.graph, edits)
    _replace_initializers(model.graph, edits)
    beside = Path(weights_folder, "model.onnx") if weights_folder else file.path
    skeleton = split_weights(model, file, _Weights(beside, edits.external_files))
    if options.optimized_model_filepath:
        _save(skeleton, Path(options.optimized_model_filepath), options._config.get(_SAVED_WEIGHTS))
    return StoredModel(Portable(ONNX, skeleton))


def without_shapes(source: Source, inputs: Collection[str]) -> Source | None:
    """The model with no shape declared for these inputs. None unless it is ONNX's."""
    portable = source.portable()
    if portable is None or portable.tag != ONNX:
        return None
    model = parse(portable.document.text)
    for info in model.graph.input:
        if info.name in inputs:
            info.type.tensor_type.ClearField("shape")
    skeleton = portable.document._replace(text=model.SerializeToString())
    return StoredModel(Portable(ONNX, skeleton))


def _fix_sizes(graph: GraphProto, edits: Edits) -> None:
    for info in graph.input:
        for axis, dimension in enumerate(info.type.tensor_type.shape.dim):
            asked = {
                edits.sizes_by_name.get(dimension.dim_param),
                edits.sizes_by_denotation.get(dimension.denotation.lower()),
            }
            if not (sizes := {size for size in asked if size is not None and size >= 0}):
                continue
            if dimension.HasField("dim_value") and dimension.dim_value >= 0:
                sizes.add(dimension.dim_value)
            if len(sizes) > 1:
                both = " and ".join(map(str, sorted(sizes)))
                fault = f"axis {axis} of input {info.name!r} cannot be both {both}"
                raise also(InvalidArgument, OptionError(fault))
            dimension.dim_value = sizes.pop()


def _replace_initializers(graph: GraphProto, edits: Edits) -> None:
    stored = {tensor.name: tensor for tensor in graph.initializer}
    for name in edits.external_initializers.keys() - stored.keys():
        raise OptionError(f"the model has no initialiser {name!r}")
    for name, array in (edits.external_initializers | edits.initializers).items():
        if old := stored.get(name):
            new = numpy_helper.from_array(array, name)
            if (new.data_type, new.dims) != (old.data_type, old.dims):
                fault = f"must be {_type_of(old)}, not {_type_of(new)}"
                raise OptionError(f"the initialiser {name!r} {fault}")
            old.CopyFrom(new)


def _type_of(tensor: TensorProto) -> str:
    return f"{TensorProto.DataType.Name(tensor.data_type).lower()}{list(tensor.dims)}"


def _save(skeleton: Document, path: Path, weights_name: str | None) -> None:
    """The nodes are the model's own, so that any runtime can load the file."""
    model = parse(skeleton.text)
    contents = [raw_bytes(np.asarray(array)) for array in skeleton.arrays]
    tensors = [it for it in tensors_in(model) if it.data_location == TensorProto.EXTERNAL]
    pairs = [(it, contents[int(it.external_data.pop().value)]) for it in tensors]
    if weights_name or len(skeleton.text) + sum(it.nbytes for it in contents) > MAX_ONNX_BYTES:
        _save_weights(pairs, path.parent, weights_name or f"{path.name}.data")
    else:
        for tensor, content in pairs:
            tensor.ClearField("data_location")
            tensor.raw_data = bytes(content)
    with replacing(path) as file:
        file.write(model.SerializeToString())


def _save_weights(pairs: list[tuple[TensorProto, memoryview]], folder: Path, name: str) -> None:
    with replacing(folder / name) as file:
        for tensor, content in pairs:
            file.write(bytes(-file.tell() % _PAGE))
            place = {"location": name, "offset": file.tell(), "length": content.nbytes}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            file.write(content)

"""The content of GGUF files, as a checkpoint."""

from __future__ import annotations

import re
from functools import partial
from itertools import pairwise
from typing import Any

import gguf
import numpy as np

from tensorkiln.errors import Error, FormatError, UnsupportedError
from tensorkiln.formats.ggml import BLOCK_TYPES
from tensorkiln.formats.input_files import InputFile
from tensorkiln.formats.readers import errors_at
from tensorkiln.language.checkpoint import FLOAT_TYPES, Checkpoint, ModelFiles, StoredTensor
from tensorkiln.language.config import Config, require_known
from tensorkiln.language.vocabulary import Vocabulary
from tensorkiln.tensor.dtypes import Array

# The converter reorders and rescales tensors in ways that depend on the architecture.
_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
}
_COUNTS = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
}
_HARMLESS_KEYS = (  # the converter copies some from config.json, whether or not they are used
    *("vocab_size", "pooling_type", "tensor_data_layout", "attention.layer_norm_epsilon"),
    *("expert_used_count", "expert_group_count", "expert_group_used_count", "expert_gating_func"),
    *("rope.scaling.finetuned", "rope.scaling.original_context_length"),
)
_COMPANIONS = ("adapter", "imatrix", "mmproj")  # GGUF files that go with a model
_MAX_STRINGS = 2**22  # in one array of the metadata


def read_checkpoint(files: ModelFiles) -> Checkpoint:
    """The files are the parts of one model, of which the first has the metadata."""
    first, *others = files
    metadata, tensors = _read(first, files.map(first))
    if (kind := metadata.get("general.type")) in _COMPANIONS:
        raise FormatError(f"its type is {kind!r}, not a whole model")
    for file in others:
        with errors_at(file):
            tensors |= _read(file, files.map(file))[1]
    if (parts := metadata.get("split.count") or 1) != 1 + len(others):
        raise FormatError(f"it is one of {parts} parts, which must be named *-00001-of-0000N.gguf")
    if metadata.get("split.tensors.count", len(tensors)) != len(tensors):
        raise FormatError("its parts do not belong together: they have another number of tensors")
    family = metadata["general.architecture"]
    require_known("its architecture", family, _ARCHITECTURES)
    config = _config(metadata, family)
    if embedding := tensors.get("token_embd.weight"):
        config["vocab_size"] = len(np.atleast_1d(embedding.data))
    scaling = tensors.pop("rope_freqs.weight", None)
    divisors = scaling.data.astype(np.float32) if scaling else None
    if family == "llama":
        _mark_interleaved(tensors, config)
    layers = min(config["num_hidden_layers"], len(tensors))
    names = gguf.get_tensor_name_map(_ARCHITECTURES[family], layers)

    def name_in_file(name: str) -> str:
        return names.get_name(name, try_suffixes=(".weight", ".bias")) or name

    vocabulary = partial(Vocabulary.from_gguf, metadata)
    return Checkpoint(config, tensors, vocabulary, name_in_file, divisors)


def _read(file: InputFile, content: Array) -> tuple[Config, dict[str, StoredTensor]]:
    try:
        reader = _Reader(file, content)
        metadata = Config({key: it.contents() for key, it in reader.fields.items()})
    except Error:
        raise
    except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise FormatError(f"it cannot be read as GGUF: {error}") from None
    for one, following in pairwise(sorted(reader.tensors, key=lambda it: it.data_offset)):
        if one.data_offset + one.n_bytes > following.data_offset:
            raise FormatError(f"its tensors {one.name!r} and {following.name!r} overlap")
    return metadata, {it.name: _tensor(it) for it in reader.tensors}


def _tensor(tensor: gguf.ReaderTensor) -> StoredTensor:
    type, shape = tensor.tensor_type.name, tuple(tensor.shape.tolist()[::-1])
    require_known(f"the type of {tensor.name!r}", type, [*FLOAT_TYPES, *BLOCK_TYPES])
    data = tensor.data.view(FLOAT_TYPES[type].numpy) if type in FLOAT_TYPES else tensor.data
    return StoredTensor(type, shape, data)


def _config(metadata: Config, family: str) -> Config:
    """A key of the architecture that is not understood here is refused, unless it is off."""
    unread = {key for key in metadata if key.startswith(f"{family}.")}

    def key(name: str) -> str:
        unread.discard(f"{family}.{name}")
        return f"{family}.{name}"

    config = Config({ours: metadata.count(key(name)) for ours, name in _COUNTS.items()})
    heads = config["num_attention_heads"]
    head_size = metadata.count(key("attention.key_length"), config["hidden_size"] // heads)
    metadata.require("prism.hadamard.version")  # such weights need their inputs rotated
    metadata.require(key("attention.value_length"), head_size)
    metadata.require(key("rope.dimension_count"), head_size)
    metadata.require(key("attention.causal"), True)
    metadata.require(key("rope.scaling.type"), "none", "linear")
    metadata.require(key("rope.scaling.attn_factor"), 1)
    factors = [metadata.get(key(it)) for it in ("rope.scaling.factor", "rope.scale_linear")]
    if any(factors) and metadata.get(key("rope.scaling.type")) != "none":
        config["rope_scaling"] = {"type": "linear", "factor": factors[0] or factors[1]}
    config.update(
        model_type=family,
        head_dim=head_size,
        num_key_value_heads=metadata.count(key("attention.head_count_kv"), heads),
        rms_norm_eps=metadata.number(key("attention.layer_norm_rms_epsilon")),
        rope_theta=metadata.number(key("rope.freq_base"), 10_000),
    )
    if family == "llama" and (window := metadata.get(key("attention.sliding_window"))):
        config.update(model_type="mistral", sliding_window=window)
    harmless = set(map(key, _HARMLESS_KEYS))
    for name in sorted(unread - harmless):
        metadata.require(name, 0)
    return config


def _mark_interleaved(tensors: dict[str, StoredTensor], config: Config) -> None:
    """GGUF's Llama rotates neighbouring rows together. A wrong shape is refused when it is read."""
    heads = {"q": config["num_attention_heads"], "k": config["num_key_value_heads"]}
    for name, tensor in tensors.items():
        if found := re.fullmatch(r"blk\.\d+\.attn_([qk])\.(weight|bias)", name):
            tensors[name] = tensor._replace(interleaved_heads=heads[found[1]])


class _Reader(gguf.GGUFReader):
    """gguf's own reader is slow on a vocabulary, and does not notice the end of a file."""

    def __init__(self, file: InputFile, content: Array) -> None:
        self._content = content
        super().__init__(str(file.path))

    def _get(self, offset: int, dtype: Any, count: Any = 1, override_order: Any = None) -> Array:
        if self.byte_order != "I":
            raise UnsupportedError("big-endian GGUF files are not supported")
        try:
            return np.frombuffer(self._content, dtype, int(count), offset)
        except (OverflowError, ValueError):
            raise FormatError(f"it is cut short: it ends at byte {len(self._content):,}") from None

    def _get_tensor_info_field(self, orig_offs: int) -> gguf.ReaderField:
        field = super()._get_tensor_info_field(orig_offs)
        *_, (type,), _ = field.parts
        if type not in gguf.GGML_QUANT_SIZES:  # it is newer than gguf, withdrawn, or a fork's
            raise UnsupportedError(f"{field.name!r} has the unknown type number {type}")
        return field

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, Any, Any, Any]:
        """An array of numbers is read at once, after 12 bytes for its type and its length."""
        if int(raw_type) == gguf.GGUFValueType.ARRAY:
            kind, count = self._get(orig_offs, np.uint32), self._get(orig_offs + 4, np.uint64)
            types = [gguf.GGUFValueType.ARRAY, gguf.GGUFValueType(kind[0])]
            if dtype := self.gguf_scalar_to_np.get(types[1]):
                items = self._get(orig_offs + 12, dtype, count[0])
                return 12 + items.nbytes, [kind, count, items], [2], types
            if count[0] > _MAX_STRINGS:
                raise FormatError(f"its metadata is damaged: it has a list of {count[0]:,} items")
        return super()._get_field_parts(orig_offs, raw_type)

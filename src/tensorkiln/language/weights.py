"""A checkpoint's tensors as the constants of a trace, quantised on request."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from tensorkiln.errors import FormatError, OptionError, UnsupportedError
from tensorkiln.formats.ggml import dequantized
from tensorkiln.frontend.scopes import Scope
from tensorkiln.frontend.tracer import Tracer
from tensorkiln.language.checkpoint import Checkpoint, StoredTensor
from tensorkiln.language.options import LoadOptions
from tensorkiln.tensor.dtypes import DType

BLOCK = 32  # weights that share a scale when they are quantised here, and activations too

_QUANTIZED_AT_ONCE = 2**20  # weights
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
# These suffer most from rounding. More bits for them halve the error, for 6% more bytes.
_Q4_EXCEPTIONS = {"v_proj": "Q8_0", "down_proj": "Q5_0"}


class Weight(NamedTuple):
    values: Any  # a tracer of float32
    is_quantized: bool


class Weights:
    """Tensors are asked for by transformers' names. Each is read once, and is never widened."""

    def __init__(self, checkpoint: Checkpoint, options: LoadOptions) -> None:
        self._stored, self._name_in_file = dict(checkpoint.tensors), checkpoint.name_in_file
        self._quantization, self._progress = options.weights, options.progress
        self._scope = Scope.active()
        self._read: dict[str, Weight] = {}
        types = sorted({it.type for it in self._stored.values() if it.is_quantized})
        if types and options.weights:
            raise OptionError(f"weights cannot be chosen: it is already in {', '.join(types)}")
        self.are_quantized = bool(types or options.weights)
        self.embedding, self.head = self._tables(checkpoint.config.flag("tie_word_embeddings"))

    def __contains__(self, name: str) -> bool:
        return self._name_in_file(name) in self._stored

    def get(self, name: str, *shape: int | None) -> Weight:
        """The tensor must have `shape`, if that is given. None there is any size."""
        label = self._name_in_file(name)
        if (tensor := self._stored.get(label)) is None:
            raise FormatError(f"it has no tensor {label!r}")
        fits = all(a in (None, b) for a, b in zip(shape, tensor.shape, strict=False))
        if shape and not (fits and len(shape) == len(tensor.shape)):
            wanted = ", ".join(str(size or "any") for size in shape)
            raise FormatError(f"its tensor {label!r} is {list(tensor.shape)}, not [{wanted}]")
        if 0 in tensor.shape:
            raise FormatError(f"its tensor {label!r} is empty")
        if label not in self._read:
            activity = "quantising" if self._quantization else "reading weights"
            self._progress(activity, len(self._read), len(self._stored))
            if self._quantization and len(tensor.shape) == 2 and tensor.shape[1] % BLOCK == 0:
                tensor = _quantized(tensor, self._type_for(name), label)
            self._read[label] = Weight(self._constant(tensor, label), tensor.is_quantized)
        return self._read[label]

    def refuse_unread(self) -> None:
        """A tensor that the architecture has no use for would have changed the result."""
        if unread := [label for label in self._stored if label not in self._read]:
            others = f", nor {len(unread) - 1} more" if len(unread) > 1 else ""
            raise UnsupportedError(f"the architecture does not use its {unread[0]!r}{others}")

    def _tables(self, is_tied: bool | None) -> tuple[str, str]:
        """The names of the embedding and of the head. A tied table is stored under one or both."""
        labels = [self._name_in_file(name) for name in (_EMBEDDING, _HEAD)]
        embedding, head = map(self._stored.get, labels)
        if embedding and head and _are_equal(embedding, head):
            del self._stored[labels[1]]
        elif is_tied is False or (embedding and head):
            return _EMBEDDING, _HEAD
        return (_HEAD, _HEAD) if head and not embedding else (_EMBEDDING, _EMBEDDING)

    def _type_for(self, name: str) -> str:
        if self._quantization == "q8" or name == self.head:
            return "Q8_0"
        return _Q4_EXCEPTIONS.get(name.removesuffix(".weight").rpartition(".")[2], "Q4_0")

    def _constant(self, tensor: StoredTensor, label: str) -> Tracer:
        """Written straight into the graph, since a tracer would copy and hash the array."""
        writer = self._scope.writer
        if not tensor.is_quantized:
            term = writer.constant(tensor.rows()).astype(DType.float32)
        elif len(tensor.shape) == 2:
            term = dequantized(writer, tensor.type, tensor.rows())
        else:
            raise UnsupportedError(f"its tensor {label!r} is {tensor.type}, but is no matrix")
        return Tracer(term.value, self._scope)


def _quantized(tensor: StoredTensor, type: str, label: str) -> StoredTensor:
    import gguf

    rows, kind = tensor.rows(), gguf.GGMLQuantizationType[type]
    blocks = np.empty(gguf.quant_shape_to_byte_shape(tensor.shape, kind), np.uint8)
    step = max(_QUANTIZED_AT_ONCE // tensor.shape[1], 1)
    for first in range(0, len(rows), step):
        part = rows[first : first + step].astype(np.float32)
        if not np.abs(part).max() <= np.finfo(np.float16).max:  # the type of a block's scale
            raise FormatError(f"its tensor {label!r} has weights that are huge or not finite")
        blocks[first : first + step] = gguf.quantize(part, kind)
    return StoredTensor(type, tensor.shape, blocks)


def _are_equal(one: StoredTensor, other: StoredTensor) -> bool:
    if (one.type, one.shape) != (other.type, other.shape) or len(one.shape) != 2:
        return False
    return all(a.tobytes() == b.tobytes() for a, b in zip(one.data, other.data, strict=True))

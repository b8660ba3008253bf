"""A model's configuration and tensors, in one form for GGUF and safetensors.

That form is transformers': its keys, its names, and its order of the rows in a head.
"""

from __future__ import annotations

import mmap
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import xxhash

from tensorkiln.errors import FormatError
from tensorkiln.formats.input_files import InputFile
from tensorkiln.formats.readers import map_file
from tensorkiln.language.config import Config
from tensorkiln.language.vocabulary import Vocabulary
from tensorkiln.tensor.dtypes import Array, DType

FLOAT_TYPES = {"F32": DType.float32, "F16": DType.float16, "BF16": DType.bfloat16}


class StoredTensor(NamedTuple):
    """`data` has the elements of one of the `FLOAT_TYPES`, or the bytes of a row's blocks.

    GGUF's Llama alternates the rows of each head's two halves. `interleaved_heads` is then the
    number of heads, and `rows` puts them back in order.
    """

    type: str
    shape: tuple[int, ...]
    data: Array
    interleaved_heads: int = 0

    @property
    def is_quantized(self) -> bool:
        return self.type not in FLOAT_TYPES

    def rows(self) -> Array:
        if not self.interleaved_heads:
            return self.data
        pairs = self.data.reshape(self.interleaved_heads, -1, 2, *self.data.shape[1:])
        return pairs.swapaxes(1, 2).reshape(self.data.shape)


class Checkpoint(NamedTuple):
    """`tensors` go by the file's own names. `vocabulary` may fail where the model would not."""

    config: Config
    tensors: Mapping[str, StoredTensor]
    vocabulary: Callable[[], Vocabulary]
    name_in_file: Callable[[str], str] = str
    rope_divisors: Array | None = None  # GGUF stores Llama 3's scaling of frequencies as these


class ModelFiles:
    """All the files that a model is read from. They are mapped only while it is compiled."""

    def __init__(self, files: Iterable[InputFile]) -> None:
        self._files = list(files)
        self._mappings: list[mmap.mmap] = []

    def __iter__(self) -> Iterator[InputFile]:
        return iter(self._files)

    def digest(self) -> bytes:
        """A folder's files are hashed with their names. A lone file may be renamed freely."""
        names = [os.path.basename(file.name) for file in self if len(self._files) > 1]
        return xxhash.xxh3_128_digest(ascii([names, *(file.digest() for file in self)]).encode())

    def require_unchanged(self) -> None:
        for file in self:
            file.require_unchanged()

    def map(self, file: InputFile) -> Array:
        if not file.nbytes:
            raise FormatError("it is empty")
        with file.opened() as opened:
            self._mappings.append(map_file(opened))
        return np.frombuffer(self._mappings[-1], np.uint8)

    def holds(self, array: Array) -> bool:
        """Whether the array is a view of one of the files."""
        return any(np.may_share_memory(array, np.frombuffer(it, np.uint8)) for it in self._mappings)

    def release_pages(self) -> None:
        """Drop the mapped pages from this process's memory. They are read again if needed."""
        for mapping in self._mappings if hasattr(mmap, "MADV_DONTNEED") else ():
            mapping.madvise(mmap.MADV_DONTNEED)

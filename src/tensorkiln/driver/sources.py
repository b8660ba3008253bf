"""Where a model comes from: a file, a graph in memory, or the copy that a program keeps.

onnx and the operators are slow to import and a cache hit needs neither, so they are imported late.
"""

from __future__ import annotations

import dataclasses
import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from tensorkiln.errors import FormatError, LimitError, UnsupportedError
from tensorkiln.formats.container import KILN_MAGIC, RITE_MAGICS
from tensorkiln.formats.container.kiln.programs import GRAPH, ONNX, Portable, ProgramFile
from tensorkiln.formats.documents import Document, decode, encode
from tensorkiln.formats.external_weights import ExternalWeights
from tensorkiln.formats.input_files import InputFile, changed_while_read
from tensorkiln.formats.sqlite_files import SQLITE_MAGIC, is_open_database, magic_of, pending_log
from tensorkiln.graph import Graph
from tensorkiln.graph.interface import Importer, Interface, Template, interface_of

if TYPE_CHECKING:
    import onnx

    from tensorkiln.formats.onnx.wire import WireReader

Loadable: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto | ProgramFile"

MAX_ONNX_BYTES = 2**31 - 1  # protobuf's own limit; larger models have external weights


class Source(Protocol):
    """A model in any form. Only `digest` and `graph` have no default.

    A program keeps its model. A source that has one ready offers it as `retained`, and the cache
    then stores only code. Otherwise the model is taken from the graph and stored in the cache too,
    and the program shares its weights with the compiled code.
    """

    path: Path | None = None  # of the user's file, if it can be read again
    external: ExternalWeights | None = None  # files of weights, which `digest` leaves out
    retained: Source | None = None
    length: int = 0  # of a file whose `digest` comes free with its `graph`

    def digest(self) -> bytes | None:
        """A hash of the content, for the cache's key. None if it cannot be cached."""

    def graph(self) -> Graph:
        """The model as a graph, which the caller may change or take apart."""

    def portable(self) -> Portable | None:
        """The model as a program file stores it, if it is in that form."""
        return None

    def can_be_specialised(self) -> bool:
        """Only ONNX's models can."""
        return bool((portable := self.portable()) and portable.tag == ONNX)

    def importer(self) -> Importer | None:
        """None unless the model can be specialised."""
        return None

    def aliases(self) -> tuple[tuple[str, str], ...]:
        """More of `Options.aliases`, for a model whose names are known only once it is read."""
        return ()

    def stable(self) -> Source:
        """This source or, if it has no digest only because it is in use, a snapshot of it."""
        return self

    def prefetch(self) -> None:
        """Called some time before `graph`, to start work that needs no Python."""
        return

    def discard(self) -> None:
        """Called in place of `graph` after a cache hit, to free memory at once."""
        return


def open_source(given: Loadable, mmap: bool = False) -> Source:
    """Files are told apart by their content. Of a program file, only the model is taken."""
    if isinstance(given, ProgramFile):
        return StoredModel(given.portable())
    file = model_file(given)
    magic = magic_of(file)
    if magic.startswith(KILN_MAGIC):
        return StoredModel(ProgramFile(file.content, mmap).portable())
    if magic.startswith(RITE_MAGICS):
        raise FormatError(f"{file} is mruby bytecode, which can be inspected but not run")
    return StoreFile(file) if magic.startswith(SQLITE_MAGIC) else OnnxFile(file, mmap)


def graph_source(graph: Graph) -> Source:
    return ImportedGraph(graph.copy()) if Template.of(graph) else BuiltGraph(graph.copy())


def model_file(given: object) -> InputFile:
    if isinstance(given, str | os.PathLike | bytes | bytearray | memoryview):
        return InputFile(given)
    import onnx
    from google.protobuf.message import EncodeError

    if not isinstance(given, onnx.ModelProto):
        kind = type(given).__name__
        raise FormatError(f"a model is a path, bytes or an onnx.ModelProto, not a {kind}")
    try:
        return InputFile(given.SerializeToString())
    except (EncodeError, ValueError):
        raise _too_large("the model") from None


def _too_large(name: object) -> LimitError:
    return LimitError(f"{name} is beyond the 2 GiB that an ONNX file can hold")


# Files


class OnnxFile(Source):
    external: ExternalWeights

    def __init__(self, file: InputFile, mmap: bool) -> None:
        if file.nbytes > MAX_ONNX_BYTES:
            raise _too_large(file)
        self._file, self.path, self.external = file, file.path, ExternalWeights(file.path, mmap)
        self.length = file.nbytes
        self._digest: bytes | None = None
        self._reader: WireReader | None = None

    def digest(self) -> bytes:
        self._digest = self._digest or self._file.digest()
        return self._digest

    def prefetch(self) -> None:
        from tensorkiln.formats.onnx.wire import WireReader

        self._reader = self._reader or WireReader(self._file)

    def graph(self) -> Graph:
        self.prefetch()
        from tensorkiln.formats.onnx.importer import OnnxModel

        return OnnxModel(*self._skeleton()).graph()

    def _skeleton(self) -> Document:
        from tensorkiln.formats.onnx.skeleton import split_weights
        from tensorkiln.formats.onnx.source import parse

        reader, self._reader = self._reader, None
        assert reader is not None
        text, raw_data, digest = reader.read()
        if self._digest not in (None, digest):
            raise changed_while_read(self._file)  # or it would be cached under the old key
        self._digest = digest
        model = parse(text, self._file.name)
        del text  # it is the whole file, if the weights are not raw data
        return split_weights(model, self._file, self.external, raw_data)


class StoreFile(Source):
    """A graph store. While it is in use, its bytes do not tell what SQLite would read."""

    def __init__(self, file: InputFile) -> None:
        self.file, self.path = file, file.path

    def digest(self) -> bytes | None:
        with suppress(FormatError):
            return None if self._is_in_use() else self.file.digest()
        return None

    def graph(self) -> Graph:
        from tensorkiln.formats.nnc.store import read_store

        return read_store(self.file)

    def stable(self) -> Source:
        return ImportedGraph(self.graph()) if self._is_in_use() else self

    def _is_in_use(self) -> bool:
        return bool(self.path and (is_open_database(self.path) or pending_log(self.path)))


# What programs keep


def model_of(graph: Graph) -> Source:
    """A copy of the graph's model that later edits do not reach."""
    if template := Template.of(graph):
        importer = template.importer
        return StoredModel(Portable(ONNX, Document(importer.text, importer.arrays)))
    try:
        return StoredModel(Portable(GRAPH, encode(graph)))
    except UnsupportedError:
        return UnstorableModel(graph.copy())


class StoredModel(Source):
    """An ONNX model or an encoded graph, in the form of a program file's section."""

    def __init__(self, portable: Portable) -> None:
        self._portable = portable

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredModel, (self.portable(),)

    def portable(self) -> Portable:
        return self._portable

    def digest(self) -> bytes:
        return self.portable().document.digest()

    def importer(self) -> Importer | None:
        tag, document = self.portable()
        if tag != ONNX:
            return None
        from tensorkiln.formats.onnx.importer import OnnxModel

        return OnnxModel(*document)

    def graph(self) -> Graph:
        if importer := self.importer():
            return importer.graph()
        graph = decode(self.portable().document)
        if not isinstance(graph, Graph):
            raise FormatError("the file's model is not a graph")
        return graph


class RetainedModel(Source):
    """A program's model, to compile with other options. Its `digest` may be known already."""

    retained: Source

    def __init__(self, model: Source, digest: bytes | None) -> None:
        self.retained, self._digest = model, digest

    def digest(self) -> bytes | None:
        return self._digest or self.retained.digest()

    def graph(self) -> Graph:
        return self.retained.graph()


class UnstorableModel(Source):
    """A graph with a user's operator, whose code neither a digest nor a file can hold."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def digest(self) -> None:
        return None

    def graph(self) -> Graph:
        return self._graph.copy()


# Graphs in memory


class GraphSource(Source):
    """A graph that one compile uses up. The cache knows it by its nodes and constants."""

    def __init__(self, graph: Graph, retained: Source | None = None) -> None:
        self._graph, self.retained = graph, retained
        self._digest: bytes | None = None

    def graph(self) -> Graph:
        return self._graph

    def discard(self) -> None:
        self._graph.dismantle()

    def digest(self) -> bytes | None:
        if self._digest is None:
            with suppress(UnsupportedError):
                parts = [*self._content_digests(), _declarations_digest(self._graph)]
                self._digest = b"".join(filter(None, parts)) if all(parts) else None
        return self._digest

    def _content_digests(self) -> list[bytes | None]:
        return [encode(self._graph).digest()]


class BuiltGraph(GraphSource):
    """A graph that was traced, built or edited in Python. It is its own model."""

    retained: Source

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph, model_of(graph))

    def _content_digests(self) -> list[bytes | None]:
        return [self.retained.digest()]


class ImportedGraph(GraphSource):
    """An unedited import. The key also covers the file's model, which variants are made from."""

    def _content_digests(self) -> list[bytes | None]:
        return [*super()._content_digests(), model_of(self._graph).digest()]


def _declarations_digest(graph: Graph) -> bytes:
    """A hit takes its interface from the entry, so the key must cover it.

    Declarations that only repeat the graph's types are left out: their symbols' names vary.
    """
    declared, own = interface_of(graph), Interface.of(graph)
    if (declared.inputs, declared.outputs) == (own.inputs, own.outputs):
        declared = dataclasses.replace(declared, inputs=(), outputs=())
    return encode(declared).digest()

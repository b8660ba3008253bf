"""From a model's files to a decoder, through the compile cache.

The context and the vocabulary are declared in the program's interface, which the cache keeps. So a
warm start only hashes the files, and imports neither their readers nor the compiler.
"""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from tensorkiln import errors
from tensorkiln.driver.cache import size_limit
from tensorkiln.driver.compiler import compile_source
from tensorkiln.driver.retention import detached
from tensorkiln.driver.sources import Source, UnstorableModel
from tensorkiln.driver.variants import Variant
from tensorkiln.formats.container.kiln.programs import weights_of
from tensorkiln.formats.documents import Document, decode, encode
from tensorkiln.formats.external_weights import ExternalWeights
from tensorkiln.formats.readers import errors_at
from tensorkiln.graph import Graph, sizes
from tensorkiln.graph.interface import Interface
from tensorkiln.language.checkpoint import Checkpoint, ModelFiles
from tensorkiln.language.decoder import Decoder, OpenedModel
from tensorkiln.language.options import LoadOptions
from tensorkiln.language.vocabulary import Vocabulary
from tensorkiln.runtime.text_format import format_bytes


class StepModel(NamedTuple):
    """What a model's files hold. The graph has the inputs and outputs of `step_graph`'s."""

    graph: Graph
    context: int
    vocabulary: Callable[[], Vocabulary]


def compile_checkpoint(
    path: Path, files: ModelFiles, read: Callable[[ModelFiles], Checkpoint], options: LoadOptions
) -> OpenedModel:
    def traced(options: LoadOptions) -> StepModel:
        from tensorkiln.language.tracing import step_graph  # it imports the operators

        checkpoint = read(files)
        context = checkpoint.config.count("max_position_embeddings")
        return StepModel(step_graph(checkpoint, options), context, checkpoint.vocabulary)

    return compile_step(path, files, traced, options)


def compile_step(
    path: Path,
    files: ModelFiles,
    load: Callable[[LoadOptions], StepModel],
    options: LoadOptions,
    external: ExternalWeights | None = None,
) -> OpenedModel:
    """`external` is for an ONNX model's weight files, whose names only the model knows."""

    def progress(activity: str, done: int, total: int) -> None:
        files.release_pages()
        options.progress(activity, done, total)
        files.require_unchanged()  # to read the lost pages of a shrunken file would be fatal

    source = _StepSource(path, files, load, options._replace(progress=progress), external)
    interface, _, variant, digest = compile_source(source, options.compile, progress)
    if variant is None or variant.signature.copied_back:
        raise errors.UnsupportedError(f"{path}: its ranks or axes depend on its inputs")
    variant = detached(variant, files.holds, options.compile)
    files.require_unchanged()
    if digest is None:
        _note_if_too_large(variant)
    context, size = (int(interface.facts[it]) for it in ("context", "vocabulary size"))
    return OpenedModel(Decoder(variant, context, size), _vocabulary(path, interface))


def _note_if_too_large(variant: Variant) -> None:
    nbytes = sum(it.nbytes for it in weights_of(variant.compiled))
    if 0 < size_limit() < nbytes:
        problem = f"the model's {format_bytes(nbytes)} do not fit in the compile cache"
        advice = "so it is compiled at each start; raise TENSORKILN_CACHE_MIB"
        warnings.warn(f"{problem}, {advice}", errors.Notice, stacklevel=1)


class _StepSource(Source):
    def __init__(
        self,
        path: Path,
        files: ModelFiles,
        load: Callable[[LoadOptions], StepModel],
        options: LoadOptions,
        external: ExternalWeights | None,
    ) -> None:
        self.path, self.external = path, external
        self._files, self._load, self._options = files, load, options
        self.retained = UnstorableModel(Graph("none"))  # it is never compiled again, or saved

    def digest(self) -> bytes | None:
        self._files.require_unchanged()
        return self._digest

    def graph(self) -> Graph:
        return self._graph

    def aliases(self) -> tuple[tuple[str, str], ...]:
        caches = (value.name for value in self._graph.inputs[2:])
        return tuple(zip(self._graph.output_names[1:], caches, strict=True))

    def discard(self) -> None:
        if self._options.architecture:
            self._graph.dismantle()

    @cached_property
    def _digest(self) -> bytes | None:
        """A user's architecture may depend on anything, so only its trace can identify it."""
        digest = self._files.digest() + ascii(self._options.weights).encode()
        if not self._options.architecture:
            return digest
        graph = self._graph  # an error in the trace is not to be suppressed
        with suppress(errors.UnsupportedError):
            return digest + encode(graph, strip=True).digest()
        return None  # it has a user's operator

    @cached_property
    def _graph(self) -> Graph:
        self._options.progress("load", 0, 1)
        with errors_at(self.path):
            graph, context, vocabulary = self._load(self._options)
        (size,) = sizes.fixed(graph.outputs[0].shape)
        facts = {"context": context, "vocabulary size": size}
        declared = Interface.of(graph)
        graph.meta.set(dataclasses.replace(declared, facts=facts, properties=_stored(vocabulary)))
        return graph


def _stored(vocabulary: Callable[[], Vocabulary]) -> dict[str, str]:
    """The vocabulary, or else why there is none."""
    try:
        return {"vocabulary": encode(vocabulary(), [Vocabulary]).text.decode()}
    except errors.Error as error:
        return {"error": type(error).__name__, "message": str(error)}


def _vocabulary(path: Path, interface: Interface) -> Vocabulary | errors.Error:
    stored = interface.properties
    if "error" in stored:
        error: errors.Error = getattr(errors, stored["error"])(stored["message"])
        return error.at(str(path))
    vocabulary: Vocabulary = decode(Document(stored["vocabulary"].encode()), [Vocabulary])
    return vocabulary

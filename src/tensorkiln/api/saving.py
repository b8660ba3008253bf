"""Writing a program to a file."""

from __future__ import annotations

import dataclasses
import os

from tensorkiln.api.destinations import program_destination
from tensorkiln.driver.build import prepared
from tensorkiln.driver.fingerprint import info_of
from tensorkiln.driver.sources import graph_of, portable_of
from tensorkiln.driver.variants import Variants
from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.container.kiln.programs import GRAPH, Portable, write_program
from tensorkiln.formats.documents import encode
from tensorkiln.formats.output_files import replacing
from tensorkiln.formats.sources import ModelSource
from tensorkiln.graph import Graph


def save_program(variants: Variants, path: str | os.PathLike[str], strip: bool) -> None:
    path = program_destination(path)
    portable, interface = _portable(variants, strip), variants.interface
    if portable.tag == GRAPH:  # its stored values are compiled in for good
        interface = dataclasses.replace(interface, optional=())
    compiled = variants.default.compiled if variants.default else None
    with replacing(path) as file:
        write_program(file, info_of(variants.recipe), interface, compiled, portable, strip)


def _portable(variants: Variants, strip: bool) -> Portable:
    """A user's passes cannot be stored, so the graph that they leave is."""
    model, engine = variants.model, variants.recipe.engine
    if isinstance(model, Graph):
        raise UnsupportedError("a program with operators that are not tensorkiln's cannot be saved")
    if engine is None and isinstance(model, ModelSource):
        from tensorkiln.formats.onnx.skeleton import stripped  # onnx is slow to import

        return portable_of(stripped(model) if strip else model)
    _, graph = prepared(graph_of(model), variants.recipe)
    if graph is None:
        raise UnsupportedError(
            "this model's form depends on its inputs, so it cannot be saved with passes of your own"
        )
    if engine:
        engine.run(graph)
    return Portable(GRAPH, encode(graph, strip=strip))

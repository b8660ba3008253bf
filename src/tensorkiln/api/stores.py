"""Writing graph stores, and reading and writing NNC's checkpoints."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from tensorkiln.driver.options import Shapes, checked_names, checked_shapes, whole_number
from tensorkiln.driver.shapes import pin_shapes
from tensorkiln.driver.sources import model_file
from tensorkiln.errors import Error, OptionError, UnsupportedError, translate_exhaustion
from tensorkiln.formats.destinations import destination
from tensorkiln.formats.nnc.checkpoints import (
    Entry,
    StoredTensor,
    read_checkpoint,
    write_checkpoint,
)
from tensorkiln.formats.nnc.palettes import INDEX_BITS, Palette
from tensorkiln.formats.nnc.store import write_store
from tensorkiln.graph import Graph, Node, TensorType
from tensorkiln.operators import Term, Writer, op_of
from tensorkiln.tensor.dtypes import Array, DType, plain_array

PALETTE_BLOCK = 8192  # elements


@translate_exhaustion()
def save(
    graph: Graph,
    path: str | os.PathLike[str],
    *,
    shapes: Shapes | None = None,
    strict_nnc: bool = False,
) -> None:
    """Write a graph and its weights to an SQLite file, all or nothing. Its other tables stay.

    Args:
        shapes: Pins free sizes, as for `compile`. ccv runs only graphs that have none left.
        strict_nnc: Refuses a graph that ccv could not run from NNC's own tables.
    """
    if not isinstance(graph, Graph):
        raise OptionError(f"save takes a graph, as `load` gives, not a {type(graph).__name__}")
    if shapes is not None:
        _, pinned = pin_shapes(graph.copy(), checked_shapes(shapes))
        if pinned is None:
            raise UnsupportedError("this model's form depends on its inputs even with these shapes")
        graph = pinned
    write_store(
        _with_built_in_operators(graph), destination(path, "a graph", ".sqlite3"), strict_nnc
    )


def _with_built_in_operators(graph: Graph) -> Graph:
    """A user's operator is code, which is never stored. Its decomposition is, if it has one."""
    if not _users_nodes(graph):
        return graph
    graph = graph.copy()
    while nodes := _users_nodes(graph):
        for node in nodes:
            writer = Writer.replacing(node)
            results = op_of(node).decompose(*map(writer.term, node.inputs))
            if results is None:
                fault = "is not one of tensorkiln's operators, and has no decomposition to save"
                raise UnsupportedError(f"{node.origin}: {node.op.name} {fault}")
            terms = [results] if isinstance(results, Term) else results
            pairs = zip(terms, node.outputs, strict=True)
            writer.graph.replace(node, [new.reshape(old.shape).value for new, old in pairs])
    return graph


def _users_nodes(graph: Graph) -> list[Node]:
    return [node for part in graph.walk() for node in part if not op_of(node).is_trusted]


@translate_exhaustion()
def load_checkpoint(
    source: str | os.PathLike[str] | bytes, names: Sequence[str] | None = None
) -> dict[str, Array]:
    """The tensors of an NNC checkpoint, or those of these names. Palettised ones are decoded."""
    tensors = read_checkpoint(model_file(source), checked_names("names", names))
    return {packed.entry.name: packed.unpacked() for packed in tensors}


@translate_exhaustion()
def save_checkpoint(
    tensors: Mapping[str, ArrayLike],
    path: str | os.PathLike[str],
    *,
    palette_bits: int | None = None,
) -> None:
    """Write arrays by name as an NNC checkpoint, all or nothing. The file's other tables stay.

    Args:
        palette_bits: From 4 to 8. Palettises the floats that get smaller by it, which rounds them.
    """
    if not isinstance(tensors, Mapping) or not all(isinstance(name, str) for name in tensors):
        raise OptionError("a checkpoint is saved from a dict of arrays by name")
    bits = whole_number("palette_bits", palette_bits, INDEX_BITS[0], INDEX_BITS[-1])
    nbytes = sum(getattr(array, "nbytes", 0) for array in tensors.values())
    path = destination(path, "a checkpoint", ".sqlite3")
    write_checkpoint(lambda: (_packed(*it, bits) for it in tensors.items()), path, nbytes)


def _packed(name: str, given: ArrayLike, bits: int | None) -> StoredTensor:
    try:
        array = plain_array(given)
        dtype = DType.of(array.dtype)
        if bits and dtype.is_float and dtype is not DType.bfloat16:
            palette = Palette(dtype, bits, PALETTE_BLOCK)
            if palette.nbytes(array.size) < array.nbytes:
                Entry(name, TensorType.of(array), palette).require_storable()  # before it is read
                if np.isfinite(array).all():
                    return StoredTensor.of(name, array, palette)
        return StoredTensor.of(name, array)
    except Error as error:
        raise error.at(f"tensor {name!r}") from None
    except ValueError as error:
        raise OptionError(f"tensor {name!r} is not an array: {error}") from None

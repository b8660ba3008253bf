"""ai.onnx.ml's operators on maps, which are only ever a model's inputs and outputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorkiln.errors import DTypeError, FormatError
from tensorkiln.formats.onnx.context import NodeContext, choice
from tensorkiln.formats.onnx.converters.lookups import look_up
from tensorkiln.formats.onnx.converters.text import cast_with_text
from tensorkiln.formats.onnx.registry import ML, converts
from tensorkiln.formats.onnx.values import Map
from tensorkiln.graph import guards
from tensorkiln.operators import Term
from tensorkiln.operators.elementwise import Min
from tensorkiln.operators.indexing import Put
from tensorkiln.operators.text import FormatNumbers
from tensorkiln.tensor.dtypes import DType

_CASTS = {"TO_FLOAT": DType.float32, "TO_INT64": DType.int64, "TO_STRING": DType.string}


@converts("ZipMap", domain=ML)
def zip_map(
    ctx: NodeContext,
    x: Term,
    *,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
) -> Map[Term]:
    """The keys are sorted, as in ONNX Runtime. Of equal ones, the last counts."""
    labels = _one_of(classlabels_int64s, classlabels_strings)
    rows = x.unsqueeze(0) if x.rank == 1 else x
    if rows.rank > 2:
        rows = rows.merge_axes(1, rows.rank)
    rows.type.require_rank(2)
    ctx.writer.require(guards.equal(rows.shape[1], len(labels), "{} scores have {} labels"))
    columns = dict(sorted((label, number) for number, label in enumerate(labels)))
    if list(columns) != list(labels):
        rows = rows.gather(ctx.writer.constant(list(columns.values())), 1)
    keys = ctx.writer.constant(list(columns), DType.string if classlabels_strings else DType.int64)
    return Map(keys, rows.astype(DType.float32))


@converts("DictVectorizer", domain=ML)
def vectorize(
    ctx: NodeContext,
    x: Map[Term],
    *,
    int64_vocabulary: Sequence[int] = (),
    string_vocabulary: Sequence[str] = (),
) -> Term:
    words = _one_of(int64_vocabulary, string_vocabulary)
    vocabulary = np.array(words, object if string_vocabulary else np.int64)
    columns = look_up(x.keys, vocabulary, np.arange(len(words) + 1))
    row = Put()(x.values.coerce(0).expand([len(words) + 1]), x.values, columns)
    if len(firsts := {word: n for n, word in reversed(list(enumerate(words)))}) < len(words):
        return row.gather(ctx.writer.constant([[firsts[word] for word in words]]))
    return row.slice(0, 0, len(words)).unsqueeze(0)


@converts("CastMap", domain=ML)
def cast_map(ctx: NodeContext, x: Map[Term], *, cast_to: str, map_form: str, max_map: int) -> Term:
    """A sparse map's keys are positions, and those beyond `max_map` are dropped."""
    dtype = choice(_CASTS, cast_to, "cast_to")
    is_printed = dtype is DType.string and x.values.dtype.is_float
    values = FormatNumbers(decimals=6)(x.values) if is_printed else cast_with_text(x.values, dtype)
    if choice({"DENSE": True, "SPARSE": False}, map_form, "map_form"):
        return values.unsqueeze(0)
    if x.keys.dtype is not DType.int64:
        raise DTypeError(f"the keys must be int64, not {x.keys.dtype}")
    lowest = ctx.size(x.keys.pad_axis(0, 0, 1).min([0]))
    ctx.writer.require(guards.at_most(0, lowest, "the key {1} is negative"))
    blank = ctx.writer.constant("0.f" if dtype is DType.string else 0, dtype).expand([max_map + 1])
    return Put()(blank, values, Min()(x.keys, max_map)).slice(0, 0, max_map).unsqueeze(0)


def _one_of(numbers: Sequence[int], strings: Sequence[str]) -> Sequence[Any]:
    if bool(numbers) == bool(strings):
        raise FormatError("it must list either integers or strings")
    return numbers or strings

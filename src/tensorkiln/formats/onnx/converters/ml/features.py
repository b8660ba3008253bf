"""Selecting, joining, filling and scaling numeric features."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tensorkiln.errors import DTypeError, FormatError, ShapeError
from tensorkiln.formats.onnx.context import NodeContext, choice
from tensorkiln.formats.onnx.converters.requirements import as_rows
from tensorkiln.formats.onnx.registry import ML, converts
from tensorkiln.graph import guards, sizes
from tensorkiln.operators import Term
from tensorkiln.operators.base import require_dtype
from tensorkiln.operators.elementwise import Sqrt
from tensorkiln.operators.terms import concatenate
from tensorkiln.tensor.dtypes import NUMBERS, DType

_NORMS: dict[str, Callable[[Term], Term]] = {
    # As in ONNX Runtime, this is the highest element and not the highest magnitude.
    "MAX": lambda x: x.equals(x).where(x, -math.inf).max([-1], keepdims=True),
    "L1": lambda x: abs(x).sum([-1], keepdims=True),
    "L2": lambda x: Sqrt()((x * x).sum([-1], keepdims=True)),
}


def as_floats(x: Term) -> Term:
    require_dtype(x.type, NUMBERS, "the input")
    return x.astype(DType.float32)


def with_features(x: Term, count: int) -> Term:
    """The input, with a guard that its last axis has this size."""
    x.type.require_rank(1, or_more=True)
    x.writer.require(guards.equal(count, x.shape[-1], "the model takes {} features, not {}"))
    return x.reshape((*x.shape[:-1], count))


def _per_feature(x: Term, values: Sequence[float]) -> Term:
    """The input, checked against an attribute that has one value, or one for each feature."""
    return x if len(values) == 1 else with_features(x, len(values))


@converts("ArrayFeatureExtractor", domain=ML)
def extract_features(ctx: NodeContext, x: Term, indices: Term) -> Term:
    """A negative index counts from the end. skl2onnx's radius neighbours rely on that."""
    x.type.require_rank(1, or_more=True)
    rows = x.unsqueeze(0) if x.rank == 1 else x
    return rows.gather(indices.reshape([indices.type.size]), -1)


@converts("FeatureVectorizer", domain=ML)
def join_features(ctx: NodeContext, *inputs: Term, inputdimensions: Sequence[int] = ()) -> Term:
    """Each input is cut, or padded with zeros, to its stated width."""
    if len(inputdimensions) != len(inputs) or min(inputdimensions) < 0:
        raise ShapeError(f"{list(inputdimensions)} cannot be the widths of {len(inputs)} inputs")
    columns = []
    for x, width in zip(inputs, inputdimensions, strict=True):
        x.type.require_rank(1, or_more=True)
        rows = as_floats(x.unsqueeze(0) if x.rank == 1 else x.merge_axes(1, x.rank))
        kept = sizes.minimum(rows.shape[1], width)
        padded = rows.slice(1, 0, kept).pad_axis(1, 0, width - kept)
        columns.append(padded.reshape((rows.shape[0], width)))
    return concatenate(columns, 1)


@converts("Binarizer", domain=ML)
def binarize(ctx: NodeContext, x: Term, *, threshold: float) -> Term:
    return ((x if x.dtype.is_float else x.astype(DType.float64)) > threshold).astype(x.dtype)


@converts("Imputer", domain=ML)
def impute(
    ctx: NodeContext,
    x: Term,
    *,
    replaced_value_float: float,
    replaced_value_int64: int,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
) -> Term:
    if bool(imputed_value_floats) == bool(imputed_value_int64s):
        raise FormatError("it needs either imputed_value_floats or imputed_value_int64s")
    values = imputed_value_floats or imputed_value_int64s
    if not (x.dtype.is_float if imputed_value_floats else x.dtype.is_integer):
        raise DTypeError(f"its imputed values do not suit an input of {x.dtype}")
    x = _per_feature(x, values)
    if x.dtype.is_integer:
        is_missing = x.astype(DType.int64).equals(replaced_value_int64)
    else:
        is_nan = math.isnan(replaced_value_float)
        is_missing = ~x.equals(x) if is_nan else x.equals(replaced_value_float)
    return is_missing.where(ctx.writer.constant(values, x.dtype), x).reshape(x.shape)


@converts("Scaler", domain=ML)
def rescale(
    ctx: NodeContext, x: Term, *, offset: Sequence[float] = (), scale: Sequence[float] = ()
) -> Term:
    if not scale or len(offset) != len(scale):
        raise FormatError(f"it has {len(offset)} offsets and {len(scale)} scales")
    x = _per_feature(x if x.dtype is DType.float64 else as_floats(x), scale)
    scaled = (x - ctx.writer.constant(offset, x.dtype)) * ctx.writer.constant(scale, x.dtype)
    return as_floats(scaled).reshape(x.shape)


@converts("Normalizer", domain=ML)
def normalize(ctx: NodeContext, x: Term, *, norm: str) -> Term:
    """A row whose norm is 0 is left as it is."""
    rows = as_floats(as_rows(x))
    norms = choice(_NORMS, norm, "the norm")(rows)
    return (rows / norms.equals(0).where(1, norms)).reshape(x.shape)

"""Operators on text: casting, joining, splitting, normalising, matching and tokenising."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorkiln.errors import FormatError
from tensorkiln.formats.onnx.context import NodeContext, choice
from tensorkiln.formats.onnx.converters.requirements import as_rows
from tensorkiln.formats.onnx.registry import MICROSOFT, converts
from tensorkiln.formats.onnx.schemas import Schema
from tensorkiln.graph import guards, sizes
from tensorkiln.operators import Term, text
from tensorkiln.operators.base import require_dtype
from tensorkiln.operators.elementwise import Max
from tensorkiln.operators.reductions import CumSum
from tensorkiln.operators.size_ops import NonZero, ReadSizes
from tensorkiln.operators.strings import STRINGS, IndexOf
from tensorkiln.tensor.dtypes import DType

_ALPHABETS: dict[str, text.Alphabet] = {  # by a locale's name or its language
    **dict.fromkeys(["C", "POSIX"], "ascii"),
    **dict.fromkeys(["tr", "az", "crh"], "turkic"),
}


def cast_with_text(x: Term, dtype: DType) -> Term:
    """`astype`, where either type may be string."""
    if dtype is DType.string:
        return x if x.dtype is dtype else text.FormatNumbers()(x)
    if x.dtype is DType.string:
        integer = DType.int64 if dtype.kind == "signed" else DType.uint64
        x = text.ParseNumbers(DType.float64 if dtype.is_float else integer)(x)
    return x.astype(dtype)


@converts("StringConcat")
def join(ctx: NodeContext, a: Term, b: Term) -> Term:
    return text.JoinText()(a, b)


@converts("StringSplit")
def split(
    ctx: NodeContext, x: Term, *, delimiter: str = "", maxsplit: int = -1
) -> tuple[Term, ...]:
    pieces, counts = text.SplitText(sizes.fresh_symbol("pieces"), delimiter, maxsplit).results(x)
    return _padded_rows(ctx, pieces, counts, ""), counts


@converts("RegexFullMatch")
def full_match(ctx: NodeContext, x: Term, *, pattern: str = "") -> Term:
    return text.FullMatch(pattern)(x)


@converts("StringNormalizer")
def normalize(
    ctx: NodeContext,
    x: Term,
    *,
    case_change_action: str,
    is_case_sensitive: int,
    stopwords: Sequence[str] = (),
    locale: str = "en_US",
) -> Term:
    """The locale need not be installed. If only stop words are given, one empty string is left."""
    upper = choice({"NONE": None, "LOWER": False, "UPPER": True}, case_change_action, "the action")
    alphabet = _ALPHABETS.get(locale.replace("-", "_").partition("_")[0], "unicode")
    require_dtype(x.type, STRINGS, "the input")
    ctx.writer.require(guards.equal(1, as_rows(x).shape[0], "the input must have {} row, not {}"))
    words = x.reshape(x.shape[-1:])
    results = words if upper is None else text.ChangeCase(upper, alphabet)(words)
    if stopwords:
        stops = np.array(stopwords, object)
        if not is_case_sensitive:
            lower = text.ChangeCase(False, alphabet)
            words, stops = lower(words), lower.reference(stops)
        count = sizes.fresh_symbol("kept")
        kept = NonZero(count)(IndexOf(tuple(stops))(words).equals(len(stops))).squeeze(0)
        empty = ctx.writer.constant(np.array("", object))
        results = results.gather(kept).pad_axis(0, 0, sizes.maximum(1 - count, 0), empty)
    return results if x.rank == 1 else results.unsqueeze(0)


@converts(
    "Tokenizer",
    domain=MICROSOFT,
    schema=Schema.parse(
        inputs="X: string",
        outputs="Y",
        attributes="""mark: int, mincharnum: int, pad_value: string, separators?: strings,
            tokenexp?: string""",
    ),
)
def tokenize(
    ctx: NodeContext,
    x: Term,
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: Sequence[str] = (),
    tokenexp: str = "",
) -> Term:
    """One empty separator, or the pattern ".", makes each character a token."""
    if not separators and not tokenexp:
        raise FormatError("it needs separators or tokenexp")
    pattern = "" if separators or tokenexp == "." else tokenexp
    cuts = () if separators == [""] else tuple(separators)
    tokenizer = text.Tokenize(sizes.fresh_symbol("tokens"), pattern, cuts, mincharnum, bool(mark))
    tokens, counts = tokenizer.results(as_rows(x))
    return _padded_rows(ctx, tokens, counts.reshape(x.shape), pad_value)


def _padded_rows(ctx: NodeContext, pieces: Term, counts: Term, padding: str) -> Term:
    """Each string's pieces along a new last axis. Kernels pad them much faster than Python."""
    width, lengths = sizes.fresh_symbol("width"), counts.reshape([counts.type.size, 1])
    ReadSizes((width,)).results(Max()(lengths.max([0, 1]), 0))
    places = ctx.writer.iota(width)
    sources = (places < lengths).where(CumSum(0)(lengths) - lengths + places, -1)
    padded = pieces.pad_axis(0, 0, 1, ctx.writer.constant(np.array(padding, object)))
    return padded.gather(sources).reshape((*counts.shape, width))

"""Attention for users: lengths, causality and windows become a range of keys for each query."""

from __future__ import annotations

from numbers import Real

from tensorkiln.errors import DTypeError, OptionError, ShapeError
from tensorkiln.frontend.operands import Operand, as_float, integer, size_of, term_of
from tensorkiln.frontend.tracer import operation
from tensorkiln.graph import Size, guards, sizes
from tensorkiln.operators import Term
from tensorkiln.operators.attention import Attention
from tensorkiln.operators.elementwise import Min
from tensorkiln.tensor.dtypes import DType


@operation
def attention(
    query: Operand,
    keys: Operand,
    values: Operand,
    *,
    causal: bool = False,
    length: Operand = None,
    window: int | None = None,
    scale: float | None = None,
    bias: Operand = None,
) -> Term:
    """`softmax(query @ keys.mT * scale + bias) @ values`, on `[batch, heads, tokens, size]`.

    Keys and values may have fewer heads than the query, and a narrower type. Only the first
    `length` of them count, which is a number, or one for each sequence. The queries stand at the
    last of those positions. With `causal` a query sees no later key, and with a `window` no key
    that is so many positions away, or more. A query that sees no key gives 0.
    """
    query, keys, values = map(as_float, (query, keys, values))
    if scale is not None and not isinstance(scale, Real):
        raise OptionError(f"scale must be a number, not {scale!r}")
    op = Attention(None if scale is None else float(scale))
    biases = [] if bias is None else [term_of(bias)]
    ends = query.writer.sizes(keys.shape[2:3] or [0], ()) if length is None else _lengths(length)
    _check_unsliced(op, query, keys, values, ends, ends, *biases)
    if length is not None:  # so that the cost follows the length, and not a cache's capacity
        longest = _longest(ends, keys.shape[2])
        biases = [_leading_keys(it, keys.shape[2], longest) for it in biases]
        keys, values = keys.slice(2, 0, longest), values.slice(2, 0, longest)

    places = query.writer.iota(query.shape[2]) + (ends - query.shape[2])
    first, end = ends.coerce(0), places + 1 if causal else ends
    if window is not None:
        if (reach := min(integer(window), sizes.MAX_FREE_SIZE)) < 1:
            raise OptionError(f"window must be at least 1, not {window}")
        first, end = places + (1 - reach), end if causal else Min()(end, places + reach)
    return op(query, keys, values, first, end, *biases)


def _lengths(given: Operand) -> Term:
    """As a scalar, or as `[batch, 1]`."""
    length = term_of(given)
    if not length.dtype.is_integer:
        raise DTypeError(f"length must be an integer, not {length.dtype}")
    if length.rank > 1:
        raise ShapeError(f"length must be a number, or one for each sequence, not {length.type}")
    length = length.astype(DType.int64)
    return length.unsqueeze(1) if length.rank else length


def _check_unsliced(op: Attention, *operands: Term) -> None:
    """Slicing would hide that the keys, the values and the bias differ in length."""
    types = [it.type for it in operands]
    op.infer(*types)
    for guard in op.guards(*types):
        operands[0].writer.require(guard)


def _longest(lengths: Term, capacity: Size) -> Size:
    if lengths.rank:
        padded = lengths.pad_axis(0, 0, 1)  # a batch may be empty
        shortest, longest = size_of(padded.min([0, 1])), size_of(padded.max([0, 1]))
    else:
        shortest = longest = size_of(lengths)
    lengths.writer.require(guards.Guard(shortest, "length cannot be {}", (shortest,)))
    lengths.writer.require(guards.at_most(longest, capacity, "length is {}, but there are {} keys"))
    return longest


def _leading_keys(bias: Term, capacity: Size, count: Size) -> Term:
    return bias.expand((*bias.shape[:-1], capacity)).slice(-1, 0, count)

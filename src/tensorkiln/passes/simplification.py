"""Rewrites that keep results, NaN and infinity included, up to rounding."""

from __future__ import annotations

import math

import numpy as np

from tensorkiln.graph import sizes
from tensorkiln.operators import Op, Term
from tensorkiln.operators.activations import Softmax
from tensorkiln.operators.elementwise import (
    Add,
    And,
    Cast,
    Div,
    Erf,
    Mul,
    Or,
    Pow,
    Sqrt,
    Sub,
    Where,
)
from tensorkiln.operators.indexing import Gather
from tensorkiln.operators.linalg import MatMul
from tensorkiln.operators.movement import Concat, Expand, Pad, Reshape, Slice, Transpose
from tensorkiln.operators.terms import match_producer
from tensorkiln.passes.rewriter import Declined, Outcome, Rewrites, scalar_of
from tensorkiln.tensor.dtypes import holds_every_value

simplify = Rewrites()


@simplify.on(Reshape, Expand)
def skip_same_shape(op: Reshape | Expand, x: Term) -> Outcome:
    return x if x.shape == op.shape else None


@simplify.on(Reshape)
def merge_reshapes(op: Reshape, x: Term) -> Outcome:
    inner = match_producer(x, Reshape)
    return inner[1][0].reshape(op.shape) if inner else None


@simplify.on(Transpose)
def merge_transposes(op: Transpose, x: Term) -> Outcome:
    perm = op.perm
    if inner := match_producer(x, Transpose):
        perm, x = tuple(inner[0].perm[axis] for axis in perm), inner[1][0]
    if perm == tuple(range(x.rank)):
        return x
    return x.transpose(*perm) if inner else None


@simplify.on(Slice)
def skip_whole_slice(op: Slice, x: Term) -> Outcome:
    return x if (op.start, op.count, op.step) == (0, x.shape[op.axis], 1) else None


@simplify.on(Slice)
def slice_first_piece(op: Slice, x: Term) -> Outcome:
    if op.start != 0 or op.step != 1 or not (producer := match_producer(x, Concat)):
        return None
    concat, (first, *_) = producer
    is_same_axis = x.type.axis(concat.axis) == x.type.axis(op.axis)
    return first if is_same_axis and first.shape[op.axis] == op.count else None


@simplify.on(Pad)
def skip_empty_padding(op: Pad, x: Term, fill: Term) -> Outcome:
    return x if set(op.before + op.after) <= {0} else None


@simplify.on(Concat)
def skip_empty_pieces(op: Concat, *pieces: Term) -> Outcome:
    kept = [piece for piece in pieces if piece.shape[op.axis] != 0] or [pieces[0]]
    if len(kept) == 1:
        return kept[0]
    return op(*kept) if len(kept) < len(pieces) else None


@simplify.on(Concat)
def rejoin_slices(op: Concat, *pieces: Term) -> Outcome:
    """Adjacent parts of one tensor, as a Split leaves them, become one piece."""
    joined, axis = [pieces[0]], pieces[0].type.axis(op.axis)
    for piece in pieces[1:]:
        match match_producer(joined[-1], Slice), match_producer(piece, Slice):
            case (first, [x]), (second, [y]) if x.value is y.value and _adjoin(first, second, axis):
                joined[-1] = x.slice(axis, first.start, first.count + second.count)
            case _:
                joined.append(piece)
    return op(*joined) if len(joined) < len(pieces) else None


def _adjoin(first: Slice, second: Slice, axis: int) -> bool:
    is_along = (first.axis, first.step) == (second.axis, second.step) == (axis, 1)
    return is_along and first.start + first.count == second.start


@simplify.on(Gather)
def slice_for_one_index(op: Gather, x: Term, indices: Term) -> Outcome:
    index, size = scalar_of(indices), x.shape[op.axis]
    if not isinstance(index, int):
        return None
    if not sizes.at_most(max(index + 1, -index), size):
        return Declined(f"index {index} may be out of range")
    picked = x.slice(op.axis, index if index >= 0 else size + index, 1)
    return picked.split_axis(op.axis, indices.shape)


@simplify.on(Cast)
def skip_lossless_cast(op: Cast, x: Term) -> Outcome:
    if x.dtype is op.to:
        return x
    if not (inner := match_producer(x, Cast)):
        return None
    (source,) = inner[1]
    if not holds_every_value(x.dtype, source.dtype):
        return Declined(f"{source.dtype} to {x.dtype} can change values")
    if op.to.is_integer and x.dtype.is_float != source.dtype.is_float:
        return Declined("floats saturate where integers wrap")
    return source.astype(op.to)


@simplify.on(Add, Sub, Mul, Div)
def skip_neutral_operand(op: Op, a: Term, b: Term) -> Outcome:
    neutral = 0 if isinstance(op, Add | Sub) else 1
    for x, other in [(a, b), (b, a)] if isinstance(op, Add | Mul) else [(a, b)]:
        number = scalar_of(other)
        if number == neutral and other.rank <= x.rank:
            flips_zero = (math.copysign(1, number) > 0) == isinstance(op, Add)
            if neutral == 0 and x.dtype.is_float and flips_zero:
                return Declined("-0 would keep its sign")
            return x
    return None


@simplify.on(And, Or)
def skip_neutral_truth_value(op: And | Or, a: Term, b: Term) -> Outcome:
    for x, other in (a, b), (b, a):
        if scalar_of(other) is isinstance(op, And) and other.rank <= x.rank:
            return x
    return None


@simplify.on(Pow)
def multiply_for_small_power(op: Pow, x: Term, exponent: Term) -> Outcome:
    power = scalar_of(exponent)
    if power not in (-1, 1, 2, 3) or exponent.rank > x.rank:
        return None
    if power == 3 and x.dtype.is_half:
        return Declined("the square would be rounded to half precision")
    if power == -1:
        return 1 / x
    return x if power == 1 else x * x if power == 2 else x * x * x


@simplify.on(Pow)
def take_root_for_half_power(op: Pow, x: Term, exponent: Term) -> Outcome:
    """Unlike a root, a power of -0 or of minus infinity is that of its magnitude."""
    power = scalar_of(exponent)
    if power is None or abs(power) not in (0.5, 1.5) or exponent.rank > x.rank or x.dtype.is_half:
        return None
    root = x.equals(-math.inf).where(math.inf, abs(Sqrt()(x)))
    if power > 0:
        return root if power == 0.5 else root * abs(x)
    return 1 / root if power == -0.5 else 1 / root / abs(x)


@simplify.on(Div)
def multiply_by_exact_reciprocal(op: Div, x: Term, divisor: Term) -> Outcome:
    number = scalar_of(divisor)
    if not isinstance(number, float) or divisor.rank > x.rank:
        return None
    if abs(math.frexp(number)[0]) != 0.5 or not 2**-14 <= abs(number) <= 2**14:
        return Declined(f"1 / {number} is not exact")
    return x * (1 / number)


@simplify.on(Erf)
def multiply_under_erf(op: Erf, x: Term) -> Outcome:
    """`erf` is smooth, so an error in the last bit of its argument is only rounding."""
    product = _as_product(x)
    return None if product is None else op(product)


@simplify.on(Softmax)
def multiply_scores(op: Softmax, x: Term) -> Outcome:
    """Attention scores already carry more rounding error than a reciprocal adds."""
    masked = match_producer(x, Add)
    scores, *mask = masked[1] if masked else [x]
    quotient = match_producer(scores, Div)
    if not quotient or not match_producer(quotient[1][0], MatMul):
        return None
    product = _as_product(scores)
    return None if product is None else op(product + mask[0] if mask else product)


def _as_product(x: Term) -> Term | None:
    """A division by a constant as a multiplication, to within a unit in the last place."""
    if not (quotient := match_producer(x, Div)) or x.dtype.is_half:
        return None
    dividend, divisor = quotient[1]
    number = scalar_of(divisor)
    if number is None or divisor.rank > dividend.rank or not 2**-14 <= abs(number) <= 2**14:
        return None
    return dividend * (1 / number)


@simplify.on(Where)
def skip_settled_choice(op: Where, condition: Term, if_true: Term, if_false: Term) -> Outcome:
    expand = match_producer(condition, Expand)
    array = (expand[1][0] if expand else condition).value.array
    if array is None or array.size == 0 or not np.all(array == array.flat[0]):
        return None
    shape = op.infer(condition.type, if_true.type, if_false.type).shape
    return (if_true if array.flat[0] else if_false).expand(shape)

"""Rewrites for a product with a softmax, such as attention that an exporter has written out.

It gets attention's kernel if the softmax is of another product, and only monotonic elementwise
steps and changes of the batch's shape lie between: scales, biases, masks and soft caps, in any
order. Any other such product is at least spared subnormal weights.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from tensorkiln.graph import Node, Shape, Size, Symbol, Value, guards, sizes
from tensorkiln.operators import Op, Term, op_of
from tensorkiln.operators.activations import Softmax
from tensorkiln.operators.elementwise import (
    Add,
    Div,
    Elementwise,
    Equal,
    Exp,
    Max,
    Min,
    Mul,
    Not,
    Sub,
    Tanh,
    Where,
)
from tensorkiln.operators.linalg import MatMul
from tensorkiln.operators.movement import Concat, Reshape, Transpose, View
from tensorkiln.operators.terms import match_producer
from tensorkiln.passes.rewriter import Declined, Outcome, Rewrites, scalar_of
from tensorkiln.schedule import indexing
from tensorkiln.schedule.attention import as_stored, unexpanded, why_no_kernel
from tensorkiln.schedule.buffers import Index, ravel_index
from tensorkiln.schedule.primitives import Copy, ScoreStep, SoftmaxAttention
from tensorkiln.tensor.dtypes import DType

# The inputs in which each operator is monotonic.
_SCORE_PORTS: dict[type[Op], tuple[int, ...]] = {
    **dict.fromkeys([Add, Sub, Mul, Max, Min], (0, 1)),
    **dict.fromkeys([Div, Tanh, Reshape, Transpose], (0,)),
    Where: (1, 2),
}
_MAX_STEPS = 12
_MAX_FACTOR = 2**14  # that is moved; a greater one might decide what overflows
_LEAST_WEIGHT = 2**-100  # its products with ordinary numbers are normal
_UNDERFLOW = -104  # exp of anything less is 0

softmax_products = Rewrites()  # before lowering, for a back end that has attention's kernel


class _Weights(NamedTuple):
    """A softmax, and what a product's operand does to it."""

    softmax: Softmax
    scores: Term
    views: list[Node]
    zeroes_nan: bool
    is_shared: bool  # something else reads it too


class _Link(NamedTuple):
    """A node between the product and the softmax, and the input at which the scores enter it."""

    node: Node
    port: int


@softmax_products.on(MatMul)
def recognise_attention(op: MatMul, a: Term, values: Term) -> Outcome:
    weights = _weights(a)
    if not weights or min(a.rank, values.rank) < 2 or values.value.is_constant:
        return None
    scores = weights.scores
    if scores.type.axis(weights.softmax.axis) != scores.rank - 1:
        return None
    links = _links_from_product(scores.value, _MAX_STEPS)
    if links is None or not all(_keeps_rows(it) for it in weights.views):
        return None
    product = (links[0].node.inputs[links[0].port] if links else scores.value).producer
    assert product is not None
    if any(it.is_constant or it.type.rank < 2 for it in product.inputs):
        return None
    if weights.is_shared:
        return Declined("something else reads the weights of this attention")
    left, right = map(a.writer.term, product.inputs)
    found = _Scores(left, right, product.output.shape)
    for link in [*links, *(_Link(it, 0) for it in weights.views)]:
        found.follow(link)
    shape = op.infer(a.type, values.type).shape
    found.shape = (*shape[:-1], a.shape[-1])
    return _attention(found, values, weights.zeroes_nan, shape)


@softmax_products.on(MatMul)
def raise_tiny_weights(op: MatMul, a: Term, b: Term) -> Outcome:
    """Intel's processors multiply subnormal numbers a hundred times slower than others.

    A weight that is not 0 stays so, which keeps an infinity that it multiplies from becoming NaN.
    """
    left, right = _raised(a), _raised(b)
    return op(left or a, right or b) if left or right else None


def _raised(x: Term) -> Term | None:
    if not (weights := _weights(x)):
        return None
    if weights.is_shared:  # the other readers get the exact numbers
        return (x > 0).where(Max()(x, _LEAST_WEIGHT), x)
    axes = [weights.softmax.axis]
    shifted = weights.scores - weights.scores.max(axes, keepdims=True)
    x = Exp()((shifted < _UNDERFLOW).where(shifted, Max()(shifted, math.log(_LEAST_WEIGHT))))
    x = x * (1 / x.sum(axes, keepdims=True))
    x = x.equals(x).where(x, 0) if weights.zeroes_nan else x
    for view in weights.views:
        x = op_of(view)(x)
    return x


# Matching


def _weights(x: Term) -> _Weights | None:
    views: list[Node] = []
    zeroes_nan, is_shared = False, len(x.value.uses) > 1
    while (node := x.value.producer) and x.dtype is DType.float32:
        source = x.writer.term(node.inputs[0]) if node.inputs else x
        if isinstance(node.op, Softmax):
            return _Weights(node.op, source, views[::-1], zeroes_nan, is_shared)
        if isinstance(node.op, Reshape | Transpose):
            views.append(node)
            x, readers = source, 1
        elif guarded := _without_nan_guard(x):
            x, readers, zeroes_nan = guarded, 2, True
        else:
            break
        is_shared |= len(x.value.readers) > readers
    return None


def _without_nan_guard(x: Term) -> Term | None:
    """The `p` of `where(isnan(p), 0, p)`."""
    if not (where := match_producer(x, Where)):
        return None
    condition, kept, fill = where[1]
    if negation := match_producer(condition, Not):
        (condition,), kept, fill = negation[1], fill, kept
    equal = match_producer(condition, Equal)
    is_guard = equal and all(it.value is kept.value for it in equal[1]) and scalar_of(fill) == 0
    return kept if is_guard and kept.shape == x.shape else None


def _links_from_product(scores: Value, most: int) -> list[_Link] | None:
    """In running order. None if no product leads to these scores alone."""
    node = scores.producer
    if node is None or len(scores.uses) > 1 or scores.dtype is not DType.float32:
        return None
    if type(node.op) is MatMul:
        return []
    if most == 0 or (isinstance(node.op, View) and not _keeps_matrices(node)):
        return None
    for port in _SCORE_PORTS.get(type(op_of(node)), ()):
        source = node.inputs[port]
        if isinstance(node.op, Elementwise) and _is_repeated(source.shape, scores.shape):
            continue
        if (links := _links_from_product(source, most - 1)) is not None:
            return [*links, _Link(node, port)]
    return None


def _is_repeated(shape: Shape, result: Shape) -> bool:
    ones = (1,) * (len(result) - len(shape))
    return any(old == 1 != new for old, new in zip(ones + shape, result, strict=True))


def _keeps_matrices(view: Node) -> bool:
    """Whether it leaves the last two axes the last."""
    old, new = view.inputs[0].shape, view.output.shape
    if isinstance(view.op, Transpose):
        return min(view.op.perm[-2:]) == len(old) - 2
    return len(old) >= 2 and old[-2:] == new[-2:]


def _keeps_rows(view: Node) -> bool:
    is_swap = isinstance(view.op, Transpose) and view.op.perm[-1] != len(view.op.perm) - 1
    return _keeps_matrices(view) and not is_swap


# Rewriting


class _Scores:
    """`steps(query @ keys.mT * scale)`, where all the terms broadcast to fit `shape`."""

    def __init__(self, left: Term, right: Term, shape: Shape) -> None:
        self.shape, self.scale, self._writer = shape, 1.0, left.writer
        self.query, self.keys = self._unscaled(left), self._unscaled(right).transposed()
        self.steps: list[ScoreStep] = []
        self.operands: list[Term] = []

    def _unscaled(self, x: Term) -> Term:
        if node := x.value.producer:
            for port, source in enumerate(node.inputs):
                if source.shape == x.shape and self._take_factor(_Link(node, port)):
                    return x.writer.term(source)
        return x

    def _take_factor(self, link: _Link) -> bool:
        """Add the node to the scale, if it multiplies or divides by a moderate constant."""
        node, port = link
        if not isinstance(node.op, Mul) and not (isinstance(node.op, Div) and port == 0):
            return False
        number = scalar_of(self._writer.term(node.inputs[1 - port]))
        if number is None or not 1 / _MAX_FACTOR <= abs(number) <= _MAX_FACTOR:
            return False
        self.scale *= number if isinstance(node.op, Mul) else 1 / number
        return True

    def follow(self, link: _Link) -> None:
        op = link.node.op
        if isinstance(op, Reshape | Transpose):
            self.move(op)
        elif self.steps or not self._take_factor(link):
            assert isinstance(op, Elementwise)
            others = [it for port, it in enumerate(link.node.inputs) if port != link.port]
            operands = [unexpanded(self._writer.term(it)) for it in others]
            if not isinstance(op, Add) or not _is_zero(operands[0]):
                self.steps.append(ScoreStep(op, link.port))
                self.operands += operands
        self.shape = link.node.output.shape

    def move(self, view: Reshape | Transpose) -> None:
        """Apply a view of the scores to all that they are made of."""
        *batch, queries, length = self.shape
        query, keys = (
            x.expand((*batch, rows, x.shape[-1]))
            for x, rows in [(self.query, queries), (self.keys, length)]
        )
        if isinstance(view, Reshape):
            query, keys = (x.reshape((*view.shape[:-2], *x.shape[-2:])) for x in (query, keys))
        else:
            perm = (*view.perm[:-2], len(batch), len(batch) + 1)
            query, keys = (keys, query) if perm != view.perm else (query, keys)
            query, keys = query.transpose(*perm), keys.transpose(*perm)
        self.query, self.keys = query, keys
        self.operands = [self._moved(it, view) for it in self.operands]

    def _moved(self, x: Term, view: Reshape | Transpose) -> Term:
        """If the operand must be copied, that is done before it is broadcast."""
        if x.type.size == 1:
            return x.reshape(())
        if isinstance(view, Transpose):
            return view(x.reshape((1,) * (len(self.shape) - x.rank) + x.shape))
        keeps_its_axes = view.shape[-x.rank :] == self.shape[-x.rank :]
        return x if keeps_its_axes else view(Copy()(x).expand(self.shape))


def _is_zero(x: Term) -> bool:
    return x.value.array is not None and not x.value.array.any()


def _attention(scores: _Scores, values: Term, zeroes_nan: bool, shape: Shape) -> Outcome:
    *batch, queries, length = scores.shape
    heads = (sizes.product(batch[:-1]), sizes.product(batch[-1:]))
    scores.move(Reshape((*heads, queries, length)))
    query, keys, matrix = scores.query, scores.keys, values.shape[-2:]
    values = values.expand((*batch, *matrix)).reshape((*heads, *matrix))
    if declined := why_no_kernel(query, values):
        return declined
    if _is_transposed_cache(keys) or _is_transposed_cache(values):
        return Declined("the kernel would need a transposed copy of the cache")
    if isinstance(count := heads[1], int) and (size := _group_size(count, keys, values)) > 1:
        keys, values = (x.slice(1, 0, count // size, size) for x in (keys, values))
    query.writer.require(guards.within_symbol_limit(length))
    op = SoftmaxAttention(scores.scale, tuple(scores.steps), zeroes_nan)
    return op(query, as_stored(keys), as_stored(values), *scores.operands).reshape(shape)


def _viewed(x: Term, index: Index) -> tuple[Value, Size]:
    """The value that `x` is a view of, and the element's position in it."""
    value = x.value
    for _ in range(2 * indexing.MAX_RESHAPES):
        if not (view := value.producer) or not isinstance(view.op, View):
            break
        value, index = view.inputs[0], indexing.source_index(view, index)
    return value, ravel_index(index, value.shape)


def _is_transposed_cache(x: Term) -> bool:
    index = indexing.loops_over(x.shape)
    source, position = _viewed(x, index)
    is_cache = source.producer is None or isinstance(source.producer.op, Concat)
    column = index[-1]
    return is_cache and isinstance(column, Symbol) and indexing.stride_along(position, column) != 1


def _group_size(heads: int, keys: Term, values: Term) -> int:
    """How many adjacent heads have the same keys and values, as after `repeat_interleave`."""

    def repeats(x: Term, size: int) -> bool:
        batch, _, *matrix = indexing.loops_over(x.shape)
        group, member = indexing.loop("group", heads // size), indexing.loop("member", size)
        _, position = _viewed(x, (batch, group * size + member, *matrix))
        return member not in sizes.symbols_in([position])

    divisors = (it for it in range(heads, 1, -1) if heads % it == 0)
    return next((it for it in divisors if repeats(keys, it) and repeats(values, it)), 1)

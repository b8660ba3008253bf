"""Einsum, as matrix products in the order that opt_einsum finds cheapest."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass

from tensorkiln.errors import ShapeError
from tensorkiln.graph import Size, guards, sizes
from tensorkiln.graph.estimates import estimate
from tensorkiln.operators.terms import Term

_SUBSCRIPTS = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")
_TYPICAL_SIZE = 256  # of a free axis: above most heads and ranks, and below most widths


@dataclass(frozen=True)
class _Labelled:
    term: Term
    labels: list[str]

    def size(self, label: str) -> Size:
        return self.term.shape[self.labels.index(label)]

    def arranged(self, order: list[str]) -> Term:
        return self.term.transpose(*map(self.labels.index, order))

    def summed_except(self, needed: set[str]) -> _Labelled:
        dropped = [axis for axis, label in enumerate(self.labels) if label not in needed]
        kept = [label for label in self.labels if label in needed]
        return _Labelled(self.term.sum(dropped) if dropped else self.term, kept)


def einsum(equation: str, *inputs: Term) -> Term:
    left, arrow, right = "".join(equation.split()).partition("->")
    if len(left.split(",")) != len(inputs):
        raise ShapeError(f"{equation!r} is not an equation for {len(inputs)} inputs")
    subscripts = [_labels(text, x.rank) for text, x in zip(left.split(","), inputs, strict=True)]
    counts = Counter(label for labels in subscripts for label in labels)
    ellipsis = sorted((label for label in counts if label[0] == "-"), key=int)
    if arrow:
        wanted = _labels(right, len(right.replace("...", "")) + len(ellipsis) * ("..." in right))
    else:
        wanted = ellipsis + sorted(
            label for label in counts if counts[label] == 1 and label not in ellipsis
        )
    if len(set(wanted)) < len(wanted) or not counts.keys() >= set(wanted):
        raise ShapeError(
            f"the result of {equation!r} repeats a letter, or has one that no input has"
        )
    factors = [_diagonal(x.widened(), it) for x, it in zip(inputs, subscripts, strict=True)]
    for step in _contraction_path(factors, wanted):
        product, *others = (factors[number] for number in sorted(step))
        factors = [factor for number, factor in enumerate(factors) if number not in step]
        while others:
            other = others.pop(0)
            needed = set(wanted).union(*(it.labels for it in factors + others))
            product = _product(product, other, needed)
        factors.append(product)
    (result,) = factors
    return result.summed_except(set(wanted)).arranged(wanted).astype(inputs[0].dtype)


def _contraction_path(factors: list[_Labelled], wanted: list[str]) -> list[tuple[int, ...]]:
    """Each step takes the factors at these positions, and appends their product."""
    if len(factors) < 3:
        return [tuple(range(len(factors)))]
    import opt_einsum  # few models need it

    extents: dict[str, int] = {}
    for factor in factors:
        for label in factor.labels:
            extents[label] = max(extents.get(label, 1), estimate(factor.size(label), _TYPICAL_SIZE))
    letters = {label: opt_einsum.get_symbol(number) for number, label in enumerate(extents)}
    spread = [[label for label in it.labels if it.size(label) != 1] for it in factors]
    wanted = [label for label in wanted if any(label in labels for labels in spread)]
    *operands, result = ("".join(map(letters.__getitem__, it)) for it in (*spread, wanted))
    shapes = [tuple(map(extents.__getitem__, labels)) for labels in spread]
    path, _ = opt_einsum.contract_path(f"{','.join(operands)}->{result}", *shapes, shapes=True)
    return list(path)


def _labels(text: str, rank: int) -> list[str]:
    """The axes under an ellipsis are labelled by their distance from its end: -2, -1."""
    match = _SUBSCRIPTS.fullmatch(text)
    hidden = rank - len(text.replace("...", ""))
    if match is None or hidden < 0 or (hidden and not match[2]):
        raise ShapeError(f"the subscripts {text!r} do not fit a rank of {rank}")
    return [*match[1], *map(str, range(-hidden, 0)), *match[3]]


def _diagonal(x: Term, labels: list[str]) -> _Labelled:
    while repeated := [label for label in labels if labels.count(label) > 1]:
        pair = [axis for axis, label in enumerate(labels) if label == repeated[0]][:2]
        rest = [axis for axis in range(x.rank) if axis not in pair]
        size, other = (x.shape[axis] for axis in pair)
        x.writer.require(guards.equal(size, other, "a diagonal needs equal sizes, not {} and {}"))
        square = x.transpose(*rest, *pair).merge_axes(len(rest), x.rank)
        x, labels = square.slice(-1, 0, size, size + 1), [labels[axis] for axis in (*rest, pair[0])]
    return _Labelled(x, labels)


def _product(a: _Labelled, b: _Labelled, needed: set[str]) -> _Labelled:
    a, b = a.summed_except(needed | set(b.labels)), b.summed_except(needed | set(a.labels))
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label in b.labels and label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    depths = [sizes.broadcast(a.size(label), b.size(label)) for label in inner]
    left, right = a.arranged(batch + rows + inner), b.arranged(batch + inner + columns)
    first, heights, widths = len(batch), list(map(a.size, rows)), list(map(b.size, columns))
    left = left.expand((*left.shape[:first], *heights, *depths))
    right = right.expand((*right.shape[:first], *depths, *widths))
    left = left.reshape((*left.shape[:first], sizes.product(heights), sizes.product(depths)))
    right = right.reshape((*right.shape[:first], sizes.product(depths), sizes.product(widths)))
    product = left @ right if inner else left * right
    return _Labelled(
        product.reshape((*product.shape[:first], *heights, *widths)), batch + rows + columns
    )

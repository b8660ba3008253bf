"""The products of gradients, in which 0 absorbs, as NNC's commands."""

from __future__ import annotations

import math

from tensorkiln.formats.nnc.exporter.lowering import spells
from tensorkiln.formats.nnc.exporter.rules.arithmetic import is_equal, zeroed
from tensorkiln.operators import Term, absorbing_products


@spells(absorbing_products.AbsorbingMul)
def multiply(op: absorbing_products.AbsorbingMul, a: Term, b: Term) -> Term:
    return op.as_plain(a, b) or zeroed(zeroed(a * b, a, 0), b, 0)


@spells(absorbing_products.AbsorbingDiv)
def divide(op: absorbing_products.AbsorbingDiv, a: Term, b: Term) -> Term:
    return op.as_plain(a, b) or zeroed(zeroed(a / b, a, 0), abs(b), math.inf)


@spells(
    absorbing_products.AbsorbingMatMul,
    absorbing_products.AbsorbingConv,
    absorbing_products.AbsorbingConvTranspose,
)
def sum_products(op: absorbing_products.Absorbing, a: Term, b: Term, *bias: Term) -> Term:
    """The sum of the finite terms. The plain sum is added where one that is not finite counts."""
    if plain := op.as_plain(a, b, *bias):
        return plain
    product = op.plain(**op.attributes)
    special_a, special_b = (1 - is_equal(x * 0, 0) for x in (a, b))
    nonzero_a, nonzero_b = (1 - is_equal(x, 0) for x in (a, b))
    counted = product(special_a, nonzero_b) + product(nonzero_a, special_b)
    finite = product(zeroed(a, special_a, 1), zeroed(b, special_b, 1), *bias)
    return finite + zeroed(product(a, b), counted, 0)

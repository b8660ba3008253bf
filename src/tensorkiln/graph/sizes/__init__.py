"""Sizes: integers, or polynomials in symbols and in floor division, min, max and broadcast.

Expressions are kept in a canonical form, so `==` is a cheap proof of equality (and `!=` only
means "not proved equal"). A remainder is `a - b * (a // b)`, so an index that is taken apart
and put together again cancels by plain algebra. What division by zero gives is unspecified.

A deep graph gives deeply nested sizes that share their parts. So no operation expands a size into a
tree, recurses to its full depth, or lets a sum or a list of operands grow with the graph.

    expressions    The canonical form, and addition and multiplication
    functions      Division, min, max, broadcast and groups, with their simplifications
    substitution   Replacing symbols
    proofs         Inequalities
    samples        Counterexamples, which end most proofs that would fail before they start
"""

from tensorkiln.graph.sizes.expressions import (
    FUNCTIONS,
    MAX_FREE_SIZE,
    Application,
    Atom,
    Expr,
    Monomial,
    Size,
    Symbol,
    applications_in,
    bounds,
    fits_registers,
    fresh_symbol,
    from_terms,
    hint_of,
    length,
    parse_size,
    product,
    symbols_in,
    terms_of,
    total,
)
from tensorkiln.graph.sizes.functions import (
    broadcast,
    ceildiv,
    clamp,
    floordiv,
    grouped,
    is_negative,
    is_zero,
    maximum,
    may_be_one,
    minimum,
    running_totals,
    ungrouped,
)
from tensorkiln.graph.sizes.proofs import at_most
from tensorkiln.graph.sizes.substitution import Substitution, evaluate, fixed, substitute

__all__ = [
    "FUNCTIONS",
    "MAX_FREE_SIZE",
    "Application",
    "Atom",
    "Expr",
    "Monomial",
    "Size",
    "Substitution",
    "Symbol",
    "applications_in",
    "at_most",
    "bounds",
    "broadcast",
    "ceildiv",
    "clamp",
    "evaluate",
    "fits_registers",
    "fixed",
    "floordiv",
    "fresh_symbol",
    "from_terms",
    "grouped",
    "hint_of",
    "is_negative",
    "is_zero",
    "length",
    "maximum",
    "may_be_one",
    "minimum",
    "parse_size",
    "product",
    "running_totals",
    "substitute",
    "symbols_in",
    "terms_of",
    "total",
    "ungrouped",
]

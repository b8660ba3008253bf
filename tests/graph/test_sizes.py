import operator
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorkiln.graph import Symbol, sizes

A, B, SIGNED = Symbol("a"), Symbol("b"), Symbol("s", 2**63, signed=True)

# Each on sizes, and on plain integers.
FUNCTIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (sizes.minimum, min),
    (sizes.maximum, max),
    (lambda x, y: x // sizes.maximum(y, 1), lambda x, y: x // max(y, 1)),
    (lambda x, y: x % sizes.maximum(y, 1), lambda x, y: x % max(y, 1)),
    (lambda x, y: (x + y) // -3, lambda x, y: (x + y) // -3),
    (lambda x, y: sizes.is_zero(x - y), lambda x, y: int(x == y)),
]

formulas = st.recursive(
    st.sampled_from([A, B, SIGNED]) | st.integers(-4, 9),
    lambda parts: st.tuples(st.sampled_from(FUNCTIONS), parts, parts),
    max_leaves=8,
)
bindings = st.fixed_dictionaries(
    {A: st.integers(0, 12), B: st.integers(0, 12), SIGNED: st.integers(-12, 12)}
)


def symbolic(formula):
    if not isinstance(formula, tuple):
        return formula
    (function, _), left, right = formula
    return function(symbolic(left), symbolic(right))


def plain(formula, values):
    if not isinstance(formula, tuple):
        return values.get(formula, formula)
    (_, function), left, right = formula
    return function(plain(left, values), plain(right, values))


@settings(max_examples=400)
@given(formulas, bindings)
def test_simplifying_keeps_the_value_within_its_bounds(formula, values):
    size, expected = symbolic(formula), plain(formula, values)
    assert sizes.evaluate(size, values) == expected
    low, high = sizes.bounds(size)
    assert low <= expected <= high


@settings(max_examples=300)
@given(formulas, formulas, bindings)
def test_what_is_proved_is_true(left, right, values):
    proved = sizes.at_most(symbolic(left), symbolic(right))
    assert not proved or plain(left, values) <= plain(right, values)


@pytest.mark.parametrize(
    ("size", "simplest"),
    [
        (A * 12 * B // (4 * B), 3 * A),
        (A // 4 * 4 + A % 4, A),
        (A // 2 // 3, A // 6),
        (sizes.minimum(A, A + 1), A),
        (sizes.maximum(A - B, A), A),
        (sizes.broadcast(A, 1), A),
        (sizes.broadcast(A, 7), 7),
        (sizes.broadcast(A, sizes.minimum(A, 512)), A),
    ],
)
def test_equal_sizes_have_one_form(size, simplest):
    assert size == simplest


def test_proofs_see_through_division_min_and_max():
    assert sizes.at_most(A // 2 * 2, A)
    assert sizes.at_most(sizes.minimum(A, B), sizes.maximum(A, 3))
    assert not sizes.at_most(A, A // 2 * 2)


def test_an_undecided_broadcast_follows_its_operands():
    size = sizes.broadcast(A, B)
    found = [sizes.evaluate(size, {A: a, B: b}) for a, b in [(1, 5), (5, 1), (0, 1), (1, 1)]]
    assert found == [5, 5, 0, 1]


def test_a_size_survives_pickling():
    size = sizes.minimum(A * B + 1, A // 2 + 9)
    assert {pickle.loads(pickle.dumps(size))} == {size}

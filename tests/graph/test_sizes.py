import itertools
import operator
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorkiln.graph import Symbol, sizes
from tensorkiln.graph.slices import slice_range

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


def test_equal_sizes_are_one_object():
    assert sizes.maximum(A - 1, B) * 2 + A is A + 2 * sizes.maximum(B, Symbol("a") - 1)


def test_atoms_that_differ_only_in_minus_one_and_minus_two_have_one_order():
    x, y = sizes.maximum(A - 1, B), sizes.maximum(A - 2, B)
    assert x * y == y * x
    assert x + y == y + x


@pytest.mark.parametrize("step", [1, 3, -1, -2])
def test_the_range_of_a_slice_is_pythons(step):
    bounds = [None, 0, 2, -1, -3, 2**63 - 1, -(2**63), SIGNED]
    for start, stop in itertools.product(bounds, repeat=2):
        found = slice_range(A, start, stop, step)
        for size, index in itertools.product(range(6), [-4, 0, 3]):
            values = {A: size, SIGNED: index}
            first, count = (sizes.evaluate(it, values) for it in found)
            wanted = range(size)[values.get(start, start) : values.get(stop, stop) : step]
            assert range(first, first + count * step, step) == wanted
            assert -1 <= first <= size


def test_repeated_slices_keep_a_short_size():
    size = A
    for _ in range(50):
        (_, size), (_, other) = slice_range(size, 1, None, 1), slice_range(size, None, -1, 1)
        assert size == other
    assert size == sizes.maximum(A - 50, 0)


def test_a_size_may_be_nested_deeper_than_pythons_stack():
    size, number = A, 40
    for _ in range(1200):
        size, number = size // 2 + size // 3 + B, number // 2 + number // 3 + 7
    assert sizes.evaluate(size, {A: 40, B: 7}) == number
    assert not sizes.at_most(size, A)
    assert len(str(size)) < 200


def test_nested_divisions_keep_within_a_register():
    size = A
    for _ in range(100):
        size = sizes.ceildiv(size, 2)
    assert sizes.fits_registers(size)
    assert [sizes.evaluate(size, {A: a}) for a in (0, 1, 99)] == [0, 1, 1]


def test_long_lists_of_sizes_are_nested():
    values = {Symbol(f"n{k}"): k % 7 for k in range(100)}
    total, largest = sizes.running_totals(values)[-1], sizes.maximum(*values)
    assert len(total.terms) <= 16
    assert len(largest.operands) <= 8
    assert sizes.ungrouped(total) == sizes.total(values)
    assert [sizes.evaluate(it, values) for it in (total, largest)] == [sum(values.values()), 6]

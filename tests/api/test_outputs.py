"""A run computes only the outputs that it is asked for, and that takes no other compile."""

import itertools

import numpy as np
import pytest
from onnx_models import floats, model
from onnx_runtime import assert_same

import tensorkiln as tk

BRANCHES = """(float[n, 8] x, int64 i, int64 count) => (shared, row, found, power, rows) {
    product = MatMul(x, w)
    shared = Relu(product)
    row = Gather(shared, i)
    found = NonZero(shared)
    power = Loop(count, yes, product) <body = b (int64 k, bool c, s) => (bool d, t) {
        t = Neg(s) d = Identity(c)
    }>
    rows = SplitToSequence(power)
}"""
FEEDS = {"x": floats(3, 8), "i": np.array(1), "count": np.array(3)}


@pytest.fixture(scope="module")
def compiled():
    return tk.compile(model(BRANCHES, w=floats(8, 8), yes=True), cache=False)._compiled


def chosen(compiled, names, **changes):
    variant, outputs = compiled.run(FEEDS | changes, outputs=names)
    assert variant is compiled.default
    return [outputs[name] for name in names]


def test_every_choice_of_outputs(compiled):
    names = [it.name for it in compiled.interface.outputs]
    choices = (it for count in range(1, 6) for it in itertools.combinations(names, count))
    for seed, choice in enumerate(choices):
        x = floats(2 + seed % 5, 8, seed=seed)
        got, (_, whole) = chosen(compiled, choice, x=x), compiled.run(FEEDS | {"x": x})
        assert_same(got, [whole[name] for name in choice], 0)


def test_the_others_are_not_computed(compiled):
    """The loop would never end, and the index is out of range."""
    bad = {"i": np.array(99), "count": np.array(2**62)}
    assert_same(chosen(compiled, ("found",), **bad), chosen(compiled, ("found",)))
    with pytest.raises(tk.RunError, match="index 99"):
        chosen(compiled, ("row",), **bad)

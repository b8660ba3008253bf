"""Random graphs: fused, laid out and threaded, against the plain reference."""

import numpy as np
import random_arithmetic
from hypothesis import given, settings
from hypothesis import strategies as st
from native import assert_close, random, run
from random_networks import C, build, programs

import tensorkiln as tk


@settings(max_examples=60)
@given(programs, st.sampled_from([None, 1, 2, 17]))
def test_fusion_keeps_results(steps, pinned):
    shapes = [(1, C, pinned, pinned)] if pinned else [(2, C, 19, 19), (1, C, 1, 1), (3, C, 6, 6)]
    graph = build(steps, shapes[0])
    native = tk.compile(graph, shapes={"x0": shapes[0]} if pinned else None, threads=2)
    reference = tk.compile(graph, "reference")
    for x in map(random, shapes):
        assert_close(run(native, x), run(reference, x), scale=5)


@settings(max_examples=15)
@given(random_arithmetic.programs, random_arithmetic.dtypes)
def test_every_type_keeps_its_results_at_any_sizes(cpu, steps, dtype):
    graph = random_arithmetic.build(steps, dtype)
    native, reference = tk.compile(graph, threads=2), tk.compile(graph, "reference")
    for shape in random_arithmetic.SHAPES:
        x = random_arithmetic.sample(shape, dtype)
        np.testing.assert_array_equal(*run(native, x), *run(reference, x), strict=True)

"""The kernel of attention, against the operator's reference."""

import numpy as np
import pytest
from native import assert_close, graph_of, kinds, random, run

import tensorkiln as tk
from tensorkiln.graph import Symbol
from tensorkiln.operators.attention import Attention
from tensorkiln.tensor.dtypes import DType

B, T, L = map(Symbol, "BTL")
# Both kinds of task, whole and partial strips, several tiles, several blocks, and several splits.
SIZES = [(1, 1, 1), (2, 1, 67), (1, 1, 700), (2, 2, 300), (1, 19, 19), (2, 50, 530), (1, 140, 141)]
EMPTY = [(0, 2, 3), (2, 0, 3), (2, 1, 0), (1, 40, 0)]


class Layer:
    """One compiled attention for all sizes. Its queries come with their heads side by side."""

    def __init__(self, heads, groups, size, value_size, dtype="float16", extras=(), **attributes):
        self.dtype = DType[dtype]
        self.shapes = [(B, T, heads, size), (B, groups, L, size), (B, groups, L, value_size)]
        self.shapes += [(B, T), (B, T), *extras]
        self.graph = graph_of(
            lambda query, *others: Attention(**attributes)(query.transpose(0, 2, 1, 3), *others),
            *self.inputs(1, 1, 1),
            shapes=self.shapes,
        )

    def inputs(self, *sizes, ranges="causal"):
        known = dict(zip((B, T, L), sizes, strict=True))
        shapes = [[known.get(it, it) for it in shape] for shape in self.shapes]
        arrays = [random(shape, seed=n) for n, shape in enumerate(shapes)]
        first, end = arrays[3:5] = key_ranges(ranges, *sizes)
        places = np.arange(sizes[2])
        is_seen = ((first[..., None] <= places) & (places < end[..., None])).any(1)
        for port in 1, 2:
            cache = np.where(is_seen[:, None, :, None], arrays[port], np.nan)
            arrays[port] = cache.astype(self.dtype.numpy)
        return arrays

    def assert_right(self, cases):
        native, reference = (tk.compile(self.graph, it) for it in ("cpu", "reference"))
        assert {"attention", "merge"} <= set(kinds(native))
        for arrays in cases:
            expected = run(reference, *arrays)
            assert np.isfinite(expected).all()
            assert_close(run(native, *arrays), expected)

    def all_cases(self):
        yield from (self.inputs(*sizes) for sizes in EMPTY)
        for ranges in "causal", "window", "scattered":
            yield from (self.inputs(*sizes, ranges=ranges) for sizes in SIZES)


def key_ranges(kind, batch, queries, length):
    end = np.arange(queries) + (length - queries + 1) - 3 * np.arange(batch)[:, None]
    if kind != "scattered":
        return (end - 37 if kind == "window" else 0 * end), end
    generator = np.random.default_rng(length)
    first = generator.integers(-9, length + 9, end.shape)
    end = first + generator.integers(-3, 9, end.shape)
    first[:, 5::17], end[:, 5::17] = 2**63 - 1, -(2**63)
    first[1:, :1], end[1:, :1] = -(2**63), 2**63 - 1
    return first, end


def test_on_each_processor(cpu):
    layer = Layer(6, 2, 40, 21, extras=[(B, 1, T, L), (6,)], softcap=3.0)
    layer.assert_right(layer.all_cases())


@pytest.mark.parametrize(
    "settings",
    [
        (3, 1, 64, 64, "float16"),
        (2, 2, 80, 150, "float32", [(B, 1, 1, L)]),
        (7, 1, 128, 96, "bfloat16", [(7, 1, L)]),
        (16, 1, 1, 3, "float16", [(T, 1)]),
        (33, 1, 17, 16, "float32"),
    ],
)
def test_heads_of_any_size_and_number(settings):
    layer = Layer(*settings, scale=0.2)
    layer.assert_right(layer.all_cases())

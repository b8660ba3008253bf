"""The kernel of attention, against the operator's reference."""

import numpy as np
import pytest
from native import assert_close, check, graph_of, kinds, random, run

import tensorkiln as tk
from tensorkiln.backends.cpu.attention import tasks
from tensorkiln.graph import Symbol
from tensorkiln.operators.attention import Attention
from tensorkiln.tensor.dtypes import DType

B, T, L = map(Symbol, "BTL")
# Both kinds of task, whole and partial strips, several tiles, several blocks, and several splits.
SIZES = [
    (1, 1, 1),
    (2, 1, 67),
    (1, 1, 700),
    (2, 2, 300),
    (2, 5, 70),
    (1, 19, 19),
    (2, 50, 530),
    (1, 140, 141),
]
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


def test_results_do_not_depend_on_the_threads():
    layer = Layer(3, 1, 16, 16)
    programs = [tk.compile(layer.graph, threads=count) for count in (1, 3)]
    for sizes in (1, 1, 3000), (2, 90, 600):
        arrays = layer.inputs(*sizes)
        np.testing.assert_array_equal(*(run(program, *arrays) for program in programs))


def test_scores_at_the_extremes():
    """A row of -inf gives 0, one of the lowest float is uniform, and +inf or NaN gives NaN."""
    layer = Layer(2, 2, 8, 8, extras=[(B, 1, T, L)])
    native, reference = (tk.compile(layer.graph, it) for it in ("cpu", "reference"))
    for queries, length in (6, 9), (6, 600), (40, 50), (40, 600):
        *arrays, bias = layer.inputs(1, queries, length)
        bias *= 100
        bias[0, 0, 0], bias[0, 0, 1] = -np.inf, np.finfo(np.float32).min
        bias[0, 0, 2:4, 1] = np.inf, np.nan
        bias[0, 0, 4, :-30] = bias[0, 0, 5, 2:] = -np.inf
        (got,) = run(native, *arrays, bias)
        assert_close([got], run(reference, *arrays, bias), scale=5)
        assert (got[0, :, 0] == 0).all()
        assert np.isnan(got).any((0, 1, 3)).nonzero()[0].tolist() == [2, 3]


def attend(query, keys, values):
    end = query.writer.iota(query.shape[2]) + 2
    return Attention()(query, keys, values, end.coerce(0), end)


def test_views_of_a_narrow_cache_are_read_in_place_by_one_function(monkeypatch):
    written, write = [], tasks.write_attention
    monkeypatch.setattr(tasks, "write_attention", lambda *it: written.append(it) or write(*it))

    def two_layers(query, cache):
        for layer in (cache.widened().at(0, number) for number in (0, 1)):
            query = attend(
                query, layer.at(0, 0).slice(3, 1, 8), layer.at(0, 1).slice(3, 0, 8).flip(2)
            )
        return query.transpose(0, 2, 1, 3)

    arrays = random((1, 4, 1, 8)), random((2, 2, 1, 2, 7, 9), DType.float16)
    assert kinds(check(two_layers, *arrays)) == ["attention", "attention"]
    assert len(written) == 1


@pytest.mark.parametrize(
    "keys",
    [
        lambda x: x.transposed(),
        lambda x: x.slice(1, 0, 2).repeated(1, 2, whole=False),
        lambda x: x.slice(2, 0, 0),
        lambda x: x.slice(2, 3, 1).astype(DType.float64),
        lambda x: x.writer.constant(random((1, 1, 5, 6), DType.bfloat16)),
    ],
    ids=["transposed", "repeated", "none", "float64", "constant"],
)
def test_keys_in_other_forms(keys):
    arrays = random((1, 4, 2, 6), DType.float16), random((1, 4, 6, 6))
    assert "attention" in kinds(check(lambda query, x: attend(query, keys(x), keys(x)), *arrays))


def test_free_head_sizes_are_left_to_matrix_products():
    x = random((1, 2, 3, 4))
    program = check(lambda x: attend(x, x, x), x, shapes=[(1, 2, 3, L)])
    assert "attention" not in kinds(program)


def test_the_profile_counts_its_work():
    layer = Layer(4, 2, 8, 8)
    feeds = {f"x{number}": x for number, x in enumerate(layer.inputs(1, 2, 512))}
    profile = tk.compile(layer.graph).profile(feeds, seconds=0.01)
    operations = {kernel.step.kind: kernel.operations for kernel in profile.kernels}
    assert operations["attention"] == 2 * (4 * 2) * 512 * (8 + 8)
    assert operations["merge"] == 2 * (4 * 2) * 3 * 8


def test_aarch64_code_is_generated():
    layer = Layer(2, 1, 6, 9, extras=[(T, L)])
    assert "attention" in kinds(tk.compile(layer.graph, cpu="aarch64"))

"""Attention that is written out as products and a softmax, and the weights of other products."""

import ctypes
import ctypes.util
import platform

import numpy as np
import pytest
from native import assert_close, check, graph_of, kinds, random, run, scheduled

import tensorkiln as tk
from tensorkiln.graph import Symbol
from tensorkiln.operators.activations import Softmax
from tensorkiln.operators.attention import Attention
from tensorkiln.operators.elementwise import Exp, Max, Tanh
from tensorkiln.schedule.heads import Attend

B, T, L = map(Symbol, "BTL")
LOWEST = np.finfo(np.float32).min
# Each kind of product, whole and partial strips and panels, several blocks, tiles and splits.
SIZES = [(1, 1, 1), (2, 1, 700), (1, 3, 70), (2, 17, 17), (1, 50, 1100), (1, 131, 150)]


def without_nan(weights):
    return (~weights.equals(weights)).where(0, weights)


def added(query, keys, values, mask):
    return Softmax(3)(query @ keys.transposed() / 3 + mask) @ values


def guarded(query, keys, values, mask):
    return without_nan(Softmax(3)(mask + (query * 0.5) @ (keys.transposed() * 0.5))) @ values


def filled(query, keys, values, mask):
    return Softmax(3)((mask < -1).where(mask, query @ keys.transposed() * 0.3)) @ values


class Layer:
    """One compiled attention for all sizes, beside the reference."""

    def __init__(self, function, size=20, value_size=24):
        self.shapes = [(B, 2, T, size), (B, 2, L, size), (B, 2, L, value_size), (B, 1, T, L)]
        self.graph = graph_of(function, *self.inputs(1, 1, 1), shapes=self.shapes)
        self.native, self.reference = (tk.compile(self.graph, it) for it in ("cpu", "reference"))
        assert "attention" in kinds(self.native)

    def inputs(self, *sizes, fill=LOWEST, window=10**6):
        known = dict(zip((B, T, L), sizes, strict=True))
        shapes = [[known.get(it, it) for it in shape] for shape in self.shapes]
        *arrays, mask = (random(shape, seed=n) for n, shape in enumerate(shapes))
        distance = np.arange(sizes[1])[:, None] + max(sizes[2] // 2, 1) - np.arange(sizes[2])
        is_seen = (distance >= 0) & (distance < window)
        return [*arrays, np.where(is_seen, mask / 4, np.float32(fill))]

    def check(self, *arrays):
        (got,) = run(self.native, *arrays)
        with np.errstate(all="ignore"):
            assert_close([got], run(self.reference, *arrays))
        return got


def check_masks(layer):
    for sizes in [(0, 2, 3), (2, 0, 3), (2, 1, 0), (1, 40, 0), *SIZES]:
        for fill, window in (LOWEST, 10**6), (-np.inf, 40), (-1e9, 5), (-1e4, 10**6):
            layer.check(*layer.inputs(*sizes, fill=fill, window=window))


def check_extremes(layer):
    """Hidden keys are skipped only where nothing in them could show."""
    for sizes in (1, 6, 90), (1, 6, 700), (1, 40, 200):
        for port, place, number in [
            *((3, (0, 0, 1), it) for it in (-np.inf, LOWEST, -1e9 * 2**40)),
            *((3, (0, 0, 2, key), it) for it in (np.nan, np.inf) for key in (0, -1)),
            *((port, (0, 1, -1, 3), it) for it in (np.nan, np.inf, 1e20) for port in (0, 1, 2)),
            (2, (0, 1, 0, 3), np.inf),
        ]:
            arrays = layer.inputs(*sizes, fill=-1e9)
            arrays[port][place] = number
            layer.check(*arrays)
            arrays[2][0, 0, 5, 7] = np.nan
            layer.check(*arrays)


def test_on_each_processor(cpu):
    layer = Layer(guarded, 33, 70)
    check_masks(layer)
    check_extremes(layer)


@pytest.mark.parametrize("function", [added, filled])
def test_other_masks(function):
    layer = Layer(function)
    check_masks(layer)
    check_extremes(layer)


def test_neither_threads_nor_skipping_change_a_bit():
    layer = Layer(added)
    programs = [tk.compile(layer.graph, threads=count) for count in (1, 3)]
    for sizes in (1, 1, 3000), (1, 200, 600), (1, 1100, 1200):
        arrays = layer.inputs(*sizes, window=333)
        arrays[3][..., -1] = LOWEST
        (expected,) = run(programs[0], *arrays)
        np.testing.assert_array_equal(run(programs[1], *arrays)[0], expected)
        arrays[1][:, :, -1] *= 1e6  # too large to be skipped, but still hidden from every query
        np.testing.assert_array_equal(run(programs[1], *arrays)[0], expected)


def test_an_infinite_value_survives_a_tiny_weight():
    layer = Layer(added)
    for queries in 1, 20:
        query, keys, values, mask = layer.inputs(1, queries, 30)
        mask[...], mask[..., 3], values[..., 3, 0] = 0, -90, np.inf
        assert np.isposinf(layer.check(query, keys, values, mask)[..., 0]).all()


def test_aarch64_code_is_generated():
    assert "attention" in kinds(tk.compile(Layer(filled).graph, cpu="aarch64"))


def merged_heads(query, keys, values, bias):
    query, keys, values = (x.merge_axes(0, 2) for x in (query, keys, values))
    scores = (query @ keys.transposed()).reshape((2, 4, 9, 9)) + bias.slice(1, 0, 1)
    return Softmax(2)(scores.merge_axes(0, 2)) @ values


def windows(query, keys, values, bias):
    scores = (query @ keys.transposed() + bias.at(0, 0)).reshape((1, 2, 2, 2, 9, 9))
    scores = scores + bias.slice(1, 0, 2).unsqueeze(2)
    return Softmax(3)(scores.reshape((2, 4, 9, 9))) @ values


def keys_first(query, keys, values, bias):
    scores = keys @ query.transposed() - bias
    return Softmax(3)(scores.transpose(1, 0, 3, 2)).transpose(1, 0, 2, 3) @ values


def capped(query, keys, values, bias):
    scores = Tanh()(query @ keys.transposed() / 7) * 7 + bias.transposed()
    return Softmax(-1)(Max()(scores + bias.at(3, 0).unsqueeze(3), -2)) @ values


def one_matrix(query, keys, values, bias):
    query, keys, values = (x.at(0, 0).at(0, 1) for x in (query, keys, values))
    return Softmax(1)(query @ keys.transposed()) @ values


def broadcast_batch(query, keys, values, bias):
    return Softmax(3)(query @ keys.at(0, 0).transposed()) @ values.slice(1, 0, 1)


@pytest.mark.parametrize(
    "function", [merged_heads, windows, keys_first, capped, one_matrix, broadcast_batch]
)
def test_spellings(function):
    arrays = [random((2, 4, 9, size), seed=n) for n, size in enumerate((5, 5, 6, 9))]
    assert "attention" in kinds(check(function, *arrays))


def test_repeated_heads_become_a_group():
    def grouped(query, keys, values):
        keys, values = (x.repeated(1, 3, whole=False) for x in (keys, values))
        return Softmax(3)(query @ (keys.transposed() * 0.5)) @ values

    arrays = random((2, 6, 1, 8)), random((2, 2, 9, 8)), random((2, 2, 9, 5))
    check(grouped, *arrays)
    (kernel,) = (it for it in scheduled(graph_of(grouped, *arrays)).steps if type(it) is Attend)
    assert (kernel.heads.group_size, kernel.heads.scale) == (3, 0.5)


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v: Softmax(2)(q @ k.transposed()) @ v,
        lambda q, k, v: Softmax(3)(q @ k.transposed()).transposed() @ v,
        lambda q, k, v: Softmax(3)(abs(q @ k.transposed())) @ v,
        lambda q, k, v: Softmax(3)(1 / Exp()(q @ k.transposed() / 9)) @ v,
        lambda q, k, v: [(p := Softmax(3)(q @ k.transposed())) @ v, p],
        lambda q, k, v: [Softmax(3)(s := q @ k.transposed()) @ v, s],
        lambda q, k, v: Softmax(3)(q.slice(2, 0, 1) @ k) @ v,
    ],
    ids=["columns", "transposed", "abs", "reciprocal", "weights", "scores", "transposed cache"],
)
def test_what_is_left_to_products(function):
    arrays = [random((1, 2, 7, 7), seed=n) for n in range(3)]
    assert "attention" not in kinds(check(function, *arrays))


def meets_subnormals(program, *arrays):
    """By the processor's flags for a denormal operand and for underflow, on this thread."""
    libm, environment = ctypes.CDLL(ctypes.util.find_library("m")), (ctypes.c_uint32 * 8)()
    run(program, *arrays)
    libm.fegetenv(environment)
    environment[7] &= ~0x3F  # MXCSR
    libm.fesetenv(environment)
    run(program, *arrays)
    libm.fegetenv(environment)
    return bool(environment[7] & 0x12)


def ranged(query, keys, values, mask):
    end = query.writer.sizes([L], ())
    return Attention()(query, keys, values, end.coerce(0), end, mask)


needs_mxcsr = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="it reads MXCSR"
)


@needs_mxcsr
def test_hidden_keys_are_skipped():
    """Multiplying their subnormal values would raise a flag."""
    layer = Layer(added)
    program = tk.compile(layer.graph, threads=1)
    for fill, is_skipped in (LOWEST, True), (-np.inf, True), (-1e9, True), (-1e4, False):
        arrays = layer.inputs(1, 20, 200, fill=fill, window=30)
        arrays[2][:, :, :40] = arrays[2][:, :, 150:] = 1e-40
        assert meets_subnormals(program, *arrays) != is_skipped


@needs_mxcsr
def test_no_weight_is_subnormal(cpu):
    def program(function):
        return tk.compile(graph_of(function, *cases[0], shapes=shapes), threads=1)

    shapes = [(1, 1, T, 16), (1, 1, L, 16), (1, 1, L, 16), (T, L)]
    cases = []
    for queries, length in (1, 700), (40, 1200):
        arrays = [
            random((1, 1, rows, 16), seed=n) for n, rows in enumerate([queries, length, length])
        ]
        slope = np.linspace(-130, 0, length, dtype=np.float32)
        cases += [[*arrays, np.tile(it, (queries, 1))] for it in (slope, slope[::-1])]
    for function in added, ranged, lambda q, k, v, mask: Softmax(1)(mask) @ v:
        compiled = program(function)
        assert not any(meets_subnormals(compiled, *arrays) for arrays in cases)
    lone = program(lambda q, k, v, mask: Softmax(1)(mask))
    assert meets_subnormals(lone, *cases[0])


def test_weights_that_are_seen_stay_exact():
    scores, values = np.float32([[0, -80, -95, -200]]), np.eye(4, dtype=np.float32)
    program = check(lambda x, v: [(p := Softmax(1)(x)), p @ v], scores, values)
    weights, product = run(program, scores, values)
    np.testing.assert_allclose(weights, np.exp(scores), 1e-3)
    np.testing.assert_array_equal(product, [[1, 2**-100, 2**-100, 0]])

"""Convolutions that are no plain GEMM: small groups, channels first, phases, and fused bands."""

import math

import numpy as np
import pytest
from native import assert_close, check, graph_of, kinds, random, run

import tensorkiln as tk
from tensorkiln.backends.cpu.convolution import bands, rewrites
from tensorkiln.graph import Symbol
from tensorkiln.operators.activations import Relu, Sigmoid, Softmax
from tensorkiln.operators.convolution import Conv, ConvTranspose
from tensorkiln.operators.normalization import BatchNorm
from tensorkiln.operators.terms import concatenate
from tensorkiln.operators.windows import MaxPool, Window

B, D, H, W = map(Symbol, "BDHW")


def same(taps, stride=1, dilation=1):
    return Window(taps, stride, dilation, (taps - 1) // 2 * dilation, taps // 2 * dilation)


def layer(x, filters, windows=None, groups=1, kind=Conv):
    windows = windows or (Window(1),) * (x.rank - 2)
    channels = x.shape[1]
    shape = (filters, channels // groups) if kind is Conv else (channels, filters // groups)
    weights = random((*shape, *(it.taps for it in windows)))
    constant = x.writer.constant
    scaled = weights / np.float32(weights[0].size ** 0.5)
    return kind(windows, groups)(x, constant(scaled), constant(random((filters,))))


def depthwise(x, *windows):
    return layer(x, x.shape[1], windows, x.shape[1])


def check_sizes(function, channels, *extents):
    """With free sizes, and a NaN and an infinity that must reach only their own outputs."""
    images = [random((batch, channels, *sides)) for batch, *sides in extents]
    images[0].flat[[0, images[0].size // 2]] = np.inf, np.nan
    graph = graph_of(function, images[0], shapes=[(B, channels, *(D, H, W)[4 - len(extents[0]) :])])
    program, reference = tk.compile(graph, threads=1), tk.compile(graph, "reference")
    shared = tk.compile(graph, threads=3)
    for image in images:
        results = run(program, image)
        assert_close(results, run(reference, image))
        for one, other in zip(results, run(shared, image), strict=True):
            np.testing.assert_array_equal(one, other)
    return kinds(program)


@pytest.fixture
def channels_last(monkeypatch):
    monkeypatch.setattr(rewrites._Layer, "_channels_last_cost", lambda _: 0)


@pytest.mark.parametrize(
    ("channels", "filters", "groups", "windows"),
    [
        (36, 36, 9, (same(3), same(3))),
        (6, 12, 3, (same(2, 2), same(5, 2, 2))),
        (260, 260, 260, (same(3), same(17))),
        (20, 20, 20, (same(301),)),
        (18, 18, 18, (same(3), same(2, 2), same(3, 1, 9))),
    ],
)
def test_groups_share_vectors(channels, filters, groups, windows, channels_last, cpu):
    extents = [(b, *sides[-len(windows) :]) for b, *sides in [(2, 3, 5, 19), (1, 1, 1, 1)]]
    found = check_sizes(lambda x: Relu()(layer(x, filters, windows, groups)), channels, *extents)
    assert "depthwise" in found


def test_padding_meets_an_infinite_weight(channels_last):
    weights = random((16, 1, 3, 3))
    weights[3, 0, 0, 1] = np.inf
    op = Conv((same(3), same(3)), 16)
    check(lambda x: op(x, x.writer.constant(weights)), random((1, 16, 4, 5)))


@pytest.mark.parametrize(
    ("channels", "filters", "groups", "windows"),
    [
        (6, 14, 2, (same(3), same(4, 2))),
        (5, 5, 5, (same(2, 3, 2), same(3, 1, 4))),
        (3, 6, 3, (same(5), same(4, 2, 3))),
        (3, 3, 3, (same(2, 1, 70),)),
        (2, 2, 2, (Window(1, 1, 1, 3, 2),)),
        (2, 13, 1, (same(2, 2), same(3, 2))),
        (7, 2, 1, (Window(1), Window(1))),
        (1, 1, 1, (same(1100),)),
        (2, 3, 1, (same(10, 5),)),
        (1, 4, 1, (same(2), same(3, 2), Window(1))),
    ],
)
def test_channels_first(channels, filters, groups, windows, cpu, monkeypatch):
    monkeypatch.setattr(rewrites._Layer, "_channels_last_cost", lambda _: math.inf)
    sides = [(2, 3, 21, 37), (1, 2, 2, 3), (1, 1, 2, 2051), (0, 2, 2, 2)]
    extents = [(b, *it[-len(windows) :]) for b, *it in sides]
    found = check_sizes(lambda x: Relu()(layer(x, filters, windows, groups)), channels, *extents)
    assert found[-1] == "planar"


def test_the_order_of_axes_follows_the_neighbours(cpu):
    def between_wide_layers(x):
        return layer(layer(layer(x, 64), 64, (same(3), same(3)), 16), 64).sum([2, 3])

    x = random((1, 64, 8, 64))
    assert kinds(check(lambda x: layer(x, 64, (same(3), same(3)), 16), x)) == ["map", "planar"]
    assert "planar" not in kinds(check(between_wide_layers, x))


@pytest.mark.parametrize(
    ("groups", "windows"),
    [
        (1, (Window(4, 2, 1, 1, 1), Window(3, 2, 1, 1, 0))),
        (2, (Window(2, 2), Window(3, 1, 2, 1, 0))),
        (16, (Window(7, 3, 1, 2, 1),)),
        (1, (Window(16, 8, 1, 4, 4),)),
    ],
)
def test_transposed_convolutions_by_phases(groups, windows):
    def upsampled(x):
        y = layer(layer(x, 32), 16, windows, groups, ConvTranspose)
        y = BatchNorm()(y, *(x.writer.constant(abs(random((16,), seed=n))) for n in range(4)))
        y = y * Sigmoid()(y)
        return layer(y, 20), y

    check_sizes(upsampled, 4, *[(b, *it[-len(windows) :]) for b, *it in [(2, 5, 6), (1, 1, 1)]])


@pytest.mark.parametrize(
    ("channels", "filters", "groups", "window"),
    [
        (3, 32, 1, Window(4, 2, 1, 1, 1)),
        (32, 2, 1, Window(2, 2, 1, 1, 1)),
        (20, 20, 20, Window(4, 2, 1, 1, 1)),
        (8, 5, 1, Window(3, 2, 2, 1, 2)),
        (64, 48, 1, same(3)),
        (64, 48, 1, same(3, 1, 2)),
    ],
)
def test_a_transposed_convolution_may_turn_out_empty(channels, filters, groups, window):
    def upsampled(x):
        y = layer(x, filters, (window, window), groups, ConvTranspose)
        return Relu()(BatchNorm()(y, *[x.writer.constant(abs(random((filters,))))] * 4))

    side = 0 if window.before + window.after < window.span else 1
    check_sizes(upsampled, channels, (1, 3, 4), (2, side, 4), (2, 4, side), (1, side, side))


@pytest.mark.parametrize(
    ("window", "pieces"),
    [(Window(4, 2, 1, 1, 1), ["convolution"] * 4), (Window(2, 2), ["product"] * 2)],
)
def test_phases_need_no_kernel_to_join_them(window, pieces):
    def upsampled(x):
        windows = (window, window)
        return layer(Relu()(layer(layer(x, 32), 32, windows, 1, ConvTranspose)), 32).sum([2, 3])

    found = kinds(check(upsampled, random((1, 32, 4, 4))))
    assert found[1:-1] == ["product", *pieces, "product"]


def test_dilated_convolutions_take_winograds_method():
    windows = (same(3, 1, 2), same(3, 1, 3))
    found = check_sizes(lambda x: Relu()(layer(x, 48, windows)), 64, (2, 17, 12), (1, 1, 2))
    assert "winograd" in found


def inverted_residual(x, *windows):
    y = layer(Relu()(depthwise(Relu()(layer(x, 40)), *windows)), 20)
    return y + x if y.shape == x.shape else y


def mixer(x):
    y = depthwise(x, same(3), same(3))
    return layer(Relu()(layer(y, 48)), 20) + y


BLOCKS = {
    "residual": (2, lambda x: inverted_residual(x, same(3), same(3))),
    "strided": (2, lambda x: inverted_residual(x, same(5, 2), same(3, 2))),
    "skipped rows": (2, lambda x: inverted_residual(x, Window(1, 3, 1, 4, 4), same(3))),
    "signal": (1, lambda x: inverted_residual(x, same(5, 1, 3))),
    "volume": (3, lambda x: inverted_residual(x, same(3), same(2), same(3))),
    "head alone": (2, lambda x: depthwise(layer(x, 24, (same(3, 2),) * 2), same(3), same(3))),
    "mixer": (2, mixer),
    "norm": (2, lambda x: layer(Softmax(1)(depthwise(x, same(7), same(7))), 33)),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_bands(name, channels_last, monkeypatch):
    monkeypatch.setattr(bands, "_CACHE_SHARE", 128)
    monkeypatch.setattr("tensorkiln.graph.estimates._TYPICAL_PIXELS", 2**20)
    rank, block = BLOCKS[name]
    sides = [(2, 5, 13, 19), (1, 1, 1, 1), (1, 2, 2, 210), (1, 7, 50, 3), (0, 2, 2, 2)]
    found = check_sizes(block, 20, *[(b, *it[-rank:]) for b, *it in sides])
    assert [it for it in found if it != "map"] == ["bands"]


def test_aarch64_code_is_generated():
    def network(x):
        return layer(x, 1, (same(3), same(3))), mixer(layer(x, 20)).sum([2, 3])

    graph = graph_of(network, random((1, 3, 8, 8)), shapes=[(B, 3, H, W)])
    assert {"planar", "bands"} <= set(kinds(tk.compile(graph, cpu="aarch64")))


def test_a_map_that_others_read_is_stored(channels_last):
    def block(x):
        wide = layer(x, 40)
        filtered = depthwise(wide, same(3), same(3))
        return layer(filtered, 20), wide, filtered

    assert "bands" not in check_sizes(block, 20, (1, 6, 7))


def test_pieces_are_concatenated_in_place(channels_last):
    def block(x):
        y = layer(x, 64)
        first, second = y.slice(1, 0, 32), y.slice(1, 32, 32)
        third = layer(second, 32, (same(3), same(3))) + second
        fourth = MaxPool((same(3), same(3)))(depthwise(third, same(3), same(3)))
        whole = concatenate([first, second, third, fourth, layer(fourth, 24)], 1)
        return layer(whole, 32).sum([2, 3])

    assert check_sizes(block, 20, (2, 9, 8), (1, 1, 1)).count("map") == 3  # input, pool and sum


def test_pieces_that_cannot_move_are_copied(channels_last):
    def block(x):
        twice, flattened, given = (layer(x, filters) for filters in (16, 17, 18))
        whole = concatenate([twice, flattened, twice, given], 1)
        rows = flattened.moveaxis(1, -1).merge_axes(1, 4)
        return layer(whole, 32), rows @ x.writer.constant(random((17 * 6, 5))), given

    check(block, random((2, 20, 2, 3)))

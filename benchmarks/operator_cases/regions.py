"""Sampling images at places that depend on data."""

import numpy as np

from operator_cases import Case, Operand, floats, integers, stored, uniform

ALIGN = "RoiAlign<output_height={0}, output_width={0}, sampling_ratio={1}, mode={2}>(x, b, i)"


def _boxes(count, side, numbered=False):
    def draw(rng, shape):
        corners = rng.random((shape[0], 2)) * side * 0.7
        ends = corners + (0.05 + 0.25 * rng.random(corners.shape)) * side
        return np.hstack([np.zeros((shape[0], int(numbered))), corners, ends])

    return Operand((count, 4 + numbered), "float32", draw)


def _align(channels, side, count, bins, ratio, mode='"avg"'):
    x, images = floats(1, channels, side, side), integers(count, high=1)
    return Case(ALIGN.format(bins, ratio, mode), x=x, b=_boxes(count, side), i=images)


def _warp(*sizes):
    """A smooth displacement, as optical flow is."""

    def draw(rng, shape):
        regular = np.stack(np.meshgrid(*(np.linspace(-1, 1, it) for it in shape[2:0:-1])), -1)
        return regular + 0.05 * np.sin(5 * regular[..., ::-1]) + np.zeros(shape)

    return Operand((*sizes, 2), "float32", draw)


CASES = [
    _align(256, 50, "300", 7, 2),
    _align(256, 100, "100", 14, 0),
    _align(256, 200, "20", 7, 2),
    _align(256, 50, "100", 7, 2, '"max"'),
    _align(3, 512, "16", 112, 2),
    Case(
        "MaxRoiPool<pooled_shape=[7,7]>(x, b)", x=floats(1, 512, 38, 38), b=_boxes("128", 38, True)
    ),
    Case("GridSample(x, g)", x=floats(1, 3, 256, 256), g=_warp(1, 256, 256)),
    Case("GridSample(x, g)", x=floats(1, 64, 96, 96), g=_warp(1, 96, 96)),
    Case("GridSample(x, g)", x=floats(8, 32, 80, 80), g=uniform(8, 300, 4, 2, low=-1)),
    Case("GridSample(x, g)", x=floats(2048, 1, 32, 64), g=uniform(2048, 9, 9, 2, low=-1)),
    Case('GridSample<mode="nearest">(x, g)', x=floats(1, 16, 128, 128), g=_warp(1, 128, 128)),
    Case(
        'GridSample<mode="cubic", padding_mode="reflection">(x, g)',
        x=floats(1, 3, 256, 256),
        g=_warp(1, 256, 256),
    ),
    Case("GridSample(x, g)", x=floats(1, 8, 16, 32, 32), g=uniform(1, 16, 32, 32, 3, low=-1)),
    Case("AffineGrid(t, s)", t=floats(4, 2, 3), s=[4, 3, 256, 256]),
    Case("AffineGrid(t, s)", t=floats(1, 3, 4), s=[1, 1, 32, 64, 64]),
    Case("Col2Im<pads=[1,1,1,1]>(x, s, b)", x=floats(1, 576, 3136), s=[56, 56], b=[3, 3]),
    Case("Col2Im<strides=[16,16]>(x, s, b)", x=floats(4, 768, 196), s=[224, 224], b=[16, 16]),
    Case("Col2Im<strides=[1,256]>(x, s, b)", x=floats(1, 1024, 200), s=[1, 51968], b=[1, 1024]),
    Case(
        "DeformConv<pads=[1,1,1,1]>(x, w, o)",
        opset=22,
        x=floats(1, 64, 56, 56),
        w=stored(floats(64, 64, 3, 3)),
        o=floats(1, 18, 56, 56),
    ),
]

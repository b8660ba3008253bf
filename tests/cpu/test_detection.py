"""The kernels of non-maximum suppression, of region pooling and of interpolation."""

from functools import partial

import numpy as np
import pytest
from native import check, checker, graph_of, random, run

import tensorkiln as tk
from tensorkiln.graph.sizes import fresh_symbol
from tensorkiln.operators.detection import NonMaxSuppression
from tensorkiln.operators.regions import RegionBlend, RoiAlign, RoiMaxPool
from tensorkiln.operators.sampling import Interpolate

POOLS = [
    RoiAlign((2, 3), 0.5),
    RoiAlign((3, 1), ratio=2, aligned=False),
    RoiAlign((2, 2), averages=False),
    RoiMaxPool((3, 2), 0.75),
]


def suppression_inputs(images, classes, count, most, overlap, floor):
    """Some boxes are flipped, empty or not finite, and many scores tie."""
    rng = np.random.default_rng(count)
    corners = rng.integers(0, 40, (images, count, 2))
    boxes = np.concatenate([corners, corners + rng.integers(-12, 13, corners.shape)], 2)
    boxes = np.where(
        rng.random(boxes.shape) < 0.01, rng.choice([np.nan, np.inf], boxes.shape), boxes
    )
    scores = rng.choice([*np.linspace(-1, 1, 41), -0.0, np.nan, np.inf], (images, classes, count))
    return np.float32(boxes), np.float32(scores), np.array(most), *np.float32([[overlap], [floor]])


@pytest.mark.parametrize("centred", [False, True])
def test_suppression(centred, cpu):
    def suppress(boxes, scores, most, *thresholds):
        scalars = (it.reshape(()) for it in thresholds)
        return NonMaxSuppression(fresh_symbol(), centred)(boxes, scores, most, *scalars)

    check_on = checker(suppress, *suppression_inputs(1, 1, 1, 1, 0, 0), threads=3)
    for sizes in (2, 3, 50), (1, 1, 600), (0, 2, 5), (1, 0, 5), (2, 2, 0):
        for limits in (5, 0.5, 0), (2**62, 0.3, -np.inf), (30, 0, -2), (0, 0.5, 0), (-1, 1, 0):
            check_on(*suppression_inputs(*sizes, *limits))


def region_inputs(channels, count):
    """Some boxes lie partly or wholly outside the image, or are reversed."""
    rng = np.random.default_rng(count)
    boxes = rng.integers(-24, 96, (count, 4)).astype(np.float32) / 4
    return random((2, channels, 11, 13)), boxes, rng.integers(0, 2, count)


def blends(pool, x, boxes, images):
    pooled = pool(x, boxes, images)
    spread = RegionBlend(pool, transposed=True)(pooled + 1, x, boxes, images)
    return pooled, spread, RegionBlend(pool)(x * x, x, boxes, images)


@pytest.mark.parametrize("channels", [1, 2, 5, 40])
def test_region_pools_of_fixed_channels(channels):
    check(lambda *xs: [y for it in POOLS[1:] for y in blends(it, *xs)], *region_inputs(channels, 9))


@pytest.mark.parametrize("pool", POOLS, ids=repr)
def test_region_pools_and_their_derivatives(pool, cpu):
    check_on = checker(partial(blends, pool), *region_inputs(1, 1), threads=3)
    for channels, count in (1, 30), (70, 20), (0, 2), (3, 0):
        check_on(*region_inputs(channels, count))


def test_only_pixels_that_have_weight_pass_on_nan():
    def pools(*inputs):
        return [pool(*inputs) for pool in POOLS]

    x, boxes, images = region_inputs(16, 40)
    x[0, ::2, 3, 4], x[1, :5, 0, 0], x[1, 3:, 10] = np.nan, np.inf, -np.inf
    checker(pools, x, boxes, images, shapes=[x.shape, boxes.shape, images.shape])(x, boxes, images)


def test_bad_boxes_are_errors(backend):
    x, boxes, images = region_inputs(3, 2)
    program = tk.compile(graph_of(POOLS[0], x, boxes, images), backend)
    for side in np.nan, np.inf, 1e9:
        with pytest.raises(tk.RunError, match="not finite, or it needs too many samples"):
            run(program, x, np.float32([[0, 0, 1, 1], [0, 0, side, 1]]), images)
    for image in -1, 2:
        with pytest.raises(tk.RunError, match=f"index {image} is out of range"):
            run(program, x, boxes, np.array([0, image]))


def interpolation_inputs(extents, channels, count, with_gains):
    """Some points are on pixels, at the edges, far outside or NaN, and some pixels are infinite."""
    rng = np.random.default_rng(count)
    images = random((2, *extents, channels))
    images[rng.random(images.shape) < 0.01] = np.inf
    places = [*np.arange(-2, 7, 0.25), 2**31, -3e9, 1e30, np.inf, np.nan]
    points = np.float32(rng.choice(places, (len(extents), 3, count)))
    return images, np.array([1, 0, -1]), *points, *[random((3, count))] * with_gains


@pytest.mark.parametrize(("extents", "with_gains"), [((5,), 0), ((6, 4), 1), ((3, 1, 5), 0)])
def test_interpolation(extents, with_gains, cpu):
    check_on = checker(Interpolate(), *interpolation_inputs(extents, 1, 1, with_gains), threads=3)
    for channels, count in (1, 500), (70, 33), (0, 2), (3, 0):
        check_on(*interpolation_inputs(extents, channels, count, with_gains))
    images, _, *points = interpolation_inputs(extents, 1, 1, with_gains)
    with pytest.raises(tk.RunError, match="index -3 is out of range"):
        check_on(images, np.array([0, -3, 1]), *points)


def test_an_empty_image_cannot_be_interpolated(backend):
    inputs = interpolation_inputs((0, 4), 2, 5, 0)
    with pytest.raises(tk.ShapeError, match="the image is empty"):
        run(tk.compile(graph_of(Interpolate(), *inputs), backend), *inputs)


def test_interpolation_of_fixed_channels():
    def interpolate(images, *others):
        return [Interpolate()(images.slice(-1, 0, it), *others) for it in (1, 3, 8, 40, 128)]

    check(interpolate, *interpolation_inputs((6, 4), 128, 50, 0))

"""Convolutions as lone operators, so with channels first at both ends."""

from __future__ import annotations

from operator_cases import Case, floats, stored

Sizes = tuple[int, ...]


def _case(operator: str, shape: Sizes, weights: Sizes, filters: int, **given: int | Sizes) -> Case:
    """An attribute of one number holds for every axis. Defaults are not written."""
    counts = {"pads": 2 * len(shape[1:]), "group": 0}
    attributes = []
    for name, value in given.items():
        count = counts.get(name, len(shape[1:]))
        listed = list(value) if isinstance(value, tuple) else [value] * count or value
        attributes += [] if value == 1 and name != "pads" else [f"{name}={listed}"]
    text = f"{operator}<{', '.join(attributes)}>(x, w, b)"
    return Case(text, x=floats(1, *shape), w=stored(floats(*weights)), b=stored(floats(filters)))


def conv(
    shape: Sizes, filters: int, taps: Sizes, groups: int = 1, stride: int = 1, dilation: int = 1
) -> Case:
    pads = tuple((it - 1) * dilation // 2 for it in taps) * 2
    weights = (filters, shape[0] // groups, *taps)
    given = {"group": groups, "strides": stride, "dilations": dilation}
    return _case("Conv", shape, weights, filters, pads=pads, **given)


def depthwise(shape: Sizes, taps: Sizes, stride: int = 1, dilation: int = 1) -> Case:
    return conv(shape, shape[0], taps, shape[0], stride, dilation)


def transposed(shape: Sizes, filters: int, taps: int, stride: int, groups: int = 1) -> Case:
    """The result is `stride` times as long."""
    before, after = (taps - stride + 1) // 2, (taps - stride) // 2
    rank = len(shape[1:])
    weights, pads = (
        (shape[0], filters // groups, *[taps] * rank),
        (before,) * rank + (after,) * rank,
    )
    return _case("ConvTranspose", shape, weights, filters, pads=pads, group=groups, strides=stride)


CASES = [
    # Groups
    *(conv((128, 56, 56), 128, (3, 3), 128 // size) for size in (2, 4, 8, 16)),
    conv((256, 56, 56), 256, (3, 3), 32, stride=2),
    conv((168, 28, 28), 168, (3, 3), 7),
    conv((1024, 7, 7), 1024, (3, 3), 32),
    conv((240, 28, 28), 60, (1, 1), 3),
    conv((64, 56, 56), 128, (3, 3), 64),
    conv((128, 56, 56), 64, (3, 3), 64),
    conv((64, 4000), 256, (41,), 16, stride=4),
    # Transposed
    transposed((128, 56, 56), 64, 2, 2),
    transposed((24, 160, 160), 1, 2, 2),
    transposed((128, 32, 32), 64, 4, 2),
    transposed((64, 64, 64), 3, 4, 2),
    transposed((64, 64, 64), 32, 3, 2),
    transposed((64, 16, 16, 16), 32, 2, 2),
    transposed((256, 200), 128, 16, 8),
    transposed((64, 12800), 32, 4, 2),
    transposed((64, 64, 64), 64, 4, 2, groups=64),
    transposed((21, 32, 32), 21, 16, 8, groups=21),
    transposed((128, 4000), 128, 12, 2, groups=128),
    # Depthwise
    depthwise((144, 56, 56), (3, 3)),
    depthwise((96, 112, 112), (3, 3), stride=2),
    depthwise((240, 28, 28), (5, 5)),
    depthwise((96, 56, 56), (7, 7)),
    depthwise((768, 7, 7), (7, 7)),
    depthwise((256, 14, 14), (13, 13)),
    depthwise((128, 56, 56), (31, 31)),
    depthwise((64, 64, 64), (1, 21)),
    depthwise((256, 33, 33), (3, 3), dilation=12),
    depthwise((3, 256, 256), (11, 11)),
    depthwise((54, 16, 28, 28), (3, 3, 3)),
    depthwise((256, 500), (31,)),
    depthwise((64, 4000), (255,)),
    depthwise((512, 3000), (3,), dilation=64),
    # Few channels, or few filters
    conv((1, 48000), 1, (1024,)),
    conv((1, 48000), 514, (512,), stride=160),
    conv((1, 16000), 80, (251,)),
    conv((1, 48000), 512, (10,), stride=5),
    conv((1, 512, 512), 1, (15, 15)),
    conv((1, 224, 224), 32, (3, 3)),
    conv((3, 224, 224), 32, (3, 3), stride=2),
    conv((3, 224, 224), 64, (7, 7), stride=2),
    conv((64, 128, 128), 1, (3, 3)),
    conv((64, 256, 256), 1, (1, 1)),
    conv((32, 128, 128), 3, (9, 9)),
    conv((32, 50000), 1, (7,)),
    # Dense
    conv((64, 56, 56), 64, (3, 3)),
    conv((256, 56, 56), 64, (1, 1)),
    conv((128, 28, 28), 128, (3, 3), dilation=2),
    conv((256, 33, 33), 256, (3, 3), dilation=12),
    conv((64, 8000), 64, (7,), dilation=5),
    conv((32, 16, 28, 28), 32, (3, 3, 3)),
]

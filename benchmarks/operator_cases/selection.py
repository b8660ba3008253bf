"""Selecting, sorting and compacting."""

import numpy as np

from operator_cases import Case, Operand, flags, floats, integers, uniform

TOP = "y, i = TopK(x, k)"
UNIQUE = "y, first, inverse, counts = Unique"


def _ascending(*sizes):
    return Operand(sizes, "float32", lambda rng, shape: np.sort(rng.random(shape)))


def _suppression(images, classes, count, most, threshold, power=1):
    def draw_boxes(rng, shape):
        corners = rng.random((*shape[:2], 2)) * 600
        return np.concatenate([corners, corners + 20 + rng.random(corners.shape) * 80], -1)

    scores = Operand((images, classes, count), "float32", lambda rng, at: rng.random(at) ** power)
    operands = {"b": Operand((images, count, 4), "float32", draw_boxes), "s": scores}
    operands |= {"k": [most], "iou": [0.5]} | ({"t": [threshold]} if threshold else {})
    return Case(f"NonMaxSuppression({', '.join(operands)})", **operands)


CASES = [
    Case(TOP, x=floats("8", "50257"), k=[50]),
    Case(TOP, x=floats(1, 151936), k=[1]),
    Case(TOP, x=floats(1, 24000), k=[300]),
    Case(TOP, x=floats(1, 200000), k=[2000]),
    Case(TOP, x=floats(1, 100000), k=[100000]),
    Case(TOP, x=floats(64, 1000), k=[5]),
    Case(TOP, x=floats(64, 1000), k=[1000]),
    Case(TOP, x=floats("4096", 8), k=[2]),
    Case(TOP, x=floats("2048", 64), k=[1]),
    Case(TOP, x=floats("2048", 256), k=[8]),
    Case(TOP, x=floats(1024, 1024), k=[20]),
    Case(TOP, label="TopK of ascending rows", x=_ascending(8, 50257), k=[50]),
    Case(TOP, x=floats(32, 10000, dtype="float64"), k=[100]),
    Case(TOP, x=integers(32, 10000), k=[100]),
    Case("y, i = TopK<axis=1>(x, k)", x=floats(1, 80, 8400), k=[3]),
    Case("y, i = TopK<axis=0, largest=0>(x, k)", x=floats(2000, 256), k=[10]),
    _suppression(1, 80, "8400", 100, 0.25, power=60),
    _suppression(1, 80, "8400", 2**62, 0.25, power=600),
    _suppression(1, 80, 1917, 100, None),
    _suppression(1, 1, "5000", 2**62, None),
    _suppression(1, 2, 25200, 300, 0.1),
    _suppression(8, 20, 1000, 50, 0.5),
    _suppression(1, 1, "100", 100, 0.3),
    Case(f"{UNIQUE}(x)", x=integers("100000", high=30000)),
    Case(f"{UNIQUE}(x)", x=integers("100000", high=10)),
    Case(f"{UNIQUE}<sorted=0>(x)", x=floats("20000")),
    Case(f"{UNIQUE}<axis=0>(x)", x=integers("20000", 3, high=20)),
    Case("NonZero(x)", x=flags("1000000", share=0.01)),
    Case("NonZero(x)", x=flags(8, "256", "256")),
    Case("NonZero(x)", x=flags("8400", 80, share=0.001)),
    Case("NonZero(x)", x=uniform(512, 512)),
    Case("Compress<axis=0>(x, c)", x=floats("8400", 84), c=flags("8400", share=0.1)),
    Case("Compress(x, c)", x=floats("500000"), c=flags("500000")),
    Case("Det(x)", x=floats("10000", 3, 3)),
    Case("Det(x)", x=floats(256, 16, 16)),
    Case("Det(x)", x=floats(256, 256, scale=0.1), tolerance=1e-2),
]

"""Pools of one to three axes, with small and large windows."""

from operator_cases import Case, floats, integers, stored

STEM = "kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]"
HALVE = "kernel_shape=[2,2], strides=[2,2]"


def same(*window: int) -> str:
    """The attributes of a window that keeps the map's size."""
    return f"kernel_shape={list(window)}, pads={[size // 2 for size in window] * 2}"


def between_convolutions(pools: str, label: str, channels: int, side: int) -> Case:
    """The pools make `p` from `a`. There the channels are last, as in a whole network."""
    text = f"a = Conv(x, w) {pools} y = Conv(p, v)"
    w, v = stored(floats(channels, 16, 1, 1)), stored(floats(16, channels, 1, 1))
    return Case(text, label=f"Conv, {label}, Conv", x=floats("1", 16, side, side), w=w, v=v)


PYRAMID = " ".join(f"p{size} = MaxPool<{same(size, size)}>(a)" for size in (5, 9, 13))

CASES = [
    *(
        Case(f"{pool}<{window}>(x)", x=x)
        for pool in ("MaxPool", "AveragePool")
        for window, x in [
            (STEM, floats(1, 64, 112, 112)),
            (STEM, floats("1", 64, "112", "112")),
            (HALVE, floats(1, 64, 112, 112)),
            (f"{HALVE}, ceil_mode=1", floats(1, 256, 27, 27)),
            (same(3, 3), floats(1, 192, 28, 28)),
            (same(5, 5), floats(1, 256, 20, 20)),
            (same(13, 13), floats(1, 512, 20, 20)),
            (same(31, 31), floats("1", 1, "256", "256")),
            ("kernel_shape=[7,7]", floats(1, 2048, 7, 7)),
            ("kernel_shape=[16,16], strides=[16,16]", floats(1, 64, 64, 64)),
            ("kernel_shape=[2], strides=[2]", floats(1, 128, "4000")),
            ("kernel_shape=[3], strides=[3]", floats(1, 80, 5325)),
            (same(25), floats(32, 7, 720)),
            ("kernel_shape=[400], strides=[160]", floats(1, 4, "160000")),
            ("kernel_shape=[2,2,2], strides=[2,2,2]", floats(1, 32, 16, 56, 56)),
            (same(3, 3, 3), floats(1, 64, 8, 28, 28)),
        ]
    ),
    Case(f"AveragePool<{same(3, 3)}, count_include_pad=1>(x)", x=floats(1, 192, 35, 35)),
    Case(f"MaxPool<{same(3, 3)}, dilations=[2,2]>(x)", x=floats(1, 64, 56, 56)),
    Case(f"MaxPool<{STEM}>(x)", x=integers(1, 64, 112, 112, dtype="uint8")),
    Case(f"y, i = MaxPool<{HALVE}>(x)", x=floats(1, 64, 112, 112)),
    Case(f"p, i = MaxPool<{HALVE}>(x) y = MaxUnpool<{HALVE}>(p, i)", x=floats(1, 64, 56, 56)),
    Case(f"LpPool<{STEM}>(x)", x=floats(1, 64, 56, 56)),
    *(
        Case(f"{pool}(x)", x=x)
        for pool in ("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
        for x in (floats(1, 2048, 7, 7), floats("1", 96, "56", "56"))
    ),
    between_convolutions(f"{PYRAMID} p = Sum(p5, p9, p13)", "MaxPool of 5, 9 and 13", 512, 20),
    between_convolutions(f"p = MaxPool<{same(5, 5)}>(a)", "MaxPool of 5", 256, 20),
    between_convolutions(f"p = MaxPool<{STEM}>(a)", "MaxPool of 3 by 2", 64, 112),
    between_convolutions(f"p = AveragePool<{same(3, 3)}>(a)", "AveragePool of 3", 192, 35),
    between_convolutions(f"p = AveragePool<{same(9, 9)}>(a)", "AveragePool of 9", 128, 32),
]

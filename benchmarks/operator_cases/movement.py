"""Operators that only move elements, or make them from nothing."""

import numpy as np

from operator_cases import Case, floats, integers

TOKENS = ("1", "128", 768)
MAP = (1, 64, 56, 56)
END = 2**31


def sliced(shape: tuple[int | str, ...], axes: list[int], start: int, end: int, step: int) -> Case:
    bounds = {"starts": start, "ends": end, "steps": step}
    return Case(
        "Slice(x, starts, ends, axes, steps)",
        label=f"Slice {start}:{'' if abs(end) == END else end}:{step}",
        x=floats(*shape),
        axes=axes,
        **{name: np.full(len(axes), bound) for name, bound in bounds.items()},
    )


CASES = [
    *(
        Case(f"Transpose<perm={perm}>(x)", x=x)
        for perm, x in [
            ([1, 0], floats(768, 768)),
            ([1, 0], floats("1000", "300")),
            ([1, 0], floats(1024, 1024)),
            ([1, 0], floats(512, 512, dtype="float64")),
            ([1, 0], floats(768, 768, dtype="float16")),
            ([1, 0], integers(768, 768, dtype="uint8")),
            ([0, 2, 1], floats(1, 84, 8400)),
            ([0, 2, 1], floats(1, 80, "3000")),
            ([0, 2, 3, 1], floats(*MAP)),
            ([0, 3, 1, 2], floats("1", "56", "56", 64)),
            ([0, 3, 1, 2], floats(1, 7, 7, 1024)),
            ([0, 2, 3, 1], floats(1, 3, 224, 224)),
            ([0, 3, 1, 2], floats(1, 224, 224, 3)),
            ([0, 3, 1, 2], integers(1, "480", "640", 3, dtype="uint8")),
            ([0, 2, 1, 3], floats("1", "128", 12, 64)),
            ([0, 2, 3, 1], floats("1", "128", 12, 64)),
            ([0, 2, 1, 3, 4], floats(1, 2, 58, 28, 28)),
            ([0, 1, 3, 4, 2], floats(1, 3, 85, 40, 40)),
            ([0, 1, 3, 2, 4, 5], floats(1, 8, 7, 8, 7, 96)),
            ([0, 1, 3, 2], floats(64, 3, 49, 32)),
            ([0, 2, 1], floats("4096", 4, 4)),
        ]
    ),
    *(
        Case(f"Concat<axis={axis}>(a, b)", a=floats(*shape), b=floats(*shape))
        for shape, axis in [(MAP, 1), (TOKENS, -1), (("8400", 2), 1), (("64", "512", 1), 2)]
    ),
    Case("Concat<axis=2>(a, b)", a=floats(1, 12, "511", 64), b=floats(1, 12, 1, 64)),
    Case("Concat<axis=1>(a, b, b)", a=floats("8400", 4), b=floats("8400", 1)),
    Case("a, b = Split<axis=1, num_outputs=2>(x)", x=floats(*MAP)),
    Case("a, b, c = Split<axis=-1, num_outputs=3>(x)", x=floats("1", "128", 2304)),
    Case("a, b, c = Split<axis=-1>(x, split)", x=floats("8400", 85), split=[4, 1, 80]),
    sliced(MAP, [1], 0, 32, 1),
    sliced(MAP, [2, 3], 1, -1, 1),
    sliced((1, 3, "640", "640"), [2, 3], 1, END, 2),
    sliced((12, "128", 64), [2], 0, END, 2),
    sliced(TOKENS, [2], -1, -END, -1),
    sliced(("224", "224", 3), [2], -1, -END, -1),
    *(
        Case(f'Pad<mode="{mode}">(x, pads)', x=floats(*shape), pads=pads)
        for mode in ("constant", "reflect", "edge", "wrap")
        for shape, pads in [(MAP, [0, 0, 1, 1] * 2), ((1, "160000"), [0, 200] * 2)]
    ),
    Case('Pad<mode="reflect">(x, pads)', x=floats(1, 3, "256", "256"), pads=[0, 0, 4, 4] * 2),
    Case("Pad(x, pads)", x=floats(1, "56", "56", 64), pads=[0, 0, 0, 0, 0, 1, 1, 0]),
    Case("Pad(x, pads)", x=floats("224", "224", 3), pads=[0, 0, 0, 0, 0, 1]),
    Case("Pad(x, pads)", x=integers("480", "640", 3, dtype="uint8"), pads=[80, 0, 0] * 2),
    Case(
        "p = Pad(x, pads) y = ReduceSum(p, axes)", x=floats(*TOKENS), pads=[0, 0, 3] * 2, axes=[2]
    ),
    Case("CenterCropPad(x, shape)", x=floats(3, 256, 256), shape=[3, 224, 224]),
    *(
        Case("Tile(x, repeats)", x=floats(*shape), repeats=repeats)
        for shape, repeats in [
            (TOKENS, [4, 1, 1]),
            (("512", 64), [1, 2]),
            (("8400", 1), [1, 4]),
            (("4096", 3), [1, 8]),
            ((64, 14, 14), [1, 4, 4]),
        ]
    ),
    Case("Expand(x, shape)", x=floats(1, 4, 1, "256", 64), shape=[1, 4, 4, 1, 1]),
    Case("Expand(x, shape)", x=floats(1, 256, 1, 1), shape=[1, 256, 33, 33]),
    Case("Expand(x, shape)", x=integers(1, 1, 1, "512"), shape=[1, 1, 512, 1]),
    *(
        Case(f'DepthToSpace<blocksize={size}, mode="{mode}">(x)', x=floats(1, depth, "64", "64"))
        for mode in ("DCR", "CRD")
        for size, depth in [(2, 64), (3, 27), (4, 48)]
    ),
    Case("SpaceToDepth<blocksize=2>(x)", x=floats(1, 3, "320", "320")),
    Case("SpaceToDepth<blocksize=4>(x)", x=floats(*MAP)),
    Case(
        "Col2Im<strides=[2,2], pads=[1,1,1,1]>(x, image, block)",
        x=floats(1, 32 * 9, 28 * 28),
        image=[56, 56],
        block=[3, 3],
    ),
    Case("Trilu(x)", x=floats("512", "512")),
    Case("ReverseSequence(x, n)", x=floats("100", "8", 256), n=integers("8", low=1)),
    Case("Identity(x)", x=floats(*TOKENS)),
    Case("Reshape(x, shape)", x=floats(*TOKENS), shape=[0, 0, 12, 64]),
    Case("Flatten(x)", x=floats(*MAP)),
    Case("a = Squeeze(x, axes) y = Unsqueeze(a, axes)", x=floats(*MAP), axes=[0]),
    Case("s = Shape(x) y = ConstantOfShape(s)", x=floats(*TOKENS)),
    Case("n = Size(x) y = Range(start, n, step)", x=floats(*TOKENS), start=0, step=1),
    *(
        Case(f"n = Size(x) y = {name}Window(n)", x=floats("2048"))
        for name in ("Hann", "Hamming", "Blackman")
    ),
    Case(
        "s = SequenceConstruct(x, x) t = SequenceInsert(s, x) u = SequenceErase(t, i)"
        " y = SequenceAt(u, i) n = SequenceLength(u)",
        label="A sequence's construction and edits",
        x=floats(*TOKENS),
        i=0,
    ),
    Case("EyeLike(x)", x=floats("512", "512")),
    Case(
        "s = SplitToSequence<axis=1>(x) y = ConcatFromSequence<axis=0>(s)",
        x=floats(8, 16, 768),
    ),
]

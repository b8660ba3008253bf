"""Resize in each mode, and sampling at computed places."""

from operator_cases import Case, Operand, floats, integers, stored, uniform

NEAREST = 'mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor"'
MODES = {
    "nearest": NEAREST,
    "linear": 'mode="linear"',
    "linear, corners": 'mode="linear", coordinate_transformation_mode="align_corners"',
    "linear, antialias": 'mode="linear", antialias=1',
    "cubic": 'mode="cubic"',
}


def resize(mode: str, x: Operand, **target: list[float]) -> Case:
    inputs = "x, , scales" if "scales" in target else "x, , , sizes"
    text = f"Resize<{MODES[mode]}>({inputs})"
    tolerance = 0.02 if x.dtype == "uint8" else 1e-4
    return Case(text, label=f"Resize {mode}", tolerance=tolerance, x=x, **target)


DOUBLE = [1.0, 1.0, 2.0, 2.0]

CASES = [
    *(
        resize(mode, floats(*shape), scales=DOUBLE)
        for mode in ("nearest", "linear")
        for shape in [(1, 128, 20, 20), ("1", 32, "64", "64")]
    ),
    resize("nearest", floats(1, 24, "20", "20"), scales=[1.0, 1.0, 8.0, 8.0]),
    resize("nearest", floats(1, 64, "1000"), scales=[1.0, 1.0, 4.0]),
    resize("nearest", floats(1, 40, 40, 64), scales=[1.0, 2.0, 2.0, 1.0]),
    resize("linear, corners", floats(1, 21, 33, 33), sizes=[1, 21, 257, 257]),
    resize("linear", floats(1, 256, 6, 6), sizes=[1, 256, 60, 60]),
    resize("linear", floats(1, 64, "1000"), scales=[1.0, 1.0, 4.0]),
    resize("linear", floats(1, 8, 16, 32, 32), scales=[1.0, 1.0, 2.0, 2.0, 2.0]),
    resize("cubic", floats(1, 192, 14, 14), sizes=[1, 192, 32, 32]),
    *(
        resize(mode, floats(1, 3, "480", "640"), sizes=[1, 3, 224, 224])
        for mode in ("nearest", "linear", "linear, antialias", "cubic")
    ),
    resize("linear", integers(1, "480", "640", 3, dtype="uint8"), sizes=[1, 224, 224, 3]),
    Case("Upsample(x, scales)", x=floats(1, 64, 26, 26), scales=DOUBLE, opset=9),
    *(
        Case(
            f"a = Conv(x, w) r = Resize<{MODES[mode]}>(a, , scales) y = Conv(r, v)",
            label=f"Conv, Resize {mode}, Conv",
            x=floats("1", 16, "40", "40"),
            w=stored(floats(128, 16, 1, 1)),
            v=stored(floats(16, 128, 1, 1)),
            scales=DOUBLE,
        )
        for mode in ("nearest", "linear")
    ),
    *(
        Case(
            f'GridSample<mode="{mode}">(x, grid)',
            x=floats(*shape),
            grid=uniform(shape[0], *places, 2, low=-1.05, high=1.05),
        )
        for mode, shape, places in [
            ("linear", (1, 3, 256, 256), (256, 256)),
            ("linear", (8, 32, 40, 40), (300, 4)),
            ("nearest", (1, 32, 64, 64), (64, 64)),
            ("cubic", (1, 3, 128, 128), (128, 128)),
        ]
    ),
    Case("AffineGrid(theta, size)", theta=floats(4, 2, 3), size=[4, 3, 128, 128]),
]

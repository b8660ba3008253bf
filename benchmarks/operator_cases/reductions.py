"""Reductions, scans, softmax, norms and losses, over each kind of axis."""

from operator_cases import Case, flags, floats, integers, stored, uniform

TOKENS = ("1", "128", 768)
MAP = (1, 64, 56, 56)

# Shapes, each with an axis: long and short rows, columns, and a middle axis.
AXES = [
    (TOKENS, -1),
    (("1", 50257), -1),
    (("8400", 80), -1),
    (("20000", 4), -1),
    (("10000", "10"), -1),
    (("512", 768), 0),
    (("20000", 3), 0),
    ((1, 21, "128", "128"), 1),
    ((1, 4, 16, 8400), 2),
]
OTHERS = "Mean Min Prod L1 L2 LogSum LogSumExp SumSquare"


def affine(*sizes: int, dtype: str = "float32") -> dict[str, object]:
    return dict.fromkeys(["scale", "bias"], stored(floats(*sizes, dtype=dtype)))


CASES = [
    *(
        Case(f"{name}(x, axes)", x=floats(*shape), axes=[axis])
        for name in ("ReduceSum", "ReduceMax")
        for shape, axis in AXES
    ),
    *(
        Case(f"{name}<axis={axis}>(x)", x=floats(*shape))
        for name in ("ArgMax", "Softmax")
        for shape, axis in AXES
    ),
    *(Case("CumSum(x, axis)", x=floats(*shape), axis=axis) for shape, axis in AXES),
    *(Case(f"Reduce{name}(x, axes)", x=uniform(*TOKENS), axes=[-1]) for name in OTHERS.split()),
    *(
        Case("ReduceMean(x, axes)", x=floats(8, 64, 28, 28), axes=axes)
        for axes in ([2, 3], [0, 2, 3], [1, 3], [0, 1, 2, 3])
    ),
    Case("ReduceMean(x, axes)", x=floats(1, 7, 7, 2048), axes=[1, 2]),
    Case("ReduceSum(x)", x=floats("1000000")),
    Case("ReduceSum(x, axes)", x=integers("64", "512"), axes=[1]),
    Case("ReduceSum(x, axes)", x=floats(*TOKENS, dtype="float64"), axes=[-1]),
    Case("ReduceMean(x, axes)", x=floats(*TOKENS, dtype="float16"), axes=[-1], tolerance=2e-3),
    Case("ReduceMax(x, axes)", x=integers(*TOKENS, dtype="uint8"), axes=[-1]),
    Case("ReduceMax(x, axes)", x=flags("512", "512", share=0.001), axes=[-1]),
    Case("ArgMin<axis=-1, select_last_index=1>(x)", x=floats("256", 1024)),
    Case("ArgMax<axis=-1>(x)", x=integers("64", "512", dtype="int32")),
    Case("CumSum(x, axis)", x=integers("8", "512"), axis=1),
    Case("CumSum<exclusive=1, reverse=1>(x, axis)", x=floats("64", "1000"), axis=1),
    Case("CumProd(x, axis)", x=uniform("1024", 64, low=0.9), axis=1, opset=26),
    Case("Softmax(x)", x=floats(1, 12, "128", "128")),
    Case("Softmax(x)", x=floats(64, 3, 49, 49)),
    Case("Softmax(x)", x=floats("20000", 2)),
    Case("Softmax(x)", x=floats(*TOKENS, dtype="float16"), tolerance=2e-3),
    Case("Softmax(x)", x=floats(*TOKENS, dtype="float64")),
    Case("LogSoftmax(x)", x=floats("100", 5000)),
    Case("LogSoftmax(x)", x=floats("1000", 29)),
    Case("Hardmax(x)", x=floats("128", 1000)),
    *(
        Case("LayerNormalization(x, scale, bias)", x=floats(rows, width), **affine(width))
        for rows, width in [("128", 768), ("3136", 96), ("4096", 24), ("1", 4096)]
    ),
    Case(
        "LayerNormalization(x, scale, bias)",
        x=floats(*TOKENS, dtype="float16"),
        tolerance=2e-3,
        **affine(768, dtype="float16"),
    ),
    Case("SimplifiedLayerNormalization(x, scale)", x=floats(*TOKENS), scale=stored(floats(768))),
    Case("RMSNormalization(x, scale)", x=floats(*TOKENS), scale=stored(floats(768)), opset=23),
    *(
        Case(text, x=floats(*shape), **affine(shape[1]))
        for shape in (MAP, ("1", 512, "8", "8"), (1, 32, "16000"))
        for text in (
            "InstanceNormalization(x, scale, bias)",
            "GroupNormalization<num_groups=32>(x, scale, bias)",
        )
    ),
    *(
        Case(
            "BatchNormalization(x, scale, bias, bias, variance)",
            x=floats(*shape),
            variance=stored(uniform(shape[1])),
            **affine(shape[1]),
        )
        for shape in (MAP, ("1", 1024, "7", "7"), ("256", 512))
    ),
    Case("LpNormalization(x)", x=floats("128", 768)),
    Case("LpNormalization<axis=1>(x)", x=floats(1, 256, 38, 38)),
    Case("MeanVarianceNormalization(x)", x=floats(*MAP)),
    Case("LRN<size=5>(x)", x=floats(1, 96, 55, 55)),
    Case("SoftmaxCrossEntropyLoss(x, labels)", x=floats("128", 1000), labels=integers("128")),
    Case("NegativeLogLikelihoodLoss(x, labels)", x=floats("512", 1000), labels=integers("512")),
]

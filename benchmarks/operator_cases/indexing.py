"""Gathers and scatters, whose indices come from data."""

import numpy as np

from operator_cases import Case, Operand, flags, floats, integers, stored

TOKENS = ("1", "128", 768)


def distinct(*sizes: int | str, high: int) -> Operand:
    """Indices that do not repeat, so that a scatter has one right result."""
    return Operand(sizes, "int64", lambda rng, shape: rng.choice(high, shape, replace=False))


CASES = [
    Case("Gather(table, i)", table=stored(floats(8000, 768)), i=integers("1", "128", high=8000)),
    Case("Gather(table, i)", table=stored(floats(50000, 16)), i=integers("4096", high=50000)),
    Case("Gather(table, i)", table=stored(floats(169, 3)), i=integers("2401", high=169)),
    Case("Gather(table, i)", table=stored(floats(256)), i=integers("256", "256", high=256)),
    Case(
        "e = Gather(table, i) w = Transpose(table) y = MatMul(x, w)",
        label="Gather, and a MatMul with the same table",
        table=stored(floats(2000, 512)),
        i=integers("2048", high=2000),
        x=floats("1", 512),
    ),
    Case("Gather(x, i)", x=floats("8400", 4), i=integers("3000", high=8400)),
    Case("Gather(x, i)", x=integers("50000"), i=integers("20000", high=50000)),
    Case("Gather<axis=1>(x, i)", x=floats(1, 116, 28, 28), i=stored(distinct(58, high=116))),
    Case("Gather<axis=1>(x, i)", x=floats("256", 1000), i=integers("300", high=1000)),
    Case("Gather<axis=1>(x, i)", x=floats("32", "128", 768), i=0),
    Case("Gather<axis=2>(x, i)", x=floats(1, "8400", 6), i=4),
    Case("Gather<axis=2>(x, i)", x=floats("224", "224", 3), i=[2, 1, 0]),
    Case("GatherElements<axis=1>(x, i)", x=floats("256", 1000), i=integers("256", 50, high=1000)),
    Case("GatherElements<axis=2>(x, i)", x=floats(12, 128, 512), i=integers(12, 128, 128)),
    Case("GatherElements<axis=1>(x, i)", x=floats(1, 8400, 80), i=integers(1, 300, 80, high=8400)),
    Case("GatherND(x, i)", x=floats(64, 64, 256), i=integers("1000", 2, high=64)),
    Case("GatherND(x, i)", x=floats(256, 256), i=integers("20000", 2, high=256)),
    Case("GatherND<batch_dims=1>(x, i)", x=floats(8, 128, 768), i=integers(8, 20, 1)),
    Case(
        "ScatterND(x, i, u)", x=floats(1024, 256), i=distinct(300, 1, high=1024), u=floats(300, 256)
    ),
    Case("ScatterND(x, i, u)", x=floats(100000), i=distinct(20000, 1, high=10**5), u=floats(20000)),
    Case(
        'ScatterND<reduction="add">(x, i, u)',
        x=floats("2000", 64),
        i=integers("10000", 1, high=2000),
        u=floats("10000", 64),
    ),
    Case(
        "ScatterElements<axis=1>(x, i, u)",
        x=floats(16, 8000),
        i=distinct(16, 400, high=8000),
        u=floats(16, 400),
    ),
    *(
        Case(
            f'ScatterElements<reduction="{reduction}">(x, i, u)',
            x=floats("2000", 32),
            i=integers("5000", 32, high=2000),
            u=floats("5000", 32),
        )
        for reduction in ("add", "max")
    ),
    Case(
        "TensorScatter(cache, u, i)",
        cache=floats(1, 8, 512, 64),
        u=floats(1, 8, 1, 64),
        i=integers(1),
        opset=24,
    ),
    *(
        Case("OneHot(i, depth, values)", i=integers(n, high=depth), depth=depth, values=[0.0, 1.0])
        for n, depth in [("256", 1000), ("16384", 4)]
    ),
    Case("OneHot<axis=1>(i, n, v)", i=integers(1, 128, 128, high=21), n=21, v=np.float32([0, 1])),
    Case("Scatter(x, i, u)", x=floats(9999), i=distinct(900, high=9999), u=floats(900), opset=10),
    Case("NonZero(x)", x=flags("100000", share=0.01)),
    Case("NonZero(x)", x=flags("256", "256")),
    Case("Compress<axis=0>(x, keep)", x=floats("8400", 84), keep=flags("8400", share=0.1)),
    Case("Compress(x, keep)", x=floats("100000"), keep=flags("100000")),
]

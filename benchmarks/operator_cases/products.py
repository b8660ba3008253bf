"""Matrix products of awkward shapes, most with two run-time operands, and Einsum."""

import numpy as np

from operator_cases import Case, floats, integers, stored


def einsum(equation: str, *shapes: tuple[int | str, ...]) -> Case:
    operands = {name: floats(*shape) for name, shape in zip("abcd", shapes, strict=False)}
    text = f'Einsum<equation="{equation}">({", ".join(operands)})'
    return Case(text, label=f"Einsum {equation}", **operands)


CASES = [
    *(
        Case("MatMul(a, b)", a=floats(*a), b=floats(*b))
        for a, b in [
            ((256, 256), (256, 256)),
            (("256", "256"), ("256", "256")),
            ((1, 1024), (1024, 1024)),
            (("1", 1024), (1024, "1024")),
            ((4, 1024), (1024, 1024)),
            ((1024, 1024), (1024, 1)),
            ((1024, 1024), (1024, 4)),
            ((1024,), (1024,)),
            (("512", 1), (1, "512")),
            (("20000", 3), (3, 3)),
            ((3, 3), (3, "20000")),
            ((8, "8192"), ("8192", 8)),
            ((100, 32), (32, 25600)),
            (("2000", 4, 4), ("2000", 4, 4)),
            (("2000", 3, 3), ("2000", 3, 1)),
            ((256, 16, 16), (256, 16, 16)),
            ((192, 49, 32), (192, 32, 49)),
            ((12, "128", 64), (12, 64, "128")),
            ((12, 1, "512"), (12, "512", 64)),
            ((12, 1, 64), (12, 64, "512")),
        ]
    ),
    *(
        Case(
            "MatMul(a, b)",
            a=integers(128, 256, high=4, dtype=dtype),
            b=integers(256, 128, high=4, dtype=dtype),
        )
        for dtype in ("float64", "float16", "int32", "int64")
    ),
    *(
        Case("MatMul(x, w)", x=floats(rows, depth), w=stored(floats(depth, columns)))
        for rows, depth, columns in [("1", 768, 768), ("64", 768, 768), ("4096", 64, 2)]
    ),
    Case("MatMul(w, x)", w=stored(floats(80, 201)), x=floats(201, "1000")),
    Case("Gemm<transB=1>(a, b)", a=floats("1", 384), b=floats("5000", 384)),
    Case("Gemm<transB=1>(a, b)", a=floats("8", 384), b=floats("2000", 384)),
    Case("Gemm<transB=1>(a, b)", a=floats("256", 512), b=floats("256", 512)),
    Case("Gemm<transA=1>(a, b)", a=floats("512", 256), b=floats("512", 256)),
    Case(
        "Gemm<transB=1>(x, w, b)",
        x=floats("1", 2048),
        w=stored(floats(1000, 2048)),
        b=stored(floats(1000)),
    ),
    Case(
        "MatMulInteger(a, b)",
        a=integers("128", 256, dtype="uint8"),
        b=integers(256, "128", dtype="int8"),
    ),
    Case(
        "QLinearMatMul(x, s, z, w, s, wz, ys, z)",
        x=integers("64", 768, dtype="uint8"),
        w=stored(integers(768, 768, low=-60, high=60, dtype="int8")),
        s=0.01,
        z=np.uint8(50),
        wz=np.int8(0),
        ys=0.2,
        tolerance=0.01,
    ),
    einsum("bhqd,bhkd->bhqk", (1, 12, "128", 64), (1, 12, "128", 64)),
    einsum("bqc,bchw->bqhw", (1, 100, 64), (1, 64, 64, 64)),
    einsum("bhwc,hkc->bhwk", (12, 14, 14, 64), (14, 14, 64)),
    einsum("bd,bd->b", ("512", 768), ("512", 768)),
    einsum("i,j->ij", ("512",), (64,)),
    einsum("bii->b", (64, 64, 64)),
    einsum("ij,kl,jk->il", (48, 48), (48, 48), (48, 48)),
    einsum("ij,jk,k->i", ("256", 256), (256, 256), (256,)),
    einsum("bi,oij,bj->bo", ("64", 128), (16, 128, 128), ("64", 128)),
]

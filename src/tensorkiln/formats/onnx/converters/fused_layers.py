"""Products and convolutions that ONNX Runtime's optimisers have merged with their neighbours.

Each is taken apart again, and the compiler's own fusion decides what shares a kernel.
"""

from __future__ import annotations

from tensorkiln.errors import ShapeError
from tensorkiln.formats.onnx.context import NodeContext
from tensorkiln.formats.onnx.registry import MICROSOFT, converts
from tensorkiln.formats.onnx.schemas import float_schema
from tensorkiln.operators import Term

_PRODUCT = "alpha: float = 1, transA: int = 0, transB: int = 0"
_FUSED_MATMUL = float_schema("A: T, B: T", f"{_PRODUCT}, transBatchA?: int, transBatchB?: int")


@converts("FusedMatMul", domain=MICROSOFT, schema=_FUSED_MATMUL)
@converts("TransposeMatMul", domain=MICROSOFT, schema=float_schema("A: T, B: T", _PRODUCT))
def fused_matmul(
    ctx: NodeContext,
    a: Term,
    b: Term,
    *,
    alpha: float,
    transA: int,
    transB: int,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Term:
    """With `transBatch`, an operand's batch axes lie between its rows and its columns."""
    if (transBatchA or transBatchB) and not a.rank == b.rank > 2:
        raise ShapeError(f"transBatch needs equal ranks of 3 or more, not {a.rank} and {b.rank}")

    def matrices(x: Term, has_rows_first: int, is_transposed: int) -> Term:
        x = x.moveaxis(0, -2) if has_rows_first else x
        return x.transposed() if is_transposed and x.rank > 1 else x

    product = matrices(a, transBatchA, transA) @ matrices(b, transBatchB, transB)
    return product if alpha == 1 else (product.widened() * alpha).astype(a.dtype)

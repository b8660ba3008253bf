"""The order in which an Einsum multiplies its operands."""

import numpy as np
import pytest
from native import assert_close, graph_of, random, run

import tensorkiln as tk
from tensorkiln.graph import Symbol
from tensorkiln.operators.einsum import einsum

N = Symbol("n")


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ij,kl,jk->il", [(5, 6), (7, 8), (6, 7)]),
        ("...i,oij,...j->...o", [(2, 1, 4), (3, 4, 5), (6, 5)]),
        ("ii,j,ij,,k->jk", [(3, 3), (4,), (3, 1), (), (1,)]),
        ("ab,bc,cd,de,ea", [(2, 3), (3, 0), (0, 5), (5, 6), (6, 2)]),
        (",,->", [(), (), ()]),
    ],
)
def test_any_order_gives_the_same_result(equation, shapes):
    arrays = list(map(random, shapes))
    program = tk.compile(graph_of(lambda *x: einsum(equation, *x), *arrays), "reference")
    assert_close(run(program, *arrays), [np.asarray(np.einsum(equation, *arrays))])


@pytest.mark.parametrize(
    ("equation", "shapes", "sizes"),
    [
        ("ij,kl,jk->il", [(80, 80)] * 3, [6400, 6400]),
        ("ij,kl,jk->il", [(N, N)] * 3, [N * N, N * N]),
        ("ij,jk,k->i", [(N, 64), (64, 64), (64,)], [64, N]),
    ],
)
def test_no_product_is_larger_than_it_has_to_be(equation, shapes, sizes):
    arrays = [random((1,) * len(shape)) for shape in shapes]
    graph = graph_of(lambda *x: einsum(equation, *x), *arrays, shapes=shapes)
    assert [it.output.type.size for it in graph if it.op.name in ("MatMul", "Mul")] == sizes

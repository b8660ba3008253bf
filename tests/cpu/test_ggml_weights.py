"""GGML's block types, against the gguf package's own decoder."""

import gguf
import numpy as np
import pytest
from native import assert_close, graph_of, random, run, scheduled

import tensorkiln as tk
from tensorkiln.formats.ggml import BLOCK_TYPES, dequantized
from tensorkiln.graph import Symbol
from tensorkiln.operators.quantization import RoundToBytes
from tensorkiln.schedule.kernels import compute_steps
from tensorkiln.tensor.dtypes import DType

COLUMNS, DEPTH = 70, 512
M = Symbol("m")


def stored(name, columns=COLUMNS):
    """Random rows, and the weights that they mean. One row has the highest codes."""
    kind = BLOCK_TYPES[name]
    rows = random((columns, DEPTH // kind.weights * kind.nbytes), DType.uint8)
    rows[0], rows[1] = 255, 0
    blocks = rows.view(kind.fields)
    for seed, field in enumerate(sorted({"d", "m"} & set(kind.fields.names))):
        blocks[field] = random(blocks.shape, seed=seed) / 2 ** (kind.bits + kind.weights // 64)
    return rows, gguf.quants.dequantize(rows, gguf.GGMLQuantizationType[name])


def product(names, rounding):
    def layers(x):
        tables = (dequantized(x.writer, name, stored(name)[0]) for name in names)
        return [rounding(x) @ table.transposed() for table in tables]

    return graph_of(layers, random((1, DEPTH)), shapes=[(M, DEPTH)])


def assert_products_agree(names, rounding):
    graph = product(names, rounding or (lambda x: x))
    assert all(step.blocks for step in compute_steps(scheduled(graph.copy())))
    program = tk.compile(graph)
    for x in (random((rows, DEPTH)) for rows in (1, 3, 21)):
        x[2:3] = 1  # the largest bytes, for the largest codes
        rounded = rounding.reference(x) if rounding else x
        assert_close(run(program, x), [rounded @ stored(name)[1].T for name in names])


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_a_block_has_the_size_that_gguf_gives(name):
    kind = BLOCK_TYPES[name]
    assert (kind.weights, kind.nbytes) == gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_rows_are_looked_up_exactly(name, backend):
    (rows, weights), ids = stored(name), np.array([[0, 69, 1], [5, -2, 0]])
    graph = graph_of(lambda ids: dequantized(ids.writer, name, rows).gather(ids), ids)
    program = tk.compile(graph, backend)
    np.testing.assert_allclose(run(program, ids)[0], weights[ids], rtol=1e-6, atol=1e-7)
    assert backend != "cpu" or program.explain().weight_bytes < 1.05 * rows.nbytes + 256


def test_a_table_of_one_row_is_looked_up():
    (rows, weights), ids = stored("Q4_K"), np.array([0, -1, 0])
    graph = graph_of(lambda ids: dequantized(ids.writer, "Q4_K", rows[5:6]).gather(ids), ids)
    assert_close(run(tk.compile(graph), ids), [weights[[5, 5, 5]]])


def test_products_by_bytes(byte_cpu):
    assert_products_agree(["Q5_0", "Q4_K", "Q5_K", "Q6_K"], RoundToBytes(32))


def test_products_of_the_other_types():
    assert_products_agree(["Q8_0", "Q4_0", "Q4_1", "Q5_1"], RoundToBytes(32))


def test_products_by_floats():
    assert_products_agree(["Q5_0", "Q4_K", "Q6_K"], None)


@pytest.mark.parametrize("name", ["Q8_0", "Q6_K", "bfloat16"])
def test_a_table_that_is_looked_up_and_multiplied_is_stored_once(name):
    ids, columns = np.array([0, 2500, 47, 48, -1]), 2501
    if name in BLOCK_TYPES:
        rows, weights = stored(name, columns)
    else:
        rows = random((columns, DEPTH)).astype(DType.bfloat16.numpy)
        weights = rows.astype(np.float32)

    def tied(ids):
        writer = ids.writer
        table = dequantized(writer, name, rows) if name in BLOCK_TYPES else writer.constant(rows)
        table = table.widened()
        return table.gather(ids) @ table.transposed()

    program = tk.compile(graph_of(tied, ids))
    assert_close(run(program, ids), [weights[ids] @ weights.T])
    assert program.explain().weight_bytes < 1.15 * rows.nbytes

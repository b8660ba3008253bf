"""What ccv's files do not show: commands against NumPy, and gradients against differences."""

import itertools

import numpy as np
import pytest
from nnc_files import CHWN, NCHW, NHWC, Sketch, hint, info, ints, sql
from onnx_models import floats

import tensorkiln as tk

NAN = float("nan")


def run(folder, name, arrays, results, backend="reference", formats=(NHWC, NHWC), **columns):
    """One command. None is an empty slot; a result is a shape, or () for an inferred one."""
    sketch, dtype = Sketch(folder), columns.pop("dtype", None)
    dtype = dtype or next(x for x in arrays if x is not None).dtype.name
    inputs = [
        -1 if x is None else sketch.tensor(f"x{n}", x.shape, x.dtype.name, formats[0])
        for n, x in enumerate(arrays)
    ]
    outputs = [
        -1 if shape is None else sketch.tensor(f"y{n}", shape, dtype, formats[1])
        for n, shape in enumerate(results)
    ]
    sketch.command(name, inputs, outputs, **columns)
    given = {f"x{n}": x for n, x in enumerate(arrays) if x is not None}
    return list(tk.compile(sketch.written(), backend).run(given).values())


def doubles(*shape, seed=0):
    return floats(*shape, seed=seed).astype(np.float64)


def axes(*listed, **more):
    return info(*listed, at96=len(listed), **more)


def windowed(*fields, size, stride, begin):
    return {"cmd_info": info(*fields, size=size), "hint": hint(stride, begin)}


A, B, POSITIVE = doubles(3, 4), doubles(3, 4, seed=1), np.exp(doubles(3, 4))
LABELS = np.int32([2, 0, 3])
IMAGES = doubles(2, 5, 6, 4)
ROW, COLUMN = doubles(1, 4), doubles(3, 1)
QUERIES, KEYS = doubles(2, 3, 4, 2), doubles(2, 5, 2, 2)
ATTENTION = "SCALED_DOT_PRODUCT_ATTENTION"

# A command, its inputs, its results' shapes, how many inputs have gradients, and its columns.
DIFFERENTIABLE = [
    *((name, [A], [()], 1, {}) for name in ("EWEXP", "TANH", "SIGMOID", "RELU", "SWISH")),
    *((name, [POSITIVE], [()], 1, {}) for name in ("EWLOG", "EWSQRT")),
    *((name, [A, B, POSITIVE], [()], 3, {}) for name in ("EWSUM", "EWPROD")),
    *((name, [A, POSITIVE], [()], 2, {}) for name in ("EWDIV", "MIN", "MAX")),
    *(("GELU", [A], [()], 1, {"cmd_info": info(tanh)}) for tanh in (0, 1)),
    ("LEAKY_RELU", [A], [()], 1, {"cmd_info": info(0.2)}),
    ("CLAMP", [A], [()], 1, {"cmd_info": info(-0.5, 0.5)}),
    ("CLAMP", [A], [()], 1, {"cmd_info": info(NAN, 0.5)}),
    ("SCALAR_MUL", [A], [()], 1, {"cmd_info": info(at64=1.5)}),
    *(
        (name, operands, [()], 2, {"cmd_info": info(at64=1.5, at68=-2.0)})
        for name in ("ADD", "MUL")
        for operands in ([ROW, COLUMN], [doubles(2, 3, 4), doubles(4)])
    ),
    ("MASKED_FILL", [A, np.int32([[0, 1, 1, 0]])], [()], 1, {"cmd_info": info(at64=1.0, at68=9.0)}),
    ("SOFTMAX", [doubles(2, 3, 2)], [()], 1, {}),
    ("SOFTMAX", [doubles(5)], [()], 1, {}),
    *(
        (f"REDUCE_{name}", [doubles(2, 3, 4)], [()], 1, {"cmd_info": axes(0, 2)})
        for name in ("SUM", "MEAN", "MAX", "MIN", "NORM2")
    ),
    ("TRANSPOSE", [doubles(2, 3, 4)], [()], 1, {"cmd_info": info(2, 0)}),
    ("DATA_TRANSFER", [A], [()], 1, {}),
    ("INDEX_SELECT", [A, np.int32([2, 0, 2, 2])], [()], 1, {}),
    ("GEMM", [A, doubles(5, 4), doubles(5)], [()], 3, {"cmd_info": info(0, 0, 0, 1)}),
    ("GEMM", [doubles(2, 4, 3), doubles(4, 5), doubles(3, 5)], [()], 3, {"cmd_info": info(1, 2)}),
    ("GEMM", [A, doubles(2, 4, 5)], [()], 2, {}),
    ("GEMM", [doubles(4), doubles(4, 5), doubles(5)], [()], 3, {}),
    ("GEMM", [doubles(4), doubles(5, 4)], [()], 2, {"cmd_info": info(0, 0, 0, 1)}),
    *(("MSE", [A, B], [()], 2, {"cmd_info": info(sums)}) for sums in (0, 1)),
    *(
        ("CATEGORICAL_CROSSENTROPY", [POSITIVE, labels], [()], 1, {"cmd_info": info(0.1, 0.7)})
        for labels in (LABELS, LABELS.astype(np.float64), B)
    ),
    ("LAYER_NORM", [A, ROW, ROW], [()] * 3, 3, {"cmd_info": axes(1, at100=0.1, at104=1)}),
    ("LAYER_NORM", [IMAGES], [()] * 3, 1, {"cmd_info": axes(1, 3, at100=0.1)}),
    ("RMSNORM", [A, ROW], [()] * 2, 2, {"cmd_info": axes(1, at100=0.1)}),
    ("BATCH_NORM", [A, *[doubles(4)] * 4], [()] * 5, 3, {"cmd_info": axes(0, at100=0.1)}),
    *(
        (
            "CONVOLUTION",
            [images, doubles(6, 3, 2, 2), doubles(6)],
            [shape],
            3,
            windowed(6, 2, *dilation, size=(3, 2, 2), stride=stride, begin=begin),
        )
        for images, shape, dilation, stride, begin in (
            (IMAGES, (2, 3, 7, 6), (0, 0), (2, 1), (1, 1)),
            (IMAGES, (2, 2, 1, 6), (2, 2), (1, 3), (0, -1)),
            (IMAGES[0], (2, 2, 6), (1, 1), (2, 2), (0, 0)),
        )
    ),
    *(
        (name, [images], [shape], 1, windowed(size=(3, 2, 1), stride=(2, 1), begin=(1, 0)))
        for name in ("MAX_POOL", "AVERAGE_POOL")
        for images, shape in ((IMAGES, (2, 3, 6, 4)), (IMAGES[0], (2, 3, 4)))
    ),
    (ATTENTION, [QUERIES, KEYS, doubles(2, 5, 2, 3)], [(), None, None], 3, {"cmd_info": info(0.7)}),
    (ATTENTION, [x[:, :, 0] for x in (KEYS, QUERIES, -QUERIES)], [(), None, None], 3, {
        "cmd_info": info(0.7, 1)
    }),
]  # fmt: skip


@pytest.mark.parametrize(
    ("name", "arrays", "results", "count", "columns"),
    DIFFERENTIABLE,
    ids=[f"{case[0]}-{number}" for number, case in enumerate(DIFFERENTIABLE)],
)
def test_a_backward_command_gives_the_derivative(tmp_path, name, arrays, results, count, columns):
    made = run(tmp_path, name, arrays, results, **columns)
    forward = tk.compile(tk.load(tmp_path / "sketch.sqlite3"), "reference")
    upstream = doubles(*made[0].shape, seed=7)

    def total(slot, step):
        moved = {f"x{n}": x + step if n == slot else x for n, x in enumerate(arrays)}
        return np.vdot(forward.run(moved)["y0"], upstream)

    slots = [upstream, *[None] * (len(results) - 1), *arrays, *made]
    slots += [None] * (len(results) - len(made))
    wanted = [x.shape if n < count else None for n, x in enumerate(arrays)]
    gradients = run(tmp_path, f"{name}_BACKWARD", slots, wanted, **columns)
    for slot, seed in itertools.product(range(count), (11, 12)):
        gradient, direction = gradients[slot], doubles(*arrays[slot].shape, seed=seed)
        slope = (total(slot, direction * 1e-6) - total(slot, direction * -1e-6)) / 2e-6
        assert np.vdot(gradient, direction) == pytest.approx(slope, rel=1e-5, abs=1e-7)
    native = run(tmp_path, f"{name}_BACKWARD", slots, wanted, "cpu", **columns)
    for got, expected in zip(native, gradients, strict=True):
        np.testing.assert_allclose(got, expected, 1e-9, 1e-12)


def test_an_absent_gradient_is_ones(tmp_path):
    (sum,) = run(tmp_path, "EWSUM_BACKWARD", [None], [(3, 4)], dtype="float32")
    (mean,) = run(tmp_path, "REDUCE_MEAN_BACKWARD", [None, A], [()], cmd_info=axes(1))
    row, _ = run(tmp_path, "MUL_BACKWARD", [None, ROW, A], [(), ()], cmd_info=info(at64=2.0))
    np.testing.assert_array_equal(sum, np.ones((3, 4)))
    np.testing.assert_allclose(mean, np.full((3, 4), 0.25))
    np.testing.assert_allclose(row, 2 * A.sum(0, keepdims=True))


def test_ties_each_get_the_whole_gradient(tmp_path):
    g, same = np.float32([[5, 7]]), np.float32([[1, 1]])
    first, second = run(tmp_path, "MAX_BACKWARD", [g, same, same], [(), ()])
    (peaks,) = run(tmp_path, "REDUCE_MAX_BACKWARD", [g[:, :1], same, same[:, :1]], [()])
    assert (first.tolist(), second.tolist(), peaks.tolist()) == ([[5, 7]], [[5, 7]], [[5, 5]])


def correlated(image, filters, stride, begin, counts):
    """NHWC, by the definition."""
    padded, (_, height, width, _) = np.pad(image, [(0, 0), (9, 9), (9, 9), (0, 0)]), filters.shape
    result = np.empty((len(image), *counts, len(filters)))
    for row, column in np.ndindex(counts):
        top, left = 9 + row * stride[0] - begin[0], 9 + column * stride[1] - begin[1]
        patch = padded[:, top : top + height, left : left + width]
        result[:, row, column] = np.tensordot(patch, filters, [(1, 2, 3)] * 2)
    return result


@pytest.mark.parametrize(
    ("size", "taps", "counts", "stride", "begin"),
    [
        ((7, 6), (3, 2), (7, 6), (1, 1), (1, 1)),
        ((8, 9), (3, 1), (4, 3), (2, 3), (1, 0)),
        ((8, 9), (1, 1), (2, 2), (4, 5), (-1, -1)),
    ],
)
def test_a_hint_is_inferred_from_the_shapes(tmp_path, backend, size, taps, counts, stride, begin):
    image, filters = doubles(2, *size, 3), doubles(4, *taps, 3)
    parameters, shape = info(4, 1, size=(*taps, 3)), (2, *counts, 4)
    (got,) = run(tmp_path, "CONVOLUTION", [image, filters], [shape], backend, cmd_info=parameters)
    np.testing.assert_allclose(got, correlated(image, filters, stride, begin, counts))


def test_an_image_of_rank_3_may_have_its_channels_first(tmp_path):
    image, filters = doubles(1, 5, 6, 3), doubles(4, 2, 3, 3)
    arrays = [image[0].transpose(2, 0, 1), filters.transpose(0, 3, 1, 2)]
    columns = {"cmd_info": info(4, 1, size=(2, 3, 3)), "hint": hint((2, 1), (1, 0), (0, 1))}
    (got,) = run(tmp_path, "CONVOLUTION", arrays, [()], formats=(NCHW, NCHW), **columns)
    expected = correlated(image, filters, (2, 1), (1, 0), (3, 5))
    np.testing.assert_allclose(got, expected[0].transpose(2, 0, 1))


@pytest.mark.parametrize(
    ("formats", "order"),
    [
        ((NHWC, NCHW), (0, 3, 1, 2)),
        ((NHWC, NCHW), (2, 0, 1)),
        ((NCHW, NHWC), (1, 2, 0)),
        ((NCHW, CHWN), (1, 2, 3, 0)),
    ],
)
def test_a_change_of_format_moves_the_channels(tmp_path, formats, order):
    x = doubles(*range(2, 2 + len(order)))
    (got,) = run(tmp_path, "FORMAT_TRANSFORM", [x], [x.transpose(order).shape], formats=formats)
    np.testing.assert_array_equal(got, x.transpose(order))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_narrowing_to_half_precision_rounds_toward_zero(tmp_path, backend, dtype):
    x = np.array([1.0009, -1.0009, 2049.9, 65530, 65536, -np.inf, NAN, 1.9 * 2**-24, 0, 3], dtype)
    (got,) = run(tmp_path, "DATATYPE_CONVERSION", [x], [x.shape], backend, dtype="float16")
    np.testing.assert_array_equal(got, [1, -1, 2048, 65504, np.inf, -np.inf, NAN, 2**-24, 0, 3])


@pytest.mark.parametrize(("dtype", "expected"), [("int32", -2), ("float64", -2.75)])
def test_set_fills_every_output(tmp_path, dtype, expected):
    filled = run(tmp_path, "SET", [], [(2,), (1, 3)], cmd_info=info(at64=-2.75), dtype=dtype)
    assert [x.tolist() for x in filled] == [[expected] * 2, [[expected] * 3]]


def test_nesterov_leaves_the_decay_out_of_its_step(tmp_path):
    columns = {"cmd_info": info(1, 0.5, 2.0, 0.25, 0.75, 0.0)}
    weights, velocity = run(tmp_path, "SGD", [A, B, POSITIVE], [(), ()], **columns)
    np.testing.assert_allclose(velocity, 0.75 * POSITIVE + 2 * A + 0.25 * B)
    np.testing.assert_allclose(weights, B - 0.5 * (2 * A + 0.75 * velocity))


def test_amsgrad_keeps_the_largest_corrected_square(tmp_path):
    columns = {"cmd_info": info(2, 0.5, 1.0, 0.5, 0.75, 0.0, 0.125, 1)}
    weights, mean, square, peak = run(
        tmp_path, "ADAM", [A, B, B, B * B, POSITIVE], [()] * 4, **columns
    )
    np.testing.assert_allclose(square, 0.75 * B * B + 0.25 * A * A)
    np.testing.assert_allclose(peak, np.maximum(POSITIVE, square / (1 - 0.75**2)))
    np.testing.assert_allclose(weights, B - 0.5 * mean / 0.75 / (np.sqrt(peak) + 0.125))


def test_batch_norm_in_training_updates_its_statistics(tmp_path):
    arrays, parameters = [A, ROW, -ROW, ROW, ROW * ROW], axes(0, at100=0.5, at108=0.75)
    y, mean, variance, *_ = run(tmp_path, "BATCH_NORM", arrays, [()] * 5, cmd_info=parameters)
    np.testing.assert_allclose(y, (A - A.mean(0)) / np.sqrt(A.var(0) + 0.5) * ROW - ROW)
    np.testing.assert_allclose(mean, 0.75 * ROW + 0.25 * A.mean(0))
    np.testing.assert_allclose(variance, 0.75 * ROW * ROW + 0.25 * A.var(0))


def test_labels_are_smoothed_and_checked(tmp_path, backend):
    name, smoothing = "SOFTMAX_CROSSENTROPY", info(0.125, 0.625)
    loss, _ = run(tmp_path, name, [A, LABELS], [(), ()], backend, cmd_info=smoothing)
    targets = np.where(np.eye(4)[LABELS], 0.625, 0.125)
    np.testing.assert_allclose(loss, (targets * (A.max(1, keepdims=True) - A)).sum(1))
    with pytest.raises(tk.RunError, match="index 4 is out of range"):
        run(tmp_path, name, [A, LABELS + 1], [(), ()], backend, cmd_info=smoothing)


def test_attention_may_project_and_a_causal_query_may_see_nothing(tmp_path):
    arrays, projection = [doubles(2, 5, 2, 2), QUERIES[:, :, :2], QUERIES[:, :, 2:]], doubles(4, 4)
    (plain,) = run(tmp_path, ATTENTION, arrays, [()], cmd_info=info(1.0, 1))
    assert not plain[:, :2].any()
    np.testing.assert_allclose(plain[:, 2], arrays[2][:, 0])
    arrays += [None, projection, ROW[0]]
    y, attended = run(tmp_path, ATTENTION, arrays, [(), None, ()], cmd_info=info(1.0, 1))
    np.testing.assert_allclose(attended, plain)
    np.testing.assert_allclose(y, plain.reshape(2, 5, 4) @ projection.T + ROW)


def test_collectives_are_sums_and_copies(tmp_path):
    np.testing.assert_allclose(run(tmp_path, "COMM_ALLREDUCE", [A, B], [(), ()]), [A + B] * 2)
    np.testing.assert_allclose(run(tmp_path, "COMM_REDUCE", [A, B], [(), ()])[0], A + B)
    np.testing.assert_array_equal(run(tmp_path, "COMM_BROADCAST", [A], [()] * 3), [A] * 3)


def random_view(generator, total):
    """One whose elements are distinct. Most are boxes, in some order of their axes."""
    while True:
        shape = generator.integers(1, 5, generator.integers(1, 4))
        stride = generator.choice([1, 1, 2, 4, 4, 5, 12, 24, -1], len(shape))
        ofs = generator.integers(0, 3, len(shape))
        places = np.tensordot(stride, np.indices(shape), 1) + ofs @ stride
        if 0 <= places.min() <= places.max() < total and len(np.unique(places)) == places.size:
            return (tuple(shape), stride, ofs), places


@pytest.mark.parametrize("seed", range(12))
def test_aliases_are_read_and_written_by_their_strides(tmp_path, backend, seed):
    generator, sketch = np.random.default_rng(seed), Sketch(tmp_path)
    inputs, source = {"x": floats(4, 3, 4)}, sketch.tensor("x", (4, 3, 4))
    target = sketch.tensor("whole", (2, 24), flags=2)
    expected = {"whole": np.ones((2, 24), np.float32)}
    for number in range(3):
        view, places = random_view(generator, 48)
        copy = sketch.tensor(f"part{number}", view[0])
        sketch.command("FORMAT_TRANSFORM", [sketch.alias(source, *view)], [copy])
        expected[f"part{number}"] = inputs["x"].flat[places]
        view, places = random_view(generator, 48)
        given = sketch.tensor(f"new{number}", view[0])
        sketch.command("FORMAT_TRANSFORM", [given], [sketch.alias(target, *view)])
        expected["whole"].flat[places] = inputs[f"new{number}"] = floats(*view[0], seed=number)
    np.testing.assert_equal(tk.compile(sketch.written(), backend).run(inputs), expected)


def test_a_file_from_before_strides_has_increments(tmp_path):
    sketch = Sketch(tmp_path)
    window = sketch.alias(sketch.tensor("x", (3, 4)), (2, 2), (3, 4), (1, 2))
    sketch.command("DATA_TRANSFER", [window], [sketch.tensor("y", (2, 2))])
    sql(sketch.written(), "ALTER TABLE tensor_symbol RENAME stride TO inc")
    x = floats(3, 4)
    np.testing.assert_array_equal(
        tk.compile(sketch.path, "reference").run({"x": x})["y"], x[1:, 2:]
    )


def test_inputs_follow_the_order_of_the_binds_and_get_distinct_names(tmp_path):
    sketch = Sketch(tmp_path)
    inputs = [sketch.tensor(name, (2,)) for name in ("x", "x", None, "last")]
    sketch.command("EWSUM", inputs, [sketch.tensor("x")])
    sketch.rows["tensor_bind"].append({"id": 3, "graph": 0, "dim": ints(2)})
    graph = tk.load(sketch.written())
    assert [x.name for x in graph.inputs] == ["last", "x_0", "x_1", "tensor_2"]
    assert graph.output_names == ["x"]
    with pytest.raises(tk.OptionError, match="ask for one of 'x_0', 'x_1', 'x_4'"):
        tk.load(sketch.path, outputs=["x"])
    assert tk.load(sketch.path, outputs=["x_4"]).output_names == ["x_4"]


def test_a_dead_output_is_an_empty_slot(tmp_path):
    sketch = Sketch(tmp_path)
    x, dead = sketch.tensor("x", (2,)), sketch.tensor(None, (2,), flags=-(2**31))
    sketch.command("DATA_TRANSFER", [x, x], [dead, sketch.tensor("y")])
    assert tk.load(sketch.written()).output_names == ["y"]


def test_a_backward_command_guesses_a_hint_only_if_its_forward_does(tmp_path):
    """The forward's result has no declared shape, so its stride is 1 and not the 2 of a guess."""
    sketch, window = Sketch(tmp_path), {"cmd_info": info(size=(3, 3, 1))}
    x, g = sketch.tensor("x", (6, 6, 1)), sketch.tensor("g", (4, 4, 1))
    sketch.command("AVERAGE_POOL", [x], [sketch.tensor("y")], **window)
    gradient = sketch.tensor("gradient", (6, 6, 1))
    sketch.command("AVERAGE_POOL_BACKWARD", [g, -1, -1], [gradient], pair_ref=1, **window)
    inputs = {"x": floats(6, 6, 1), "g": np.full((4, 4, 1), 9, np.float32)}
    got = tk.compile(sketch.written(), "reference").run(inputs)["gradient"]
    np.testing.assert_allclose(got[..., 0], np.outer([1, 2, 3, 3, 2, 1], [1, 2, 3, 3, 2, 1]))


@pytest.mark.parametrize(
    ("name", "labels", "shape"),
    [
        ("MSE", B, (3, 1)),
        ("CATEGORICAL_CROSSENTROPY", B, (3, 1)),
        ("CATEGORICAL_CROSSENTROPY", LABELS, (3,)),
        ("SOFTMAX_CROSSENTROPY", LABELS[:, None], (3, 1)),
    ],
)
def test_an_inferred_loss_has_the_rank_of_its_labels(tmp_path, name, labels, shape):
    assert run(tmp_path, name, [POSITIVE, labels], [()])[0].shape == shape


def test_a_reduction_among_devices_may_have_one_output(tmp_path):
    np.testing.assert_allclose(run(tmp_path, "COMM_REDUCE", [A, B], [()]), [A + B])


def test_parts_that_are_read_back_or_tiled_are_put_together_once(tmp_path, backend):
    """Each tile is the tanh of the one before, and the last is left as it starts."""
    sketch, expected = Sketch(tmp_path), np.ones((8, 12), np.float32)
    previous, whole = sketch.tensor("x", (2, 3)), sketch.tensor("whole", (8, 12), flags=2)
    values = floats(2, 3)
    for row, column in list(itertools.product(range(0, 8, 2), range(0, 12, 3)))[:-1]:
        tile = sketch.alias(whole, (2, 3), (12, 1), (row, column))
        sketch.command("TANH", [previous], [previous := tile])
        expected[row : row + 2, column : column + 3] = values = np.tanh(values)
    graph = tk.load(sketch.written(), ["whole"])
    assert sum(node.op.name == "Concat" for node in graph) == 5
    got = tk.compile(graph, backend).run({"x": floats(2, 3)})["whole"]
    np.testing.assert_allclose(got, expected, 1e-5)


def test_an_alias_that_is_read_back_shows_later_writes(tmp_path):
    sketch = Sketch(tmp_path)
    whole = sketch.tensor(None, (4,))
    front, middle = (sketch.alias(whole, (2,), (1,), (start,)) for start in (0, 1))
    sketch.command("SET", [], [front], cmd_info=info(at64=1.0))
    sketch.command("SET", [], [middle], cmd_info=info(at64=2.0))
    sketch.command("DATA_TRANSFER", [front], [sketch.tensor("y")])
    assert tk.compile(sketch.written(), "reference").run({})["y"].tolist() == [1, 2]

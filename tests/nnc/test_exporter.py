"""What goes into NNC's own tables. It is read back without the extra ones, as ccv would."""

import numpy as np
import pytest
from native import assert_close, graph_of, random, run
from nnc_files import NCHW, NHWC, as_ccv_sees, numbers_in, sql
from onnx_models import floats, model

import tensorkiln as tk
from tensorkiln.formats.nnc.codes import command_name
from tensorkiln.graph import Graph, TensorType, sizes
from tensorkiln.operators import OPERATORS, Writer
from tensorkiln.operators.control import Loop, Switch
from tensorkiln.operators.elementwise import Exp, Tanh
from tensorkiln.tensor.dtypes import DType

EXPRESSIBLE = """
    AbsorbingConv AbsorbingConvTranspose AbsorbingDiv AbsorbingMatMul AbsorbingMul
    Abs Add BatchNorm Concat Conv ConvTranspose Div Erf Exp Expand Expm1 Gather Gelu Gemm
    HardSigmoid LeakyRelu Log Log1p LogSoftmax MatMul Max MaxPool Min Mul Neg Normalize Pad
    ReduceMax ReduceMean ReduceMin ReduceSum Relu Reshape Sigmoid Slice Softmax Softplus Sqrt
    Sub SumPool Tanh Transpose
"""
BEYOND_NNC = "no axis of size 0|at most two axes|no dilation"
SAME_SHAPES = {"EWSUM", "EWPROD", "EWDIV", "MIN", "MAX"}


def assert_ccv_accepts(path):
    """The rules that ccv's reader, its compiler and its CPU kernels rely on."""
    for graph in sql(path, "SELECT * FROM graph"):
        query = "SELECT * FROM {} WHERE graph = ? ORDER BY id"
        tensors = sql(path, query.format("tensor_symbol"), graph["graph"])
        execs = sql(path, query.format("graph_exec_symbol"), graph["graph"])
        assert [row["id"] for row in tensors] == list(range(graph["tensor_symbol_size"]))
        assert [row["id"] for row in execs] == list(range(graph["exec_symbol_size"]))
        assert (graph["pair"], graph["p"] == -1) == (-1, graph["graph"] == 0)
        followers = {id for row in execs for id in numbers_in(row["outgoings"])}
        assert set(numbers_in(graph["sources"])) == {row["id"] for row in execs} - followers
        assert numbers_in(graph["destinations"]) == [
            it["id"] for it in execs if not it["outgoings"]
        ]
        for row in tensors:
            assert len((row["name"] or "").encode()) <= 63
            assert len(row["dim"]) == len(row["ofs"]) == len(row["stride"]) == 48
            assert not any(row["ofs"]) or len(row["flags"]) == 48
        for row in execs:
            assert_ccv_runs(row, tensors)
            for writer in execs:
                if bases(writer["outputs"], tensors) & bases(row["inputs"], tensors):
                    assert row["id"] in numbers_in(writer["outgoings"])


def bases(slots, tensors):
    return {tensors[id]["alias_ref"] or id + 1 for id in numbers_in(slots)}


def assert_ccv_runs(row, tensors):
    name = command_name(row["cmd_cmd"])
    used = [tensors[id] for id in numbers_in(row["inputs"]) + numbers_in(row["outputs"])]
    shapes = [np.trim_zeros(numbers_in(it["dim"])) for it in used]
    formats = {it["format"] for it in used}
    assert (len(row["cmd_info"]), len(row["hint"]), name == "CUSTOM") == (120, 144, False)
    assert name in ("GRAPH", "DATA_TRANSFER") or all(1 <= len(shape) <= 4 for shape in shapes)
    assert name in ("GRAPH", "FORMAT_TRANSFORM") or len(formats) <= 1
    assert name not in SAME_SHAPES or all(shape == shapes[0] for shape in shapes)
    if name.endswith("POOL"):
        assert (formats, shapes[0][0]) == ({NHWC}, 1)
    if name == "CONVOLUTION":
        assert formats == {NCHW}
        assert min(numbers_in(row["hint"])[:2]) >= 1


def exported(graph, folder, predicates=None, **options):
    path = folder / "model.sqlite3"
    tk.save(graph, path, strict_nnc=not predicates, **options)
    assert_ccv_accepts(path)
    return tk.compile(tk.load(as_ccv_sees(path), graph.output_names, predicates), "reference")


SAMPLES = [
    pytest.param(OPERATORS[name](**sample.attributes), sample.inputs, id=f"{name}-{number}")
    for name in EXPRESSIBLE.split()
    for number, sample in enumerate(OPERATORS[name].samples)
]


@pytest.mark.parametrize(("op", "given"), SAMPLES)
def test_operators_become_commands(tmp_path, op, given):
    arrays = [random(it, seed=n) for n, it in enumerate(given) if isinstance(it, tuple)]
    fixed = [it for it in given if not isinstance(it, tuple)]
    if not arrays:
        arrays, fixed = fixed, []
    graph = graph_of(lambda *terms: op(*terms, *map(terms[0].writer.constant, fixed)), *arrays)
    try:
        program = exported(graph, tmp_path)
    except tk.UnsupportedError:
        with pytest.raises(tk.UnsupportedError, match=BEYOND_NNC):
            tk.save(graph, tmp_path / "model.sqlite3", strict_nnc=True)
        return
    expected = run(tk.compile(graph, "reference"), *arrays)
    assert_close(run(program, *np.atleast_1d(*arrays, 0)[:-1]), np.atleast_1d(*expected, 0)[:-1])


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: np.where(a < b, a, 7),
        lambda a, b: np.where(a >= b, 7, b),
        lambda a, b: np.where(a <= 0, b, a),
        lambda a, b: np.stack([np.expm1(a.ravel()), np.log1p(b)]),
    ],
)
def test_commands_agree_at_infinities_nan_and_tiny_numbers(tmp_path, function):
    b = np.float32([-np.inf, -1, -0.0, 1e-8, 1e-5, 0.6, np.inf, np.nan])
    a = b[:, None]
    (got,) = exported(tk.jit(function).graph(a, b), tmp_path).run({"a": a, "b": b}).values()
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(got, function(a, b), rtol=1e-6)


NETWORKS = {
    "perceptron": model(
        """(float[n, 6] x) => (y, hidden) {
            a = Gemm <transB = 1> (x, w1, b1)
            hidden = Relu (a)
            b = MatMul (hidden, w2)
            c = Add (b, b2)
            d = LayerNormalization (c, b2, b2)
            e = Elu (d)
            f = PRelu (e, b2)
            y = Softmax (f)
        }""",
        w1=floats(5, 6), b1=floats(5), w2=floats(5, 4), b2=floats(4),
    ),
    "convolutional": model(
        """(float[n, 3, 11, 12] x) => (y) {
            a = Conv <pads = [1, 1, 1, 0], strides = [2, 1]> (x, w1, b1)
            b = BatchNormalization <epsilon = 0.5> (a, b1, b1, b1, variance)
            c = HardSwish (b)
            d = MaxPool <kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1> (c)
            e = AveragePool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (d)
            f = AveragePool <kernel_shape = [3, 3], pads = [1, 1, 1, 1], count_include_pad = 1> (d)
            g = Concat <axis = 1> (e, f)
            h = Conv <group = 2, auto_pad = "SAME_UPPER"> (g, w2)
            i = Resize <mode = "nearest"> (h, , scales)
            j = Clip (i, low, high)
            k = GlobalAveragePool (j)
            shape = Shape <end = 1> (k)
            target = Concat <axis = 0> (shape, rest)
            l = Reshape (k, target)
            y = LogSoftmax (l)
        }""",
        w1=floats(4, 3, 3, 3), b1=floats(4), variance=floats(4) ** 2, w2=floats(6, 4, 2, 2),
        scales=np.float32([1, 1, 2, 2]), low=np.float32(0), high=np.float32(6), rest=[-1],
    ),
    "classic": model(
        """(float[n, 7, 4, 5] x) => (y, z) {
            y = LRN <size = 5, alpha = 0.5> (x)
            z = Pow (x, exponent)
        }""",
        exponent=np.float32(-3),
    ),
    "shuffle": model(
        """(float[n, 2, 3, 4, 5] x) => (y, same, copy) {
            a = Transpose <perm = [0, 2, 1, 4, 3]> (x)
            b = Mul (a, gain)
            y = ReduceMean <keepdims = 0> (b, axes)
            same = Identity (y)
            copy = Identity (x)
        }""",
        gain=floats(3, 1, 1, 1), axes=[3, 4],
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", NETWORKS)
def test_ordinary_networks_need_no_extension(tmp_path, name):
    graph = tk.load(NETWORKS[name])
    x = floats(2, *graph.inputs[0].shape[1:])
    got = exported(graph, tmp_path, shapes={"x": x.shape}).run({"x": x})
    assert_close(got.values(), tk.compile(graph, "reference").run({"x": x}).values())
    assert not sql(
        tmp_path / "model.sqlite3", "SELECT * FROM tensorkiln_piece WHERE length(data) > 64"
    )


def test_weights_are_bound_once_under_their_names(tmp_path):
    exported(tk.load(NETWORKS["perceptron"]), tmp_path, shapes={"x": (2, 6)})
    query = "SELECT name, data FROM tensor_bind JOIN tensor_symbol USING (id, graph) ORDER BY "
    binds = sql(tmp_path / "model.sqlite3", query + "tensor_bind.rowid")
    assert " ".join(row["name"] for row in binds[:7]) == "x y hidden w1 b1 w2 b2"
    assert [row["data"] for row in binds[:4]] == [None, None, None, floats(5, 6).tobytes()]


def test_strictness_names_the_nodes_and_writes_nothing(tmp_path):
    text = """(float[2] x, float[n] z) => (y, w) {
        [wave] a = Sin (x)
        y = Relu (a)
        [free] w = Relu (z)
    }"""
    graph, path = tk.load(model(text)), tmp_path / "model.sqlite3"
    with pytest.raises(tk.UnsupportedError) as refusal:
        tk.save(graph, path, strict_nnc=True)
    assert "NNC has no command for Sin: Sin 'wave'" in str(refusal.value)
    assert "NNC has no free sizes: input 'z', Relu 'free'" in str(refusal.value)
    assert not any(tmp_path.glob("*"))
    tk.save(graph, path)
    codes = [row["cmd_cmd"] for row in sql(path, "SELECT cmd_cmd FROM graph_exec_symbol")]
    assert list(map(command_name, codes)) == ["CUSTOM", "RELU", "CUSTOM"]


@pytest.mark.parametrize(
    ("text", "lack"),
    [
        (
            """(float[n] x, float[9] q) => (y) {
                count = Shape (x)
                first = Mod (count, two)
                end = Add (first, two)
                y = Slice (q, first, end)
            }""",
            "no free sizes: .*Slice",
        ),
        ("(float[2, 2, 1000000000] x) => (y) { y = Concat <axis = 1> (x, x) }", "elements"),
        (
            """(float[1, 1, 4, 4] x) => (y) {
                y = MaxPool <kernel_shape = [2, 2], strides = [4000000000, 1]> (x)
            }""",
            "int32",
        ),
    ],
)
def test_numbers_that_nnc_cannot_hold_do_not_stop_a_save(tmp_path, text, lack):
    graph, path = tk.load(model(text, two=[2])), tmp_path / "model.sqlite3"
    with pytest.raises(tk.UnsupportedError, match=lack):
        tk.save(graph, path, strict_nnc=True)
    tk.save(graph, path)
    assert tk.load(path).outputs[0].type == graph.outputs[0].type


def test_a_step_beyond_int32_takes_one_row(tmp_path):
    x = floats(8, 2)
    program = exported(tk.jit(lambda x: x[3 :: 2**31]).graph(x), tmp_path)
    assert_close(program.run({"x": x}).values(), [x[3:4]])


def test_long_names_are_cut_and_stay_distinct(tmp_path):
    graph, names = Graph(), ["ж" * 40 + "1", "ж" * 40 + "2"]
    for name in names:
        graph.add_output(f"{name}!", Exp()(Writer(graph).input(name, DType.float32, ())).value)
    tk.save(graph, path := tmp_path / "model.sqlite3", strict_nnc=True)
    assert_ccv_accepts(path)
    assert len({row["name"] for row in sql(path, "SELECT name FROM tensor_symbol")}) == 4
    assert [(x.name, x.shape) for x in tk.load(path).inputs] == [(name, ()) for name in names]


def grown(x):
    """While the sum is below 50: double the state if its first element is low, else add weights."""
    weights = x.writer.constant(np.float32([1, 2, 3]))

    def body(state, offset):
        branches = (
            graph_of(
                lambda it: it + it.writer.term(weights.value.constant(weights.value.array)), X
            ),
            graph_of(lambda it: it * 2, X),
        )
        choice = (state.slice(0, 0, 1) < 4).reshape(())
        state = Switch(branches, (TensorType.of(X),))(choice, state) + Tanh()(offset)
        return state.sum([0]) < 50, state

    loop = Loop(graph_of(body, X, X), (), sizes.fresh_symbol())
    return loop(x.sum([0]) < 50, x, x)


X = np.float32([1, 0.5, 2])


@pytest.mark.parametrize("x", [X, X * 30])
def test_loops_and_branches_become_sub_graphs(tmp_path, x):
    graph = graph_of(grown, X)
    tk.save(graph, path := tmp_path / "model.sqlite3")
    loop, branch = sql(path, "SELECT graph, id FROM graph_exec_symbol WHERE cmd_cmd = 4")
    predicates = {
        (loop["graph"], loop["id"]): lambda count, state: state.sum() < 50,
        (branch["graph"], branch["id"]): lambda first: first < 4,
    }
    program = exported(graph, tmp_path, predicates)
    assert_close(run(program, x), run(tk.compile(graph, "reference"), x))
    with pytest.raises(tk.UnsupportedError, match="hold no predicates: Switch, Loop"):
        tk.save(graph, path, strict_nnc=True)


def test_gradients_of_0_stay_0_in_commands(tmp_path):
    def loss(x, w):
        return np.where(x > 0, np.sqrt(x) * np.log(x) * w, 0).sum()

    x, w = np.float32([-1, 0, 1, 1]), np.float32([1, np.nan, 3, np.inf])
    (got,) = exported(tk.jit(tk.grad(loss)).graph(x, w), tmp_path).run({"x": x, "w": w}).values()
    assert got.tolist() == [0, 0, 3, np.inf]

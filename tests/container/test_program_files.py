import io
import pickle
import struct
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from native import graph_of, run
from onnx_models import floats, model, result
from streams import Trickle

import tensorkiln as tk
from tensorkiln.backends.cpu.target import chosen_target
from tensorkiln.formats.container.kiln import layout
from tensorkiln.formats.container.kiln.programs import ProgramFile
from tensorkiln.formats.documents import Document
from tensorkiln.graph import Symbol
from tensorkiln.tensor.dtypes import DType

pytestmark = pytest.mark.filterwarnings("error::tensorkiln.Notice")

DATA = Path(__file__).parents[1] / "data" / "kiln"
W, X = floats(40, 24), floats(3, 40)
LAYER = model("(float[n, 40] x) => (y) { p = MatMul (x, w) y = Relu (p) }", w=W)
LOOP = """(float[n] x, int64 rounds, int64[1] i) => (y, found, picked) {
    y = Loop (rounds, , x) <body = body (int64 k, bool go, float[n] a) => (bool on, float[n] b) {
        on = Identity (go)
        b = Add (a, x)
    }>
    found = NonZero (y)
    picked = Gather (y, i)
}"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "mödel one.kiln"


def saved(source, path, strip=False, **options):
    tk.compile(source, **options).save(path, strip)
    return path


def assert_is_layer(program):
    np.testing.assert_allclose(result(program, x=X), np.maximum(X @ W, 0), atol=1e-5)


def refuse_to_compile(*progress):
    raise AssertionError("it was compiled again")


def rewritten(path, **changes):
    """The file with other sections, and with checksums that match."""
    sections = ProgramFile(path).sections
    weights = layout.read_document(sections[b"WGTS"]).arrays
    documents = {tag: layout.read_document(it, weights) for tag, it in [*sections.items()][:-1]}
    documents |= {tag.encode(): it for tag, it in changes.items()}
    layout.write_file(file := io.BytesIO(), {tag: it for tag, it in documents.items() if it})
    return file.getvalue()


@pytest.mark.parametrize(
    "as_source", [str, Path, Path.read_bytes, lambda path: Trickle(path.read_bytes(), 999)]
)
def test_a_program_loads_without_a_compile(as_source, path):
    original = tk.compile(LAYER)
    original.save(path)
    program = tk.load_program(as_source(path), cache=False, progress=refuse_to_compile)
    assert result(program, x=X).tolist() == result(original, x=X).tolist()
    assert (program.explain(), program.interface) == (original.explain(), original.interface)


@pytest.mark.parametrize("machine_code", [True, False])
def test_loops_numpy_steps_and_errors_survive(machine_code, backend, path):
    program = tk.load_program(saved(model(LOOP), path, backend=backend), machine_code=machine_code)
    inputs = {"x": np.float32([1, 0, 2]), "rounds": 2}
    outputs = program.run(inputs | {"i": [2]})
    assert [it.tolist() for it in outputs.values()] == [[3, 0, 6], [[0, 2]], [6]]
    assert program.explain().backend == backend
    with pytest.raises(tk.RunError, match="Gather 'picked'"):
        program.run(inputs | {"i": [3]})


def test_an_edited_graph_is_stored_as_a_graph(path):
    graph = tk.load(model(LOOP))
    graph.add_output("again", graph.inputs[0])
    program = tk.load_program(saved(graph, path, strip=True), machine_code=False)
    outputs = program.run({"x": np.float32([1, 0]), "rounds": 1, "i": [0]})
    assert (outputs["y"].tolist(), outputs["again"].tolist()) == ([2, 0], [1, 0])
    assert b"GRPH" in ProgramFile(path).sections


def test_an_edit_inside_a_loop_is_kept(path):
    graph = tk.load(model(LOOP))
    body = graph.walk()[1]
    (add,) = (node for node in body if node.origin.name == "b")
    body.relink(add, 1, add.inputs[0])
    program = tk.load_program(saved(graph, path), machine_code=False)
    assert program.run({"x": np.float32([1]), "rounds": 3, "i": [0]})["y"].tolist() == [8]


def test_what_a_users_pass_did_is_kept(path):
    def drop_relus(graph):
        for node in graph:
            if node.op.name == "Relu":
                graph.replace(node, node.inputs)

    engine = tk.Engine()
    engine.add_pass("optimise", drop_relus)
    program = tk.load_program(saved(LAYER, path, engine=engine), machine_code=False)
    np.testing.assert_allclose(result(program, x=X), X @ W, atol=1e-5)


def test_a_loaded_program_can_specialise_be_pickled_and_be_saved_again(path):
    text = "(float[n, 40] x, int64 axis) => (y) { p = MatMul (x, w) y = CumSum (p, axis) }"
    tk.load_program(saved(model(text, w=W), path)).save(path)
    program = pickle.loads(pickle.dumps(tk.load_program(path)))
    for axis in 0, 1:
        np.testing.assert_allclose(result(program, x=X, axis=axis), (X @ W).cumsum(axis), atol=1e-4)


@pytest.mark.parametrize("machine_code", [True, False])
def test_pinned_sizes_and_the_seed_are_kept(machine_code, path):
    source = model("(float[n] x) => (y) { y = RandomUniformLike (x) }")
    original = tk.compile(source, shapes={"x": (4,)}, seed=3)
    original.save(path)
    program, x = tk.load_program(path, machine_code=machine_code), floats(4)
    assert result(program, x=x).tolist() == result(original, x=x).tolist()
    with pytest.raises(tk.InputError, match=r"must be float32\[4\]"):
        result(program, x=floats(5))


def test_the_file_needs_neither_the_model_nor_its_files_of_weights(path, tmp_path):
    source = model("(float[n, 40] x) => (y) { p = MatMul (x, w) y = Relu (p) }", w=W)
    onnx.save(source, tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    saved(tmp_path / "model.onnx", path)
    for name in "model.onnx", "weights":
        (tmp_path / name).unlink()
    assert_is_layer(tk.load_program(path, machine_code=False))
    assert_is_layer(tk.compile(path, "reference"))


def test_bfloat16_weights_are_stored_once_in_a_bf16_program(path):
    if "avx512bf16" not in chosen_target().features:
        pytest.skip("this processor lacks bf16")
    weights, x = floats(512, 512).astype(DType.bfloat16.numpy), floats(8, 512)
    layer = tk.jit(lambda x: x @ tk.ops.asarray(weights, np.float32), precision="bf16")
    layer.program(x).save(path)
    assert path.stat().st_size < 1.1 * weights.nbytes
    (stored,) = tk.load(path).constants()
    assert stored.tobytes() == weights.tobytes()


def test_weights_are_stored_once_and_come_back_exactly(path):
    weights = {
        "c": floats(70, 48, 5),
        "g": floats(250, 70),
        "m": floats(250, 90),
        "e": floats(600, 48),
    }
    text = """(int64[n, 5] i) => (y) {
        rows = Gather (e, i)  x = Transpose <perm = [0, 2, 1]> (rows)  conv = Conv (x, c)
        flat = Flatten (conv)  wide = Gemm <transB = 1> (flat, g)  y = MatMul (wide, m)
    }"""
    program = tk.compile(model(text, **weights))
    program.save(path)
    sections = ProgramFile(path).sections
    assert sections[b"ONNX"].size < 2000
    restored = {it.shape: it.tolist() for it in tk.load(path).constants()}
    assert all(restored[it.shape] == it.tolist() for it in weights.values())


@pytest.mark.parametrize("mmap", [False, True])
def test_weights_are_aligned_and_mapped_only_on_request(mmap, path):
    source = model("(float[n, 1024] x) => (y) { y = MatMul (x, w) }", w=floats(1024, 1024))
    program = tk.load_program(saved(source, path), mmap=mmap)
    (weight,) = program._compiled.default.compiled.code.executable.weights.values()
    assert weight.ctypes.data % 64 == 0
    with path.open("r+b") as file:
        file.seek(path.read_bytes().index(weight.tobytes()))
        file.write(np.float32(42).tobytes())
    assert (weight.flat[0] == 42) == mmap


def test_debug_data_ties_steps_to_source_lines_unless_stripped(path):
    source = model("(float[n] x) => (y) { y = Relu (x) }")
    trace = 'File "net.py", line 7, in forward\n  File "lib/torch/nn/relu.py", line 9, in forward'
    source.graph.node[0].metadata_props.add(key="pkg.torch.onnx.stack_trace", value=trace)
    (step,) = tk.load_program(saved(source, path)).explain().steps
    assert [(it.name, it.source) for it in step.covers] == [("y", "net.py:7")]
    (step,) = tk.load_program(saved(source, path, strip=True)).explain().steps
    assert step.covers == ()
    assert b"net.py" not in path.read_bytes()


@pytest.mark.parametrize("cpu", ["sapphirerapids", "x86-64", "aarch64"])
def test_a_file_for_another_processor_is_compiled_again(cpu, path):
    saved(LAYER, path, cpu=cpu)
    with warnings.catch_warnings(record=True) as notices:
        warnings.simplefilter("always")
        program = tk.load_program(path)
    assert_is_layer(program)
    is_compiled_again = program.explain().target != str(ProgramFile(path).info.target)
    assert ["another processor" in str(it.message) for it in notices] == [True] * is_compiled_again


def test_a_lesser_processor_never_meets_the_code(path, monkeypatch):
    saved(LAYER, path, cpu="sapphirerapids", precision="bf16")
    monkeypatch.setenv("TENSORKILN_CPU", "x86-64")
    with pytest.warns(tk.Notice, match="another processor"), pytest.warns(tk.Notice, match="bf16"):
        assert_is_layer(tk.load_program(path))


@pytest.mark.parametrize("name", ["0001-onnx.kiln", "0001-graph.kiln"])
def test_the_files_of_every_format_version_open(name):
    with pytest.warns(tk.Notice, match="compiled again"):
        program = tk.load_program(DATA / name)
    x, w = np.float32([[1] * 24, [-1, 2] * 12]), np.arange(24 * 20).reshape(24, 20) % 7 - 3
    outputs = program.run({"x": x, "rounds": 2})
    assert outputs["y"].tolist() == (3 * np.maximum(x @ w, 0)).tolist()


def test_ignored_machine_code_is_not_even_parsed(path):
    junk = Document(b"junk")
    data = rewritten(saved(LAYER, path), CODE=junk, POOL=junk, STEP=junk)
    assert_is_layer(tk.load_program(data, machine_code=False))


def test_an_unknown_section_is_skipped_and_a_missing_one_is_named(path):
    assert_is_layer(tk.load_program(rewritten(saved(LAYER, path), NEWS=Document(b"?"))))
    with pytest.raises(tk.FormatError, match=r"at offset \d+: there is no CODE section"):
        tk.load_program(rewritten(path, CODE=None))


@pytest.mark.parametrize(
    ("tag", "old", "new"),
    [
        ("INFO", b'"features":[', b'"features":[{"dict":[]},'),
        ("NAME", b'"optional":[]', b'"optional":-1'),
        ("GRPH", b'{"dtype":"float32"}', b"null"),
        ("GRPH", b'{"Neg":{}}', b"7"),
    ],
)
def test_a_record_with_a_checksum_but_of_the_wrong_form_is_refused(tag, old, new, path):
    section = ProgramFile(saved(graph_of(lambda x: -x, X), path)).sections[tag.encode()]
    edited = Document(layout.read_document(section).text.replace(old, new))
    with pytest.raises(tk.FormatError, match="malformed"):
        tk.load(rewritten(path, **{tag: edited}))


def test_a_newer_format_is_named(path):
    data = saved(LAYER, path).read_bytes().replace(b"KILN0002", b"KILN0003")
    with pytest.raises(tk.UnsupportedError, match="version 0003 needs a newer tensorkiln"):
        tk.load_program(data)


def test_every_truncation_and_every_changed_byte_is_refused(path):
    data = saved(model("(float[n] x) => (y) { y = Add (x, b) }", b=floats(2)), path).read_bytes()
    flips = np.random.default_rng(0).integers(1, 256, len(data))
    for place, flip in enumerate(flips):
        changed = data[:place] + bytes([data[place] ^ flip]) + data[place + 1 :]
        for damaged in data[:place], changed:
            with pytest.raises(tk.Error, match=r"at offset \d+: \w+"):
                tk.load_program(damaged)


def test_a_stream_that_claims_to_be_huge_is_refused_when_it_ends():
    with pytest.raises(tk.FormatError, match="at offset 16: the file is cut short"):
        tk.load_program(Trickle(b"KILN0001" + struct.pack(">Q", 2**62)))


def test_a_failed_save_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    before = saved(LAYER, path).read_bytes()

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(tk.Error, match="No space left"):
        saved(model("(float[n] x) => (y) { y = Neg (x) }"), path)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def test_saving_over_a_running_programs_file_does_not_disturb_it(path):
    wide = floats(40, 30_000)  # so that the file is mapped
    source = model("(float[n, 40] x) => (y) { y = MatMul (x, w) }", w=wide)
    program = tk.load_program(saved(source, path), mmap=True)
    path.chmod(0o600)
    saved(graph_of(lambda x: -x, X, shapes=[(Symbol("n"), 40)]), path)
    np.testing.assert_allclose(result(program, x=X), X @ wide, atol=1e-4)
    assert path.stat().st_mode & 0o777 == 0o600
    assert run(tk.load_program(path), X[:1])[0].tolist() == (-X[:1]).tolist()


def quantised_layers():
    """Weights that kernels read with another sign, another zero point, and in blocks."""
    w = (np.arange(256 * 96).reshape(256, 96) * 37 % 256).astype(np.uint8)
    text = """(uint8[n, 256] x) => (flipped, shifted, blocks) {
        flipped = MatMulInteger (x, w, , three)
        shifted = MatMulInteger (x, halves, , middle)
        f = Cast <to = 1> (x)
        blocks = com.microsoft.MatMulNBits <K = 256, N = 96, bits = 4, block_size = 32> (f, b, s)
    }"""
    weights = {"w": w, "halves": w // 2, "b": w[:128].reshape(96, 8, 16) ^ 5}
    constants = {"three": np.uint8(3), "middle": np.uint8(64), "s": np.ones((96, 8), np.float32)}
    source = model(text, **weights, **constants)
    source.opset_import.add(domain="com.microsoft", version=1)
    return source, weights


def assert_are_quantised_layers(program):
    _, weights = quantised_layers()
    x, (w, halves, b) = (
        np.arange(512).reshape(2, 256) % 11,
        (it.astype(int) for it in weights.values()),
    )
    nibbles = np.stack([b & 15, b >> 4], -1).reshape(96, 256)
    expected = [x @ (w - 3), x @ (halves - 64), x @ (nibbles - 8).T]
    for got, wanted in zip(program.run({"x": x.astype(np.uint8)}).values(), expected, strict=True):
        assert got.tolist() == wanted.tolist()


def test_quantised_weights_are_stored_once_and_narrow(path):
    source, weights = quantised_layers()
    sections = ProgramFile(saved(source, path)).sections
    sizes = {tag: it.body.end - it.body.offset for tag, it in sections.items()}
    assert sizes[b"WGTS"] < 1.4 * sum(it.nbytes for it in weights.values())
    assert sizes[b"ONNX"] < 6000
    for machine_code in True, False:
        assert_are_quantised_layers(tk.load_program(path, machine_code=machine_code))


def test_the_quantised_file_of_version_0002_opens():
    assert_are_quantised_layers(tk.load_program(DATA / "0002-quantised.kiln", machine_code=False))

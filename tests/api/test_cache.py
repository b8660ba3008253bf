import os
import stat
import subprocess
import sys

import numpy as np
import onnx
import pytest
from native import graph_of, run
from onnx_models import floats, model, result

import tensorkiln as tk
from tensorkiln.backends.cpu.target import chosen_target
from tensorkiln.driver import cache
from tensorkiln.formats.output_files import Draft

X = floats(2, 40)


def layer(weights):
    return model("(float[n, 40] x) => (y) { y = MatMul (x, w) }", w=weights)


def compiles(source, weights=None, **options):
    """Whether the compiler ran. The result is checked either way."""
    activities = []
    program = tk.compile(source, progress=lambda it, *_: activities.append(it), **options)
    if weights is not None:
        np.testing.assert_allclose(result(program, x=X), X @ weights, atol=1e-5)
    return "making machine code" in activities


@pytest.fixture
def weights():
    return floats(40, 24)


@pytest.fixture
def path(tmp_path, weights):
    onnx.save(layer(weights), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def test_a_model_is_known_by_its_content(path, weights):
    assert compiles(path, weights)
    assert not compiles(path.read_bytes(), weights, threads=1, seed=5)
    status = path.stat()
    onnx.save(layer(-weights), path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert compiles(path, -weights)


def test_files_of_weights_are_part_of_the_content(path, weights):
    onnx.save(layer(weights), path, save_as_external_data=True, location="weights")
    assert [compiles(path, weights) for _ in range(2)] == [True, False]
    path.with_name("weights").write_bytes((-weights).tobytes())
    assert [compiles(path, -weights) for _ in range(2)] == [True, False]
    path.with_name("weights").unlink()
    with pytest.raises(tk.FormatError, match="'weights', is missing"):
        tk.compile(path)


def test_large_weights_that_stay_mapped_are_not_copied_in(path, cache_folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_MAPPED_BYTES", 2**20)
    source = model("(int64[n] i) => (y) { y = Gather (table, i) }", table=floats(1000, 300))
    onnx.save(source, path, save_as_external_data=True, location="weights")
    assert compiles(path, mmap=True)
    assert not cache_folder.exists()
    assert [compiles(path) for _ in range(2)] == [True, False]


def test_the_options_the_target_and_the_compiler_are_in_the_key(path, monkeypatch):
    for options in {}, {"shapes": {"x": (2, 40)}}, {"cpu": "cooperlake"}, {"cpu": "aarch64"}:
        assert [compiles(path, **options) for _ in range(2)] == [True, False]
    assert compiles(path, cpu="cooperlake", precision="bf16")
    monkeypatch.setattr("tensorkiln.driver.fingerprint._hash_of_sources", lambda _: "another")
    assert compiles(path)


def test_a_process_whose_source_changed_shares_no_entry(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("tensorkiln.version.IMPORTED_AT", 0.0)
        assert compiles(path)
    assert compiles(path)


def test_a_graph_is_known_by_its_content():
    def scaled(factor):
        return graph_of(lambda x: x * factor, X)

    assert [compiles(scaled(factor)) for factor in (2.0, 3.0, 2.0)] == [True, True, False]
    assert run(tk.compile(scaled(3.0)), X)[0].tolist() == (X * 3).tolist()


def test_a_program_from_the_cache_can_specialise_and_be_saved(tmp_path):
    source = model("(float[n] a, float[n] b) => (y) { y = Concat <axis = 0> (a, b) }")
    tk.compile(source)
    tk.compile(source).save(tmp_path / "model.kiln")
    for program in tk.compile(source), tk.load_program(tmp_path / "model.kiln"):
        assert result(program, a=[1.0], b=[2.0, 3.0]).tolist() == [1, 2, 3]


@pytest.mark.parametrize("options", [{"cache": False}, {"engine": tk.Engine()}])
def test_some_compiles_leave_the_cache_alone(options, path, cache_folder):
    assert compiles(path, **options)
    assert not cache_folder.exists()


@pytest.mark.parametrize(
    "damage", [lambda it: it[:-1], lambda it: it[:-99] + bytes(99), bytes.lower, lambda it: b""]
)
def test_a_damaged_entry_is_replaced(damage, path, weights, cache_folder):
    tk.compile(path)
    (entry,) = cache_folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compiles(path, weights) for _ in range(2)] == [True, False]


def test_an_entry_under_the_wrong_name_is_not_used(path, weights, cache_folder):
    tk.compile(path)
    (entry,) = cache_folder.iterdir()
    tk.compile(layer(-weights))
    (other,) = set(cache_folder.iterdir()) - {entry}
    other.replace(entry)
    assert compiles(path, weights)


def test_a_folder_that_cannot_be_made_costs_only_time(path, weights, monkeypatch):
    monkeypatch.setenv("TENSORKILN_CACHE", str(path / "cache"))
    assert [compiles(path, weights) for _ in range(2)] == [True, True]


def test_the_entries_used_last_stay_within_the_limit(cache_folder, monkeypatch):
    monkeypatch.setenv("TENSORKILN_CACHE_MIB", "1")
    first, second, third = (layer(floats(40, 2560, seed=seed)) for seed in range(3))
    used = [first, second, first, third, first, second, layer(floats(40, 8000)), second]
    assert [compiles(it) for it in used] == [True, True, False, True, False, True, True, False]
    assert sum(it.stat().st_size for it in cache_folder.iterdir()) <= 2**20


def test_trimming_takes_abandoned_drafts_but_not_other_files(path, cache_folder):
    tk.compile(path)
    with Draft(cache_folder, 0o600, named=True) as in_use:
        for name in f".tensorkiln-{'0' * 16}.draft", "mine.kiln":
            (cache_folder / name).touch()
        cache.trim(0)
        assert sorted(os.listdir(cache_folder)) == [in_use.path.name, "mine.kiln"]


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("umask", [0, 0o277])
def test_entries_and_folders_are_private_whatever_the_umask(umask, path, cache_folder, monkeypatch):
    monkeypatch.setenv("TENSORKILN_CACHE", str(cache_folder / "deeper"))
    before = os.umask(umask)
    try:
        tk.compile(path)
    finally:
        os.umask(before)
    made = [cache_folder, *sorted(cache_folder.rglob("*"))]
    assert list(map(mode_of, made)) == [0o700, 0o700, 0o600]


def test_readable_entries_are_made_private_and_writable_ones_go(path, cache_folder):
    cache_folder.mkdir(0o755)
    readable, writable = (cache_folder / f"{digit * 32}.kiln" for digit in "01")
    for entry, mode in (readable, 0o644), (writable, 0o664):
        entry.write_text("of an earlier build")
        entry.chmod(mode)
    tk.compile(path)
    assert [mode_of(it) for it in cache_folder.iterdir()] == [0o600] * 2
    assert (readable.exists(), writable.exists()) == (True, False)


@pytest.mark.parametrize("doubt", ["writable", "foreign", "link", "pipe"])
def test_an_entry_that_another_user_could_have_written_is_not_run(
    doubt, path, weights, cache_folder
):
    tk.compile(path)
    (entry,) = cache_folder.iterdir()
    content, elsewhere = entry.read_bytes(), path.with_name("elsewhere")
    if doubt == "writable":
        entry.chmod(0o602)
    elif doubt == "foreign":
        if os.geteuid():
            pytest.skip("only root can give a file away")
        os.chown(entry, 12345, -1)
    else:
        entry.rename(elsewhere)
        entry.symlink_to(elsewhere) if doubt == "link" else os.mkfifo(entry)
    assert [compiles(path, weights) for _ in range(2)] == [True, False]
    assert stat.S_ISREG(entry.lstat().st_mode)
    assert not elsewhere.exists() or elsewhere.read_bytes() == content


def with_damaged_model(source, cache_folder):
    """A program that starts while the model in its entry is damaged."""
    tk.compile(source)
    (entry,) = cache_folder.iterdir()
    head, _, tail = entry.read_bytes().rpartition(b"MatMul")
    entry.write_bytes(head + b"MatMux" + tail)
    return tk.compile(source)


@pytest.mark.parametrize("columns", [24, 30_000])
@pytest.mark.parametrize("form", ["file", "external", "store", "bytes", "graph"])
def test_damage_to_an_entrys_model_costs_only_a_compile(form, columns, path, cache_folder):
    weights, store = floats(40, columns), path.with_suffix(".sqlite3")
    onnx.save(layer(weights), path, save_as_external_data=form == "external")
    tk.save(graph := tk.load(path), store)
    source = {"store": store, "bytes": path.read_bytes(), "graph": graph}.get(form, path)
    with_damaged_model(source, cache_folder).save(saved := path.with_suffix(".kiln"))
    program = tk.compile(saved, "reference")
    np.testing.assert_allclose(result(program, x=X), X @ weights, atol=1e-5)
    assert not any(b"MatMux" in entry.read_bytes() for entry in cache_folder.iterdir())


@pytest.mark.parametrize("name", ["model.onnx", "weights"])
def test_a_file_that_has_changed_does_not_replace_a_damaged_model(name, path, cache_folder):
    onnx.save(layer(floats(40, 30_000)), path, save_as_external_data=True, location="weights")
    program, changed = with_damaged_model(path, cache_folder), path.with_name(name)
    changed.write_bytes(changed.read_bytes().replace(b"x", b"z"))
    with pytest.raises(tk.FormatError, match=r"the cache's entry .* ONNX section is damaged"):
        program.save(path.with_suffix(".kiln"))


def test_a_model_that_is_replaced_after_it_was_hashed_gets_no_entry(path, weights, monkeypatch):
    def miss(entry):
        onnx.save(layer(-weights), path)

    with monkeypatch.context() as patch:
        patch.setattr(cache.Entry, "read", miss)
        patch.setattr("tensorkiln.formats.input_files.stamp_of", lambda status: ())
        with pytest.raises(tk.FormatError, match="changed while it was being read"):
            tk.compile(path)
    assert compiles(layer(weights), weights)


def test_bf16_weights_are_mapped_without_their_slow_import(path):
    if "avx512bf16" not in chosen_target().features:
        pytest.skip("this processor lacks bf16")
    tk.compile(path, precision="bf16")
    script = "import sys, tensorkiln as tk; tk.compile(sys.argv[1], precision='bf16');"
    printed = subprocess.check_output([sys.executable, "-c", f"{script} print(*sys.modules)", path])
    assert b"ml_dtypes" not in printed


def test_processes_fill_it_at_once_and_then_start_without_the_compiler(path, weights, cache_folder):
    script = (
        "import sys, tensorkiln as tk; program = tk.compile(sys.argv[1]);"
        "print(program.run({'x': [[1.0] * 40]})['y'][0, 0], *sys.modules)"
    )
    command = [sys.executable, "-c", script, path]
    children = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    printed = [child.communicate()[0] for child in children]
    printed.append(subprocess.check_output(command, text=True))
    for output in printed:
        assert float(output.split()[0]) == pytest.approx(weights[:, 0].sum(), abs=1e-5)
    assert len(list(cache_folder.iterdir())) == 1
    unused = {"google.protobuf", "tensorkiln.operators", "tensorkiln.diagnostics"}
    assert unused.isdisjoint(printed[-1].split())


SPECIALISED = {
    "one name for two sizes": ("(float[n] x, float[n] b) => (y) { y = Add(x, b) }", {"b": [1]}),
    "an axis": ("(float[n] x, int64[1] b) => (y) { y = Unsqueeze(x, b) }", {"b": [1]}),
    "a rank from data": ("(float[n] x) => (y) { i = NonZero(x) y = Squeeze(i) }", {}),
}


@pytest.mark.parametrize("name", SPECIALISED)
def test_variants_start_without_an_import(name, tmp_path):
    text, others = SPECIALISED[name]
    onnx.save(model(text), tmp_path / "m.onnx")
    feeds = {"x": [0, 2], **others}
    expected = result(tk.compile(tmp_path / "m.onnx"), **feeds)
    script = f"""import sys, tensorkiln as tk
print(tk.compile(sys.argv[1]).run({feeds})["y"].tolist(), *sys.modules, sep="|")"""
    command = [sys.executable, "-c", script, tmp_path / "m.onnx"]
    printed, *modules = subprocess.check_output(command, text=True).strip().split("|")
    assert printed == str(expected.tolist())
    assert {"onnx", "tensorkiln.operators"}.isdisjoint(modules)


def test_a_variant_is_known_by_its_external_weights_too(tmp_path):
    text = "(float[] x) => (y) { y = MatMul (x, w) }"
    for seed in 0, 1, 0:
        (tmp_path / "w").unlink(missing_ok=True)
        source = model(text, w=floats(40, 24, seed=seed))
        onnx.save(source, tmp_path / "m.onnx", save_as_external_data=True, location="w")
        source = onnx.load(tmp_path / "m.onnx", load_external_data=False)
        source.graph.input[0].type.tensor_type.ClearField("shape")
        onnx.save(source, tmp_path / "m.onnx")
        compiles(tmp_path / "m.onnx", floats(40, 24, seed=seed))

import numpy as np
import pytest
from nnc_files import CASES, edited, golden, golden_arrays, ints, sql
from onnx_models import floats

import tensorkiln as tk

CHECKPOINT = golden("checkpoint")
HUGE = np.broadcast_to(np.float32(1), (2**18, 2**18))


def assert_identical(got, expected):
    assert list(got) == list(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(got[name], array, strict=True)


def test_ccvs_tensors_are_read_exactly():
    expected = golden_arrays("checkpoint", "out")
    ordered = {name: expected[name] for name in CASES["checkpoint"]["outputs"]}
    assert_identical(tk.load_checkpoint(CHECKPOINT), ordered)
    assert_identical(
        tk.load_checkpoint(CHECKPOINT.read_bytes(), ["half"]), {"half": ordered["half"]}
    )


def test_plain_tensors_are_written_as_ccv_writes_them(tmp_path):
    tk.save_checkpoint(tk.load_checkpoint(CHECKPOINT), tmp_path / "new")
    query = "SELECT name, datatype, dim, data FROM tensors WHERE name NOT GLOB 'pal*'"
    assert sql(tmp_path / "new", query) == sql(CHECKPOINT, query)


def test_arrays_of_any_form_come_back(tmp_path):
    arrays = {"": floats(300, 400).T, "scalar": np.int64(7), "x" * 99: floats(3).astype(">f8")}
    tk.save_checkpoint(arrays, tmp_path / "new")
    native = {name: x.astype(x.dtype.name) for name, x in arrays.items()}
    assert_identical(tk.load_checkpoint(tmp_path / "new"), native)


@pytest.mark.parametrize("bits", range(4, 9))
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_palettes_are_exact_for_few_values_and_close_for_many(tmp_path, bits, dtype):
    many = floats(3, 3001).astype(dtype)
    arrays = {"few": np.resize(many[0, : 2**bits], 9001), "many": many, "small": many[0, :5]}
    tk.save_checkpoint(arrays, tmp_path / "new", palette_bits=bits)
    got = tk.load_checkpoint(tmp_path / "new")
    assert 0 < np.std(got.pop("many") - arrays.pop("many"), dtype=float) < 4 / 2**bits
    assert_identical(got, arrays)
    widths = sql(tmp_path / "new", "SELECT datatype >> 8 & 15 AS bits FROM tensors")
    assert [row["bits"] for row in widths] == [bits, bits, 0]


def test_damage_is_found_but_ccv_may_replace_a_tensor(tmp_path):
    tk.save_checkpoint({"w": floats(2)}, path := tmp_path / "new")
    sql(path, "UPDATE tensors SET data = zeroblob(8)")
    with pytest.raises(tk.FormatError, match="row 'w': it is damaged"):
        tk.load_checkpoint(path)
    sql(path, "REPLACE INTO tensors VALUES ('w', 1, 2, 16384, ?, zeroblob(4))", ints(1))
    assert tk.load_checkpoint(path)["w"].tolist() == [0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("data = substr(data, 2) WHERE name = 'half'", "'half': its data is cut short"),
        ("data = substr(data, 2) WHERE name = 'pal5_f16'", "'pal5_f16': its data is cut short"),
        ("data = NULL WHERE name = 'half'", "'half': its data is cut short"),
        ("data = zeroblob(64) WHERE name = 'half'", "takes 14 bytes, but 64"),
        ("datatype = datatype & 4294967295 WHERE name = 'pal4_f32'", "does not describe a palette"),
        ("datatype = 'wide' WHERE name = 'half'", "'half'"),
        ("type = type | 1 << 40 WHERE name = 'half'", "an application's own encoding"),
    ],
)
def test_bad_rows_are_refused(tmp_path, change, message):
    path = edited(CHECKPOINT, tmp_path, f"UPDATE tensors SET {change}")
    with pytest.raises(tk.Error, match=message):
        tk.load_checkpoint(path)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda path: tk.load_checkpoint(golden("mlp")), "table tensors is missing"),
        (lambda path: tk.load_checkpoint(__file__), "not an SQLite database"),
        (lambda path: tk.load_checkpoint(CHECKPOINT, ["w"]), "no tensor 'w'"),
        (lambda path: tk.save_checkpoint({"w": [True]}, path), "'w': NNC has no bool"),
        (lambda path: tk.save_checkpoint({"w": floats(0)}, path), "no axis of size 0"),
        (lambda path: tk.save_checkpoint({"w": [[1], []]}, path), "not an array"),
        (lambda path: tk.save_checkpoint({"w": HUGE}, path, palette_bits=4), "limit of 1 GB"),
        (lambda path: tk.save_checkpoint([floats(1)], path), "dict of arrays"),
        (lambda path: tk.save_checkpoint({}, path, palette_bits=3), "from 4 to 8"),
    ],
)
def test_bad_arguments_are_refused(tmp_path, call, message):
    with pytest.raises(tk.Error, match=message):
        call(tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_a_rank_past_12_is_a_limit(tmp_path):
    tk.save_checkpoint({"w": np.ones((1,) * 12)}, path := tmp_path / "c.sqlite3")
    with pytest.raises(tk.LimitError, match="tensor 'w': NNC has no rank 13"):
        tk.save_checkpoint({"w": np.ones((1,) * 13)}, path)
    assert tk.load_checkpoint(path)["w"].ndim == 12

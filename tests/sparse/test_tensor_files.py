import gzip
import pickle
import sys
import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from splatt_cases import (
    CASES,
    DAMAGED,
    FOLDER,
    contents,
    golden,
    load_as_splatt,
    random_tensor,
    write_damaged,
)

import tensorkiln as tk
from tensorkiln.runtime.storage import is_mapped


@pytest.mark.parametrize("suffix", [".bin", ".tns"])
@pytest.mark.parametrize("name", CASES)
def test_entries_are_splatts_and_are_saved_as_splatt_saves_them(name, suffix, tmp_path):
    tensor, expected = load_as_splatt(FOLDER / f"{name}{suffix}"), golden(name)
    assert contents(tensor) == (tuple(expected["dims"]), expected["indices"], expected["values"])
    tk.sparse.save(tensor, tmp_path / "saved.bin")
    assert (tmp_path / "saved.bin").read_bytes() == (FOLDER / f"{name}.bin").read_bytes()


def test_pyttbs_header_gives_the_shape():
    tensor, plain = (tk.sparse.load(FOLDER / f"{it}.tns") for it in ("pyttb_header", "m3_i4_v4"))
    assert contents(tensor) == ((17, 10, 33), *contents(plain)[1:])


AWKWARD = [0.1, -0.0, 1e-320, 1.7e308, np.inf, np.nan, np.float32(0.1)]


@pytest.mark.parametrize(
    "tensor",
    [
        tk.sparse.SparseTensor([range(7), [2**62] * 7], AWKWARD),
        tk.sparse.SparseTensor([[3], [2**32 - 2]], np.float32([0.1]), (9, 2**32 - 1)),
        tk.sparse.SparseTensor([[], []], [], (4, 0)),
        random_tensor([3] * 8, 20),
    ],
)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("t.bin", {}),
        ("t.bin", {"index_width": 8, "value_width": 8}),
        ("t.tns", {}),
        ("t.tns", {"header": True}),
        ("t.tns.gz", {}),
    ],
)
def test_saving_loses_nothing(tensor, name, options, tmp_path):
    tk.sparse.save(tensor, tmp_path / name, **options)
    assert repr(contents(tk.sparse.load(tmp_path / name))) == repr(contents(tensor))


def test_saved_text_has_nothing_that_splatt_would_misread(tmp_path):
    tk.sparse.save(tk.sparse.SparseTensor([[0], [1]], [2.5], (5, 2)), tmp_path / "t.tns.gz")
    text = gzip.decompress((tmp_path / "t.tns.gz").read_bytes())
    assert text == b"# tensorkiln shape: 5 2\n1 2 2.5\n"


@pytest.mark.parametrize("index_width", [4, 8])
@pytest.mark.parametrize("value_width", [4, 8])
def test_a_large_binary_file_is_mapped_on_request_and_may_be_saved_over(
    index_width, value_width, tmp_path
):
    path, original = tmp_path / "t.bin", random_tensor((50, 60), 20_000)
    tk.sparse.save(original, path, index_width=index_width, value_width=value_width)
    tensor = tk.sparse.load(path, mmap=True)
    assert is_mapped(tensor.indices)
    assert is_mapped(tensor.values)
    assert (tensor.indices.itemsize, tensor.values.itemsize) == (index_width, value_width)
    tk.sparse.save(tensor, path)
    np.testing.assert_array_equal(tensor.indices, original.indices)
    np.testing.assert_allclose(tk.sparse.load(path).values, original.values, rtol=1e-7)


def test_a_tensor_outlasts_its_file(tmp_path):
    path, original = tmp_path / "t.bin", random_tensor((50, 60), 20_000)
    tk.sparse.save(original, path)
    tensor = tk.sparse.load(path)
    path.write_bytes(bytes(path.stat().st_size))
    assert contents(tensor) == contents(original)


@pytest.mark.parametrize("name", ["m4_i8_v4.bin", "m4_i8_v4.tns"])
def test_nothing_is_allocated_by_a_modes_size(name):
    tk.sparse.load(FOLDER / name)
    tracemalloc.start()
    try:
        assert tk.sparse.load(FOLDER / name).shape[2] == 2**32
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", DAMAGED)
def test_a_damaged_file_is_refused_by_name(name, tmp_path):
    write_damaged(tmp_path)
    with pytest.raises(tk.Error, match=f"{name}.*{DAMAGED[name][1]}|{DAMAGED[name][1]}.*{name}"):
        tk.sparse.load(tmp_path / name)


def test_content_tells_binary_from_text_where_the_name_does_not():
    for name in ("m3_i4_v8.bin", "m3_i4_v8.tns"):
        assert tk.sparse.load((FOLDER / name).read_bytes()).shape == (40, 25, 12)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("t.bin", {"index_width": 4}, "too narrow"),
        ("t.bin", {"value_width": 2}, "must be 4 or 8"),
        ("t.bin", {"header": True}, "is for text"),
        ("t.tns", {"index_width": 8}, "are for .bin files"),
        ("t.bin.gz", {}, "only text is gzipped"),
        ("absent/t.bin", {}, "cannot write"),
    ],
)
def test_what_cannot_be_saved_leaves_no_file(name, options, message, tmp_path):
    with pytest.raises(tk.OptionError, match=message):
        tk.sparse.save(tk.sparse.load(FOLDER / "m3_i8_v4.bin"), tmp_path / name, **options)
    assert not list(tmp_path.iterdir())


def test_narrow_values_may_be_rounded_but_may_not_overflow(tmp_path):
    path = tmp_path / "t.bin"
    tk.sparse.save(tk.sparse.SparseTensor([[0, 1]], [0.1, np.inf]), path, value_width=np.int64(4))
    with pytest.raises(tk.OptionError, match="would become infinite"):
        tk.sparse.save(tk.sparse.SparseTensor([[0]], [1e39]), path, value_width=4)
    assert tk.sparse.load(path).values.tolist() == [np.float32(0.1), np.inf]


@pytest.mark.parametrize(
    ("indices", "values", "shape", "message"),
    [
        ([[0, 1]], [1], None, "shapes"),
        ([[0, 1], [0]], [1, 2], None, "do not make arrays"),
        ([[0.5]], [1], None, "must be integers"),
        ([[0]], [1j], None, "real numbers"),
        ([[0, -1]], [1, 2], None, "entry 1 has index -1"),
        (np.uint64([[2**64 - 1]]), [1], [9], "entry 0 has index"),
        ([[0], [3]], [1], (1, 3), "index 3 in mode 1"),
        ([[0], [3]], [1], (4,), "2 whole numbers"),
        ([[0, 1]], np.ma.masked_greater([1.0, 999], 9), None, "lose its mask"),
        ([[0]] * 9, [1], None, "modes, not 9"),
    ],
)
def test_a_tensor_validates_its_arguments(indices, values, shape, message):
    with pytest.raises(tk.Error, match=message):
        tk.sparse.SparseTensor(indices, values, shape)


@pytest.mark.parametrize(
    "of_size",
    [
        lambda size: tk.sparse.SparseTensor([[0]], [1], [size]),
        lambda size: tk.sparse.SparseTensor(np.uint64([[size - 1]]), [1]),
        lambda size: tk.sparse.load(b"%d 1.5\n" % size, base=1),
        lambda size: tk.sparse.load(b"0 1.5\n%d 1.5\n" % (size - 1)),
        lambda size: tk.sparse.load(b"sptensor\n1\n%d\n1\n1 1.5\n" % size),
    ],
)
def test_a_modes_size_has_a_limit(of_size):
    assert of_size(2**63 - 1).shape == (2**63 - 1,)
    with pytest.raises(tk.LimitError, match=f"size of {2**63} is beyond"):
        of_size(2**63)


def test_a_tensor_is_immutable_and_can_be_pickled():
    values = np.ones(2)
    tensor = tk.sparse.SparseTensor([[0, 1]], values)
    values[0] = 5
    for copy in (tensor, pickle.loads(pickle.dumps(tensor))):
        assert contents(copy) == ((2,), [[0, 1]], [1, 1])
        assert not copy.values.flags.writeable
        assert not copy.indices.flags.writeable


@pytest.mark.parametrize("kind", ["coo_array", "csr_array", "csc_matrix", "dok_array"])
def test_scipys_formats_round_trip(kind):
    dense = np.array([[0, 2, 0], [3, 0, 0], [0, 0, 0]])
    tensor = tk.sparse.from_scipy(getattr(scipy.sparse, kind)(dense))
    assert (tensor.shape, tensor.nnz) == ((3, 3), 2)
    np.testing.assert_array_equal(tensor.to_scipy().toarray(), dense)


def test_scipy_takes_more_modes_than_two_and_is_not_required(monkeypatch):
    tensor = tk.sparse.load(FOLDER / "duplicates.bin")
    assert contents(tk.sparse.from_scipy(tensor.to_scipy())) == contents(tensor)
    monkeypatch.setitem(sys.modules, "scipy.sparse", None)
    with pytest.raises(tk.UnsupportedError, match="pip install scipy"):
        tensor.to_scipy()

import gzip
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from splatt_cases import FOLDER, contents

import tensorkiln as tk
from tensorkiln.formats.sparse import text

CLEAN = "1 2 3 4.5\n2 1 1 -1e-3\n2 2 2 7\n"
EXPECTED = ((2, 2, 3), [[0, 1, 1], [1, 0, 1], [2, 0, 1]], [4.5, -0.001, 7])
COMMAS = CLEAN.replace(" ", ",")


def saved_by_numpy():
    np.savetxt(file := io.StringIO(), np.loadtxt(io.StringIO(CLEAN)), header="i j k value")
    return file.getvalue()


SPELLINGS = {
    "crlf": CLEAN.replace("\n", "\r\n\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "byte-order mark": "\ufeff" + CLEAN,
    "tabs": CLEAN.replace(" ", "\t"),
    "no-break spaces": CLEAN.replace(" ", "\xa0"),
    "commas": COMMAS,
    "commas and blanks": CLEAN.replace(" ", " , ").replace("\n", "\n  \n"),
    "semicolons": CLEAN.replace(" ", ";"),
    "quotes": '"' + COMMAS.replace(",", '","').replace("\n", '"\n"')[:-1],
    "trailing blanks": CLEAN.replace("\n", " \n"),
    "trailing commas and empty rows": COMMAS.replace("\n", ",\n,,,,\n"),
    "comments": "  # 1 2 3\n" + CLEAN.replace("\n", ' # a "remark, 0\n\t#\n'),
    "matlab's comments": "% ratings\n" + CLEAN.replace("\n", "\n % 1 2 3\n"),
    "no last newline": CLEAN.strip(),
    "names": "i j k value\n" + CLEAN,
    "numbered names": "\ufeffmode 1,mode 2,mode 3,count\r\n" + COMMAS,
    "names with blanks": "user id\titem id\tday\tstars\n" + CLEAN,
    "quoted names": '"user","item","day","info"\n' + COMMAS,
    "quoted names with blanks": '"user id" "item, new" "day" "stars"\n' + CLEAN,
    "numpy": saved_by_numpy(),
    "pyttb": "sptensor\r\n3\r\n2 2 3 \r\n3\r\n" + CLEAN,
}


@pytest.fixture(params=[7, text.BLOCK_BYTES], ids=["small blocks", "one block"])
def load(request, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_BYTES", request.param)
    return lambda content, **options: tk.sparse.load(content.encode(), **options)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_text_as_people_save_it_reads_like_a_clean_file(spelling, load):
    assert contents(load(SPELLINGS[spelling])) == EXPECTED


def test_gzip_and_a_comment_in_another_encoding():
    content = gzip.compress(f"# Größe\n{CLEAN}".encode("latin-1"))
    assert contents(tk.sparse.load(content)) == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "it has no entries"),
        ("# nothing\n\n", "it has no entries"),
        (CLEAN + "\n# c\n1 2 3\n", "line 6: .*4 columns, and this has 3"),
        (CLEAN.replace("\n", "\r") + "1 2 3 4 5", "line 4: .*4 columns, and this has 5"),
        (CLEAN + "1 2.5 3 4\n", "line 4: the index in mode 1"),
        (CLEAN + "1 2 1e17 4\n", "line 4: the index in mode 2"),
        (CLEAN + f"1 2 {2**64} 4\n", "line 4: .* beyond the limit"),
        (CLEAN + "1 -2 3 4\n", "line 4: index -2 is less than 0"),
        (CLEAN + "1 2 3 n/a\n", "line 4: the value is not a number"),
        (CLEAN + "i j k value\n", "line 4: the index in mode 0"),
        (COMMAS + "1,,3,4\n", "line 4: the index in mode 1"),
        ("i,j,k,value\n1,2,3,about 4\n", "line 2: the value is not a number"),
        ("1,200 2 3 4\n", "line 1: the value is not a number"),
        ("1 2 3 4,5\n", "line 1: .*decimal point"),
        ("1;2;3;4,5\n", "line 1: .*decimal point"),
        ("l 2 3 4.5\n" + CLEAN, "line 1: the index in mode 0"),
        ("1 2 3 x\n" + CLEAN, "line 1: the value"),
        ("Ratings\ni j k value\n" + CLEAN, "line 1: .*must start with #"),
        (",i,j,value\n" + COMMAS, "line 1: the first column has no name"),
        ('"i" "j" "x"\n' + CLEAN, "line 2: line 1 names 3 columns, and this has 4"),
        ("h,i,j,k,value\n" + COMMAS.replace("\n", ",\n"), "line 2: line 1 names 5 columns"),
        ("i,j,k,value\n1,2,3,#N/A\n", "line 2: line 1 names 4 columns, and this has 3"),
        ('1,2,3,"1,234.5"\n', "line 1: .*no commas"),
        ('"1,200",2,3,4\n', "line 1: the index in mode 0"),
        (CLEAN + "1 2 3 5%\n", "line 4: the value is not a number"),
        ("# tensorkiln shape:\n" + CLEAN, "line 1: "),
        ("value i j k\n" + CLEAN, "line 1: the values must be the last column"),
        ("3\n2 2 3\n" + CLEAN, "line 1: an entry is indices and a value"),
        ("1 " * 10, "line 1: .*modes, not 9"),
        ("%%MatrixMarket matrix coordinate real general\n2 2 1\n1 1 5\n", "line 1: .*mmread"),
        ("sptensor\n3\n", "line 1: .*must follow"),
        ("sptensor\n2\n2 2 3\n3\n" + CLEAN, "line 2: "),
        ("sptensor\n3\n2 2 x\n3\n" + CLEAN, "line 3: "),
        ("sptensor\n3\n2 2 2\n3\n" + CLEAN, "line 5: index 3 is beyond the size of mode 2"),
        ("sptensor\n1\n2\n1\n0 1.5\n", "line 5: .*say base=0"),
        ("\0".join(CLEAN), "line 1: this is not text in UTF-8"),
    ],
)
def test_other_text_is_refused_with_its_line(content, message, load):
    with pytest.raises(tk.Error, match=message):
        load(content)


@pytest.mark.parametrize(
    ("content", "indices"),
    [
        ("0 1 0 1.5\n2 3 1 2.5\n", [[0, 2], [1, 3], [0, 1]]),
        ("1 1 1 1.5\n2 3 0 2.5\n", [[1, 2], [1, 3], [1, 0]]),
        ("1 2 1 0\n2 3 2 0\n", [[0, 1], [1, 2], [0, 1]]),
    ],
)
def test_one_base_holds_for_a_whole_file(content, indices, load, tmp_path):
    tensor = load(content)
    assert tensor.indices.tolist() == indices
    tk.sparse.save(tensor, tmp_path / "t.tns")
    assert contents(tk.sparse.load(tmp_path / "t.tns")) == contents(tensor)


def test_a_base_may_be_given_or_be_left_to_each_mode():
    path = FOLDER / "mixed_base.tns"
    assert tk.sparse.load(path, base="per-mode").shape == (3, 4, 6)
    assert tk.sparse.load(path, base=0).shape == (3, 5, 7)
    with pytest.raises(tk.FormatError, match="line 1: index 0 is less than 1"):
        tk.sparse.load(path, base=1)
    with pytest.raises(tk.OptionError, match="base must be"):
        tk.sparse.load(path, base=2)


@given(
    st.text('0123456789 \t\r\n,;."#%e-x\0\x0c', max_size=30), st.sampled_from(["", CLEAN, COMMAS])
)
def test_any_text_gives_a_valid_tensor_or_an_error(noise, start):
    try:
        tensor = tk.sparse.load((start + noise).encode())
    except tk.Error:
        return
    assert contents(tk.sparse.SparseTensor(tensor.indices, tensor.values)) == contents(tensor)

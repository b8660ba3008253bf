"""The files that SPLATT wrote, what it made of them, and a plain MTTKRP to hold ours against."""

import gzip
import json
import struct
from pathlib import Path

import numpy as np

import tensorkiln as tk

FOLDER = Path(__file__).parent / "data" / "splatt"
CASES = sorted(path.stem for path in FOLDER.glob("*.bin"))
MATH_CASES = [name for name in CASES if (FOLDER / f"{name}.math.json").exists()]
CPD_CASES = [name for name in MATH_CASES if name != "duplicates"]


def golden(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


def mathematics(name):
    case = json.loads((FOLDER / f"{name}.math.json").read_text())
    return case | {"factors": [np.array(factor) for factor in case["factors"]]}


def load_as_splatt(path, comm=None):
    return tk.sparse.load(path, comm, base="per-mode")


def contents(tensor):
    return tensor.shape, tensor.indices.tolist(), tensor.values.tolist()


def random_tensor(shape, nnz, seed=0):
    """Low indices are the more frequent, so there are duplicates, long rows and empty ones."""
    rng = np.random.default_rng(seed)
    indices = [(rng.random(nnz) ** 3 * size).astype(int) for size in shape]
    return tk.sparse.SparseTensor(indices, rng.normal(size=nnz), shape)


def random_factors(shape, rank, dtype=np.float64):
    rng = np.random.default_rng(1)
    return [rng.normal(size=(size, rank)).astype(dtype) for size in shape]


def plain_mttkrp(tensor, factors, mode):
    products = tensor.values[:, None] * np.ones(factors[mode].shape[1])
    for other, factor in enumerate(factors):
        if other != mode:
            products *= factor[tensor.indices[other]]
    result = np.zeros(factors[mode].shape)
    np.add.at(result, tensor.indices[mode], products)
    return result


def _patched(content, offset, format, value):
    patched = bytearray(content)
    struct.pack_into(format, patched, offset, value)
    return bytes(patched)


_NARROW, _WIDE = ((FOLDER / f"{name}.bin").read_bytes() for name in ("m3_i4_v4", "m3_i8_v8"))
_LINES = (FOLDER / "m3_i4_v4.tns").read_bytes().splitlines(keepends=True)

# By file name: its content, and what the error says.
DAMAGED = {
    "empty.bin": (b"", "end inside the header"),
    "header.bin": (_NARROW[:30], "end inside the header"),
    "short.bin": (_NARROW[:-1], "cut short"),
    "long.bin": (_NARROW + b"\0", "too long"),
    "kind.bin": (_patched(_NARROW, 0, "<i", 1), "kind is 1"),
    "index_width.bin": (_patched(_NARROW, 4, "<Q", 16), "index width is 16"),
    "value_width.bin": (_patched(_NARROW, 12, "<Q", 2), "value width is 2"),
    "no_modes.bin": (_patched(_NARROW, 20, "<I", 0), "modes, not 0"),
    "modes.bin": (_patched(_NARROW, 20, "<I", 9), "modes, not 9"),
    "nnz.bin": (_patched(_WIDE, 52, "<Q", 2**63), "cut short"),
    "size.bin": (_patched(_WIDE, 28, "<Q", 2**63), "beyond the limit"),
    "index.bin": (_patched(_NARROW, 40 + 4 * 273, "<I", 9), "entry 70 has index 9 in mode 1"),
    "huge_index.bin": (_patched(_WIDE, 60, "<Q", 2**64 - 1), "entry 0 has index"),
    "two_indices.bin": (
        _patched(_patched(_NARROW, 40, "<I", 17), 40 + 4 * 202, "<I", 99),
        "entry 0 has index 17",
    ),
    "text.bin": (b"".join(_LINES), "must not end in .bin"),
    "fields.tns": (b"".join([*_LINES[:150], b"1 2 3\n", *_LINES[150:], b"x\n"]), "line 151: "),
    "count.tns": (b"sptensor\n3\n17 9 31\n204\n" + b"".join(_LINES), "declares 204 entries"),
    "short.tns.gz": (gzip.compress(b"".join(_LINES))[:-20], "cannot read"),
    "packed.bin.gz": (gzip.compress(_NARROW), "unpack it first"),
    "missing.bin": (None, "No such file"),
}


def write_damaged(folder):
    for name, (content, _) in DAMAGED.items():
        if content is not None:
            (folder / name).write_bytes(content)

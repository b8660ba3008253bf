import gzip
import tracemalloc
from unittest.mock import patch

import pytest
from ranks import failure_of, on_ranks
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
from tensorkiln.distributed import communicator
from tensorkiln.distributed.partition import owners_of, share_of
from tensorkiln.formats.sparse import reader, text
from tensorkiln.runtime.storage import is_mapped


def seen_by_root_only(path, comm):
    return path if comm.Get_rank() == 0 else path.parent / "elsewhere" / path.name


def load_everything(comm, folder):
    """Pieces are made small, so that these files take several."""
    loaded = {}
    paths = [*(FOLDER / f"{it}{suffix}" for it in CASES for suffix in (".bin", ".tns"))]
    with (
        patch.object(communicator, "MESSAGE_BYTES", 256),
        patch.object(text, "BLOCK_BYTES", 900),
        patch.object(reader, "ENTRIES_STREAMED_AT_ONCE", 60),
    ):
        for path in [*paths, FOLDER / "pyttb_header.tns", *sorted(folder.iterdir())]:
            ways = (path, seen_by_root_only(path, comm))
            loaded[path.name] = [contents(load_as_splatt(way, comm)) for way in ways]
    return loaded


@pytest.mark.parametrize("ranks", [1, 2, 3, 5])
def test_each_rank_gets_what_splatt_gives_it(ranks, tmp_path):
    (tmp_path / "m3_i4_v8.tns.gz").write_bytes(
        gzip.compress((FOLDER / "m3_i4_v8.tns").read_bytes())
    )
    for name in ("one.bin", "one.tns"):
        tk.sparse.save(tk.sparse.SparseTensor([[1], [2]], [3], (7, 8)), tmp_path / name)
    for rank, loaded in enumerate(on_ranks(ranks, load_everything, tmp_path)):
        for name in ("one.bin", "one.tns"):
            entries = ([[1], [2]], [3]) if rank == 0 else ([[], []], [])
            assert loaded.pop(name) == [((7, 8), *entries)] * 2
        assert len(loaded) == 2 * len(CASES) + 2
        for name, shares in loaded.items():
            has_header = name == "pyttb_header.tns"
            case = golden("m3_i4_v4" if has_header else name.partition(".")[0])
            chunk = case["chunks"][str(ranks)][rank]
            part = slice(chunk["start"], chunk["start"] + chunk["count"])
            shape = (17, 10, 33) if has_header else tuple(case["dims"])
            expected = (shape, [row[part] for row in case["indices"]], case["values"][part])
            assert shares == [expected] * 2, name


def test_shares_may_pass_two_to_the_31():
    nnz = 3 * 2**32 + 2
    assert [share_of(rank, 3, nnz) for rank in range(3)] == [
        range(2**33, nnz),
        range(2**32),
        range(2**32, 2**33),
    ]
    assert list(owners_of(range(2**33 - 1, nnz), 3, nnz)) == [
        (2, range(2**33 - 1, 2**33)),
        (0, range(2**33, nnz)),
    ]


def load_damaged(comm, folder):
    with patch.object(text, "BLOCK_BYTES", 300):
        failures = {
            name: [
                failure_of(tk.sparse.load, path, comm)
                for path in (folder / name, seen_by_root_only(folder / name, comm))
            ]
            for name in DAMAGED
        }
    bases = (comm.Get_rank() % 2, comm.Get_rank())
    path = FOLDER / "m3_i4_v4.tns"
    return failures, [failure_of(tk.sparse.load, path, comm, base=base) for base in bases]


def test_a_damaged_file_raises_one_error_on_every_rank(tmp_path):
    write_damaged(tmp_path)
    alone = {name: [failure_of(tk.sparse.load, tmp_path / name)] * 2 for name in DAMAGED}
    assert all(issubclass(failures[0][0], tk.Error) for failures in alone.values())
    for failures, (unequal, invalid) in on_ranks(3, load_damaged, tmp_path):
        assert failures == alone
        assert "base is 0 on rank 0, and 1 on rank 1" in unequal[1]
        assert "from 0 to 1, not 2" in invalid[1]


def save_share(comm, folder):
    share, path = tk.sparse.load(FOLDER / "m3_i4_v4.bin", comm), folder / f"{comm.Get_rank()}.bin"
    with pytest.raises(tk.InputError, match="is only a share"):
        tk.sparse.save(share, path)
    tk.sparse.save(tk.sparse.SparseTensor(share.indices, share.values, share.shape), path)
    return tk.sparse.load(path).nnz


def load_indices(comm, path):
    return tk.sparse.load(path, comm).indices.tolist()


def test_a_0_in_one_ranks_share_sets_the_base_for_all(tmp_path):
    (tmp_path / "t.tns").write_text("1 1 1.5\n2 2 1.5\n3 3 1.5\n4 0 1.5\n")
    assert on_ranks(2, load_indices, tmp_path / "t.tns") == [[[3, 4], [3, 0]], [[1, 2], [1, 2]]]


def test_a_share_is_not_saved_as_if_it_were_the_whole(tmp_path):
    assert on_ranks(2, save_share, tmp_path) == [102, 101]


def measure_loading(comm, folder):
    peaks, maps_a_shared_file = (
        {},
        is_mapped(tk.sparse.load(folder / "t.bin", comm, mmap=True).values),
    )
    with (
        patch.object(text, "BLOCK_BYTES", 2**16),
        patch.object(reader, "ENTRIES_STREAMED_AT_ONCE", 2**11),
    ):
        for name in ("t.bin", "t.tns"):
            tk.sparse.load(folder / name, comm)  # imports what it needs
            tracemalloc.start()
            share = tk.sparse.load(seen_by_root_only(folder / name, comm), comm)
            peaks[name] = tracemalloc.get_traced_memory()[1] / share.nnz
            tracemalloc.stop()
            assert not is_mapped(share.values)
    return peaks, maps_a_shared_file


def test_no_rank_holds_the_whole_tensor(tmp_path):
    tensor, entry_bytes = random_tensor((90, 80, 70), 150_000), 20
    for name in ("t.bin", "t.tns"):
        tk.sparse.save(tensor, tmp_path / name)
    for peaks, maps_a_shared_file in on_ranks(3, measure_loading, tmp_path):
        assert entry_bytes <= peaks["t.bin"] < 1.3 * entry_bytes
        assert peaks["t.tns"] < 2.5 * entry_bytes
        assert maps_a_shared_file

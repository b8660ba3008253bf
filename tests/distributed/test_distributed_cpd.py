import sys

import numpy as np
import pytest
from ranks import failure_of, mpiexec, on_ranks
from splatt_cases import CPD_CASES, FOLDER, MATH_CASES, mathematics, random_tensor

import tensorkiln as tk
from tensorkiln.distributed.partition import default_grid

OWN_FAILURES = (ZeroDivisionError, SystemExit)  # a callback's, which its own rank raises


def factor_everything(comm, folder):
    results = {}
    for name in CPD_CASES:
        tensor, case = tk.sparse.load(FOLDER / f"{name}.bin", comm), mathematics(name)
        results[name] = tk.sparse.cpd(tensor, case["rank"], case["factors"], 10, 0, comm=comm)
    for name in MATH_CASES:
        share, factors = tk.sparse.load(FOLDER / f"{name}.bin", comm), mathematics(name)["factors"]
        terms = [tk.sparse.mttkrp(share, factors, mode) for mode in range(share.ndim)]
        results["mttkrp", name] = tk.all_reduce(terms, comm=comm)
    for path in sorted(folder.iterdir()):
        results[path.name] = tk.sparse.cpd(tk.sparse.load(path, comm), 2, max_iters=3, comm=comm)
    return results


def assert_alike(result, expected):
    np.testing.assert_allclose(result.fits, expected.fits, rtol=0, atol=1e-10)
    np.testing.assert_allclose(result.weights, expected.weights, rtol=1e-8)
    for factor, wanted in zip(result.factors, expected.factors, strict=True):
        np.testing.assert_allclose(factor, wanted, rtol=0, atol=1e-8)


@pytest.mark.parametrize("ranks", [1, 2, 3, 5])
def test_the_result_is_the_same_at_any_number_of_ranks(ranks, tmp_path):
    others = {
        "duplicates.bin": tk.sparse.load(FOLDER / "duplicates.bin"),
        "long_mode.bin": random_tensor((9, 100_000, 8), 400),
        "four_entries.bin": tk.sparse.SparseTensor(
            [[0, 1, 2, 0], [0, 1, 2, 1], [0, 1, 2, 2]], [4, 3, 2, 1]
        ),
    }
    for name, tensor in others.items():
        tk.sparse.save(tensor, tmp_path / name)
    for results in on_ranks(ranks, factor_everything, tmp_path):
        for name in CPD_CASES:
            case, result = mathematics(name), results[name]
            np.testing.assert_allclose(result.fits, case["fit_after"], rtol=0, atol=1e-8)
            for factor, expected in zip(result.factors, case["factors_after_10"], strict=True):
                np.testing.assert_allclose(factor, expected, rtol=0, atol=1e-7)
        for name in MATH_CASES:
            pairs = zip(results["mttkrp", name], mathematics(name)["mttkrp"], strict=True)
            for product, expected in pairs:
                np.testing.assert_allclose(product, expected, rtol=0, atol=1e-9)
        for name, tensor in others.items():
            assert_alike(results[name], tk.sparse.cpd(tensor, 2, max_iters=3))


def factor_in_other_ways(comm):
    rank, whole = comm.Get_rank(), tk.sparse.load(FOLDER / "m3_i4_v8.bin")
    share = tk.sparse.load(FOLDER / "m3_i4_v8.bin", comm)
    own = whole.indices[0] % 3 == rank  # the last rank has nothing
    built = tk.sparse.SparseTensor(whole.indices[:, own], whole.values[own], whole.shape)

    def cpd(tensor, **options):
        return tk.sparse.cpd(tensor, **{"rank": 2, "max_iters": 3, "comm": comm} | options)

    def failing(iteration):
        return 1 / (rank - 2)

    alike = [cpd(whole), cpd(built), cpd(share, grid=(1, 2, 2)), cpd(share, grid=(1, 1, 4))]
    nan = tk.sparse.SparseTensor([[rank]], [np.nan if rank == 3 else 1], (4,))
    failures = {
        "rank is 1 on rank 0, and 2 on rank 1": failure_of(cpd, share, rank=rank + 1),
        "seed is 0 on rank 0": failure_of(cpd, share, seed=rank),
        "init is one with": failure_of(cpd, nan, rank=1, init=[np.full((4, 1), rank)]),
        "shape is (1,) on rank 0": failure_of(cpd, tk.sparse.SparseTensor([[rank]], [1])),
        "threads must be": failure_of(cpd, share, threads=3 - rank),
        "product is 4": failure_of(cpd, share, grid=(1, 1, 1)),
        "give cpd the comm": failure_of(cpd, share, comm=None),
        "must be a communicator": failure_of(cpd, share, comm="world"),
        "NaN": failure_of(cpd, nan),
        "division by zero": failure_of(cpd, share, progress=failing),
        "enough": failure_of(cpd, share, progress=lambda _: rank == 2 and sys.exit("enough")),
    }
    return alike, cpd(share, root=1), cpd(share, seed=None).fit, failures


def test_other_options_and_failures():
    expected = tk.sparse.cpd(tk.sparse.load(FOLDER / "m3_i4_v8.bin"), 2, max_iters=3)
    everyones = on_ranks(4, factor_in_other_ways)
    for rank, (alike, for_one, fresh_fit, failures) in enumerate(everyones):
        for result in alike:
            assert_alike(result, expected)
        assert len(for_one.factors) == (3 if rank == 1 else 0)
        assert fresh_fit == everyones[0][2] != expected.fit
        for wanted, (kind, message) in failures.items():
            assert wanted in message
            assert issubclass(kind, tk.Error) or (rank == 2 and kind in OWN_FAILURES)
    assert_alike(everyones[1][1], expected)


def test_the_grid_cuts_the_longest_modes():
    assert default_grid((30, 10, 100), 1) == (1, 1, 1)
    assert default_grid((30, 10, 100), 12) == (2, 1, 6)
    assert default_grid((9, 9, 9), 64) == (4, 4, 4)


def test_the_command_runs_under_mpiexec_and_prints_once(tmp_path):
    command = ["-m", "tensorkiln.cli", "cpd", "-r", "2", "-i", "3", "-d", "2x1x2"]
    ended = mpiexec(4, *command, FOLDER / "m3_i4_v8.tns", cwd=tmp_path)
    expected = tk.sparse.cpd(tk.sparse.load(FOLDER / "m3_i4_v8.bin"), 2, max_iters=3)
    assert (ended.returncode, ended.stderr) == (0, "")
    assert "499 entries, on 4 ranks" in ended.stdout
    assert ended.stdout.count(f"Final fit: {expected.fit:.5f}") == 1
    np.testing.assert_allclose(np.loadtxt(tmp_path / "mode3.mat"), expected.factors[2], atol=1e-8)

    ended = mpiexec(2, *command, "absent.bin", cwd=tmp_path)
    assert ended.returncode == 1
    assert ended.stderr == "error: cannot read absent.bin: No such file or directory\n"

"""Running a function of a test module on each rank of a real mpiexec."""

import inspect
import os
import pickle
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

_SECONDS = 240  # after which ranks are taken to hang


def mpiexec(ranks, *command, cwd=None):
    """The launcher beside this Python is the one that fits its mpi4py."""
    places = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    launcher = shutil.which("mpiexec", path=places)
    assert launcher, "the mpich package, of the dev extra, supplies mpiexec"
    settings = {"MPIEXEC_TIMEOUT": str(_SECONDS), "OPENBLAS_NUM_THREADS": "1"}
    return subprocess.run(
        [launcher, "-n", str(ranks), sys.executable, *map(str, command)],
        cwd=cwd,
        env=os.environ | settings,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )


def on_ranks(ranks, function, *arguments):
    """What `function(comm, *arguments)` gives on each rank."""
    with tempfile.TemporaryDirectory() as folder:
        call = (inspect.getfile(function), function.__name__, arguments)
        Path(folder, "call").write_bytes(pickle.dumps(call))
        ended = mpiexec(ranks, "-m", "mpi4py", __file__, folder)
        assert ended.returncode == 0, ended.stdout + ended.stderr
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(ranks)]


def failure_of(function, *arguments, **options):
    """The type and the message of what a call raises, or None."""
    try:
        function(*arguments, **options)
    except (Exception, SystemExit) as error:
        return type(error), str(error)
    return None


def _serve(folder):
    from mpi4py import MPI

    file, name, arguments = pickle.loads((folder / "call").read_bytes())
    result = runpy.run_path(file)[name](MPI.COMM_WORLD, *arguments)
    (folder / str(MPI.COMM_WORLD.Get_rank())).write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))

"""Shows that a refactor changed no generated code, or which kernels it did change."""

import argparse
import filecmp
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
WORK = ROOT / "build" / "kernels"


def start_dump(commit: str | None, output: Path, models: list[str]) -> subprocess.Popen[bytes]:
    """Without a commit, it is of the working tree."""
    tree = ROOT
    if commit:
        tree = output.with_suffix(".tree")
        archive = output.with_suffix(".tar")
        subprocess.run(["git", "archive", "-o", archive, commit], cwd=ROOT, check=True)
        shutil.unpack_archive(archive, tree)
    paths = os.pathsep.join(str(tree / folder) for folder in ("src", "tests"))
    command = [sys.executable, Path(__file__).with_name("kernel_dump.py"), output, *models]
    return subprocess.Popen(command, env=os.environ | {"PYTHONPATH": paths})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base", help="a commit")
    parser.add_argument("new", nargs="?", help="another commit; by default, the working tree")
    parser.add_argument("--models", nargs="*", default=[], help="ONNX files to compare as well")
    given = parser.parse_args()
    shutil.rmtree(WORK, ignore_errors=True)
    WORK.mkdir(parents=True)
    base, new = WORK / "base", WORK / "new"
    dumps = [start_dump(given.base, base, given.models), start_dump(given.new, new, given.models)]
    if {dump.wait() for dump in dumps} != {0}:
        return 2
    names = sorted({*os.listdir(base), *os.listdir(new)})
    same, changed, unpaired = filecmp.cmpfiles(base, new, names, shallow=False)
    for name in changed + unpaired:
        print(f"differs: {name}")
    print(f"{len(same)} of {len(names)} are the same; for details: diff -r {base} {new}")
    return 0 if len(same) == len(names) else 1


if __name__ == "__main__":
    sys.exit(main())

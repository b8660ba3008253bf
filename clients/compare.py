"""Runs packages, unmodified, on ONNX Runtime and on the stand-in, and compares their results.

usage: compare.py FOLDER [CASE ...]

Each run has a process of its own. FOLDER keeps the models that are exported, the results and the
logs. With --without-onnxruntime, the stand-in's process cannot import the real package.
"""

import argparse
import os
import pickle
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from cases import CASES
from materials import MATERIALS

REAL, STAND_IN, MAKE = "onnxruntime", "stand-in", "make"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", metavar="case", help=", ".join(CASES))
    parser.add_argument("--without-onnxruntime", action="store_true")
    parser.add_argument("--child", choices=[REAL, STAND_IN, MAKE], help=argparse.SUPPRESS)
    arguments = parser.parse_intermixed_args()
    if arguments.child:
        os.chdir(arguments.folder)
        return act(arguments.child, *arguments.cases, arguments.without_onnxruntime)
    if unknown := set(arguments.cases) - CASES.keys():
        parser.error(f"there is no case {unknown.pop()!r}")
    (arguments.folder / "results").mkdir(parents=True, exist_ok=True)
    flags = ["--without-onnxruntime"] * arguments.without_onnxruntime
    agreed = [compare(name, arguments.folder, flags) for name in arguments.cases or CASES]
    print(f"{sum(agreed)} of {len(agreed)} agree")
    return not all(agreed)


def compare(name, folder, flags):
    case = CASES[name]
    try:
        for material in case.materials:
            if not (folder / material).exists():
                in_child(MAKE, material, folder)
        expected, their_seconds = in_child(REAL, name, folder)
        got, our_seconds = in_child(STAND_IN, name, folder, *flags)
        worst = max(differences(got, expected, name), default=0)
    except ValueError as error:
        print(f"{name:28} FAILS    {error}", flush=True)
        return False
    verdict = "agrees " if worst <= case.tolerance else "DIFFERS"
    times = f"{their_seconds:.1f} s on ONNX Runtime, {our_seconds:.1f} s here"
    print(f"{name:28} {verdict}  off by {worst:.0e}; {times}", flush=True)
    return worst <= case.tolerance


def differences(got, expected, place):
    """Of each array of floats, as a part of its largest magnitude. All else must be equal."""
    if isinstance(expected, dict) and isinstance(got, dict) and got.keys() == expected.keys():
        for key in expected:
            yield from differences(got[key], expected[key], f"{place}[{key!r}]")
    elif isinstance(expected, list | tuple) and len(got) == len(expected):
        for number, pair in enumerate(zip(got, expected, strict=True)):
            yield from differences(*pair, f"{place}[{number}]")
    elif isinstance(expected, float | np.floating) and np.isfinite(got):
        yield abs(got - expected) / max(abs(expected), 1)
    elif isinstance(expected, np.ndarray) and expected.dtype.kind == "f":
        if (got.dtype, got.shape) != (expected.dtype, expected.shape):
            raise ValueError(f"{place} is {got.dtype}{got.shape}, not {expected.shape}")
        if not np.isfinite(got).all():
            raise ValueError(f"{place} is not finite")
        yield np.abs(got - expected).max(initial=0) / (np.abs(expected).max(initial=0) or 1)
    elif not (np.array_equal(got, expected) if hasattr(expected, "shape") else got == expected):
        raise ValueError(f"{place} is {got!r:.200}, not {expected!r:.200}")


def in_child(role, name, folder, *flags):
    """What the child gave, and the seconds that it took."""
    stem, start = folder / "results" / f"{name}.{role}", time.perf_counter()
    command = [sys.executable, __file__, "--child", role, *flags, folder, name]
    quiet = {"ORT_DISABLE_TELEMETRY": "1", "ANONYMIZED_TELEMETRY": "False"}
    with open(f"{stem}.log", "w") as log:
        if subprocess.call(command, stdout=log, stderr=log, env=os.environ | quiet):
            raise ValueError(f"see {log.name}")
    return pickle.loads(Path(f"{stem}.pickle").read_bytes()), time.perf_counter() - start


# In the child


def act(role, name, without_onnxruntime):
    if role == STAND_IN:
        if without_onnxruntime:
            hide_onnxruntime()
        import tensorkiln.compat.onnxruntime

        tensorkiln.compat.onnxruntime.install()
    result = make(name) if role == MAKE else CASES[name].run()
    files = (getattr(module, "__dict__", {}).get("__file__") for module in [*sys.modules.values()])
    is_native = any("onnxruntime_pybind11_state.c" in str(file) for file in files)
    assert role == MAKE or is_native == (role == REAL), "the wrong runtime ran"
    Path("results", f"{name}.{role}.pickle").write_bytes(pickle.dumps(result))


def make(name):
    """It gets its name only when it is whole."""
    draft = Path(f"draft-{name}")
    MATERIALS[name](draft)
    draft.rename(name)


def hide_onnxruntime():
    """Each folder that has the package is swapped for one of links to all else in it."""
    for number, folder in enumerate(map(Path, sys.path)):
        if (folder / "onnxruntime").is_dir():
            sys.path[number] = str(links := Path(f"packages-{number}").absolute())
            links.mkdir(exist_ok=True)
            for path in folder.iterdir():
                if not path.name.startswith("onnxruntime") and not (links / path.name).exists():
                    (links / path.name).symlink_to(path)


if __name__ == "__main__":
    sys.exit(main())

"""Writes the generated source of the test graphs and of ONNX models, a file for each.

    python kernel_dump.py OUTPUT [MODEL...]

The tensorkiln and the tests on PYTHONPATH may be of any commit. So the source is caught where it
leaves the compiler, on its way into LLVM or pyopencl, and the compile ends there.
"""

import random
import sys
from collections.abc import Iterator
from pathlib import Path

import operator_samples
import pyopencl
import random_arithmetic
import random_networks
from node_cases import all_cases

import tensorkiln as tk
from tensorkiln.backends.cpu import backend
from tensorkiln.tensor.dtypes import DType

TARGETS = {
    "avx2": {"cpu": "haswell"},
    "avx512": {"cpu": "znver4"},
    "arm": {"cpu": "aarch64"},
    "opencl": {"backend": "opencl"},
}
RANDOM_GRAPHS = 20
EVERY_NODE_CASE = 8


class Generated(BaseException):
    """Carries the source out of a compile."""


def catch_source() -> None:
    def catch_kernels(plan: object, module: object, *others: object) -> None:
        raise Generated(str(module))

    def catch_opencl(context: object, text: str) -> None:
        raise Generated(text)

    backend.machine_code, pyopencl.Program = catch_kernels, catch_opencl


def test_graphs() -> Iterator[tuple[str, object]]:
    for name in operator_samples.SAMPLED:
        yield name, operator_samples.all_samples(name, [DType.float32, DType.uint8])[0]
    draw = random.Random(0)

    def steps(table: dict[str, object]) -> list[tuple[str, int, int]]:
        return [(name, draw.randint(1, 3), 1) for name in draw.sample(sorted(table), 5)]

    for number in range(RANDOM_GRAPHS):
        layers = [(*step, False) for step in steps(random_networks.STEPS)]
        yield f"network{number}", random_networks.build(layers, (2, random_networks.C, 19, 19))
        dtype = draw.choice([DType.float32, DType.float16, DType.int32, DType.uint8])
        yield f"arithmetic{number}", random_arithmetic.build(steps(random_arithmetic.STEPS), dtype)
    for name, case in sorted(all_cases().items())[::EVERY_NODE_CASE]:
        yield name, case.model


def source_of(model: object, options: dict[str, str]) -> str:
    try:
        tk.compile(model, cache=False, **options)
    except Generated as generated:
        return str(generated)
    except tk.Error as error:
        return f"refused with a {type(error).__name__}"
    return "no kernels"


def main(output: Path, models: list[Path]) -> None:
    catch_source()
    output.mkdir(parents=True)
    jobs = [(name, graph, target) for name, graph in test_graphs() for target in TARGETS]
    jobs += [(path.stem, path, target) for path in models for target in ("avx2", "avx512")]
    for name, model, target in jobs:
        (output / f"{name}.{target}").write_text(source_of(model, TARGETS[target]))


if __name__ == "__main__":
    main(Path(sys.argv[1]), [Path(it) for it in sys.argv[2:]])

"""Timing a program, on inputs that are made up where none are given."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence

import numpy as np

from tensorkiln.api.program import Program
from tensorkiln.errors import InputError, OptionError
from tensorkiln.graph import TensorType
from tensorkiln.graph.interface import Declaration
from tensorkiln.graph.types import check_limits
from tensorkiln.tensor.dtypes import Array, DType

_FEWEST_RUNS = 3


def time_runs(program: Program, inputs: Mapping[str, Array], seconds: float) -> list[float]:
    """The time of each run in turn. The first does not count towards `seconds`."""
    times: list[float] = []
    spent = 0.0
    while len(times) <= _FEWEST_RUNS or spent < seconds:
        start = time.perf_counter()
        program.run(inputs)
        times.append(time.perf_counter() - start)
        spent += times[-1] if len(times) > 1 else 0
    return times


def parse_sizes(arguments: Sequence[str]) -> dict[str, int]:
    sizes = {}
    for argument in arguments:
        name, _, number = argument.rpartition("=")
        if not name or not number.isdecimal():
            raise OptionError(f"a size is given as NAME=NUMBER, not as {argument!r}")
        sizes[name] = int(number)
    return sizes


def made_up_inputs(
    declarations: Sequence[Declaration], sizes: Mapping[str, int]
) -> dict[str, Array]:
    """Floats are random. Integers are 1, which suits masks and most indices."""
    named = {size for it in declarations for size in it.shape or () if isinstance(size, str)}
    for name in sizes.keys() - named:
        known = ", ".join(sorted(named)) or "none"
        raise OptionError(f"no input left to make up has a size {name!r}; their sizes are: {known}")
    generator, inputs = np.random.default_rng(0), {}
    for declared in declarations:
        if declared.shape is None:
            raise InputError(f"input {declared.name!r} declares no shape, so give it with -i")
        shape = tuple(n if isinstance(n, int) else sizes.get(n or "", 1) for n in declared.shape)
        dtype = declared.dtype or DType.float32
        check_limits(TensorType(dtype, shape))
        data = generator.standard_normal(shape) if dtype.is_float else np.ones(shape)
        inputs[declared.name] = data.astype(dtype.numpy)
    return inputs

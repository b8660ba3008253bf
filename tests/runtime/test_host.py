"""The host interface: native code runs on plain addresses, and runners share one `run`."""

import ctypes

import numpy as np
import pytest
from onnx_models import floats, model

import tensorkiln as tk
from tensorkiln.backends.cpu.system import link
from tensorkiln.backends.cpu.threadpool.layout import POOL_WORDS, RESUME
from tensorkiln.runtime.instructions import Register, Stop

NEGATE = "(float[n] x) => (y) { y = Neg(x) }"


def runner_of(text, backend="cpu", **constants):
    return tk.compile(model(text, **constants), backend)._compiled.default.runner


def test_a_host_needs_no_arrays():
    """It follows the steps that `runtime.host` lists, as a host in C would."""
    text = "(float[n] x) => (y) { c = CumSum(x, zero) y = Sub(c, x) }"
    executable, kernels, interpreter, _ = runner_of(text, zero=0).code
    libraries = link(kernels, executable.kernels.values()), link(interpreter, [RESUME])
    resume = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(libraries[1][RESUME])
    registers = (ctypes.c_int64 * len(executable.registers))(*executable.registers.tolist())
    blocks = []

    def allocate(content):
        blocks.append(ctypes.create_string_buffer(len(content) + 64))
        address = ctypes.addressof(blocks[-1]) + -ctypes.addressof(blocks[-1]) % 64
        return ctypes.memmove(address, content, len(content))

    def execute(start):
        registers[Register.NEXT] = start
        while (stop := resume(registers)) != Stop.DONE:
            request = executable.requests[stop]
            registers[request.capacity] = registers[request.needed]
            registers[request.address] = allocate(bytes(registers[request.needed]))

    for register, name in executable.kernels.items():
        registers[register] = libraries[0][name]
    for register, weight in executable.weights.items():
        registers[register] = allocate(weight.tobytes())
    registers[Register.CODE] = allocate(executable.code.tobytes())
    registers[Register.POOL] = allocate(bytes(8 * POOL_WORDS))
    registers[Register.CANCELLATION] = allocate(bytes(8))
    registers[Register.THREADS], registers[Register.TIME_SLICE] = 1, 2**62
    (length,), (x, y) = executable.free_sizes, executable.arguments
    registers[length] = 4
    execute(0)
    registers[x] = allocate(bytes((ctypes.c_float * 4)(1, 2, 3, 4)))
    registers[y] = allocate(bytes(16))
    execute(executable.body)
    assert list((ctypes.c_float * 4).from_address(registers[y])) == [0, 1, 3, 6]


def test_every_runner_takes_destinations(backend):
    x, into = floats(5), np.zeros(5, np.float32)
    (y,) = runner_of(NEGATE, backend).run([x], into=[into])
    np.testing.assert_array_equal(y, -x)
    assert y is into or backend != "cpu"


@pytest.mark.parametrize(
    "into",
    [
        np.zeros(4, np.float32),
        np.zeros(5, np.float16),
        np.zeros(10, np.float32)[::2],
        np.frombuffer(bytes(20), np.float32),
    ],
    ids=["shape", "type", "strided", "read-only"],
)
def test_a_destination_that_does_not_fit_is_left_alone(into):
    x = floats(5)
    np.testing.assert_array_equal(runner_of(NEGATE).run([x], into=[into])[0], -x)
    assert not into.any()

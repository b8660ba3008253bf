"""Finding devices, what is said when they are missing, and memory that belongs to others."""

import ctypes
import os
import subprocess
import sys

import numpy as np
import pytest
from onnx_models import floats, model, result

import tensorkiln as tk

NEGATE = model("(float[n, m] x) => (y) { y = Neg (x) }")


def command(*arguments, without=(), **environment):
    script = f"import sys; sys.modules.update(dict.fromkeys({without}))\n"
    script += "from tensorkiln.cli import main; main()"
    environment = {**os.environ, "COLUMNS": "300", **environment}
    arguments = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(arguments, capture_output=True, text=True, env=environment)


@pytest.fixture
def opencl(gpu):
    if not gpu.startswith("opencl"):
        pytest.skip("this is about OpenCL")
    return gpu


@pytest.fixture
def cuda(gpu):
    if not gpu.startswith("cuda"):
        pytest.skip("this needs an NVIDIA GPU, and --gpu cuda")
    return gpu


def test_devices_lists_what_is_there(gpu):
    info, listed = tk.Tensor.zeros((), device=gpu).device_info, command("devices")
    rows = {line.split()[0]: line for line in listed.stdout.splitlines() if line.strip()}
    assert listed.returncode == 0
    assert "cpu" in rows
    assert info.model in rows[gpu]


def test_a_missing_package_is_named_with_its_extra(tmp_path):
    without = ("pyopencl", "cupy")
    listed = command("devices", without=without)
    (tmp_path / "negate.onnx").write_bytes(NEGATE.SerializeToString())
    for kind in "opencl", "cuda":
        advice = f"pip install 'tensorkiln[{kind}]'"
        refused = command("run", tmp_path / "negate.onnx", "--backend", kind, without=without)
        assert (listed.returncode, refused.returncode) == (0, 1)
        assert advice in listed.stdout
        assert advice in refused.stderr
        assert "Traceback" not in refused.stderr


def test_a_missing_driver_is_explained(opencl, tmp_path):
    listed = command("devices", OCL_ICD_VENDORS=str(tmp_path))
    assert "install your GPU's OpenCL driver" in listed.stdout


def test_a_device_that_is_not_there(gpu):
    name = f"{gpu.partition(':')[0]}:99"
    for attempt in lambda: tk.compile(NEGATE, name), lambda: tk.Tensor([1.0], device=name):
        with pytest.raises(tk.UnsupportedError, match=f"there is no device {name}: the last is"):
            attempt()
    with pytest.raises(tk.OptionError, match="backend cannot be 'cpu:0'"):
        tk.compile(NEGATE, "cpu:0")
    with pytest.raises(tk.OptionError, match="device cannot be 'gpu'"):
        tk.compile(NEGATE).run({"x": floats(1, 1)}, device="gpu")


def test_a_tensor_on_a_device_is_never_passed_off_as_host_memory(gpu):
    x = floats(2, 3)
    tensor = tk.Tensor(x, device=gpu)
    tensor.wait(finish=False)
    buffer = tensor.halide_buffer()
    assert (buffer.host, buffer.device, buffer.flags) == (None, tensor.address, 2)
    assert ctypes.sizeof(buffer) == 64
    assert not hasattr(tensor, "__array_interface__")
    np.testing.assert_array_equal(tk.Tensor(tensor, device="cpu"), x)
    np.testing.assert_array_equal(np.from_dlpack(tensor, device="cpu"), x)
    with pytest.raises((BufferError, RuntimeError)):
        np.from_dlpack(tensor)


def test_only_the_shape_of_a_device_tensor_can_change(gpu):
    tensor = tk.Tensor(np.arange(6), device=gpu)
    tensor.restride((2, 2)).copy_from(np.full((2, 2), 9))
    assert np.asarray(tensor).tolist() == [9, 9, 9, 9, 4, 5]
    with pytest.raises(tk.ShapeError, match="memory has elements 0 to 5"):
        tensor.restride((7,))
    with pytest.raises(tk.UnsupportedError, match="dense"):
        tensor.restride((3,), (2,))


def test_a_buffer_of_the_users_is_borrowed(opencl):
    import pyopencl as cl

    info, x = tk.Tensor.zeros((), device=opencl).device_info, floats(2, 3)
    context, flags = cl.Context.from_int_ptr(info.context), cl.mem_flags.COPY_HOST_PTR
    theirs = cl.Buffer(context, flags, hostbuf=x)
    tensor = tk.Tensor.from_address(theirs.int_ptr, (2, 3), device=opencl)
    tensor.copy_from(result(tk.compile(NEGATE, opencl), x=tensor))
    seen = np.empty_like(x)
    cl.enqueue_copy(cl.CommandQueue.from_int_ptr(info.queue), seen, theirs)
    np.testing.assert_array_equal(seen, -x)

    with pytest.raises(tk.InputError, match="has 24 bytes, and not the 28 needed"):
        tk.Tensor.from_address(theirs.int_ptr, (7,), device=opencl)
    elsewhere = cl.Buffer(cl.Context(context.devices), flags, hostbuf=x)
    with pytest.raises(tk.InputError, match="must be made in the context of"):
        tk.Tensor.from_address(elsewhere.int_ptr, (2, 3), device=opencl)


def test_cupy_shares_memory_both_ways(cuda):
    import cupy

    x = floats(2, 3)
    with cupy.cuda.Device(int(cuda.partition(":")[2])):
        theirs = cupy.asarray(x)
        tensor = tk.Tensor(theirs)
        borrowed = tk.Tensor.from_address(theirs.data.ptr, (2, 3), device=cuda, owner=theirs)
        assert (tensor.device, tensor.address) == (cuda, theirs.data.ptr)
        assert cupy.from_dlpack(borrowed).data.ptr == theirs.data.ptr
        np.testing.assert_array_equal(result(tk.compile(NEGATE, cuda), x=theirs.T), -x.T)
        with pytest.raises(tk.InputError, match="contiguous"):
            tk.Tensor(theirs.T)
    with pytest.raises(tk.InputError, match="is not in the memory of"):
        tk.Tensor.from_address(x.ctypes.data, (2, 3), device=cuda)


def test_pytorch_shares_memory_both_ways(cuda):
    torch = pytest.importorskip("torch")
    theirs = torch.randn(2, 3, device=cuda)
    ours = tk.compile(NEGATE, cuda).run({"x": theirs}, device=cuda)["y"]
    assert torch.from_dlpack(ours).data_ptr() == ours.address
    assert torch.equal(torch.from_dlpack(ours), -theirs)

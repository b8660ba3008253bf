"""`OrtValue` and `IOBinding`."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx_models import floats
from stand_in import X, assert_fails, listed, on_both, session_of, stand_in

import tensorkiln as tk


def by_address(array):
    return "cpu", 0, array.dtype.type, array.shape, array.ctypes.data


@on_both
def test_a_value_shares_its_array(ort):
    value = ort.OrtValue.ortvalue_from_numpy(array := np.float32([[1, 2]]))
    assert (value.shape(), value.data_type(), value.element_type()) == ([1, 2], "tensor(float)", 1)
    assert (value.device_name(), value.tensor_size_in_bytes()) == ("cpu", 8)
    assert (value.has_value(), value.is_tensor()) == (True, True)
    assert (value.is_sparse_tensor(), value.is_tensor_sequence()) == (False, False)
    value.update_inplace(np.float32([3, 0, 4])[::2])
    assert array.tolist() == [[3, 4]]
    for view in value.numpy(), np.asarray(value):
        assert view.ctypes.data == value.data_ptr() == array.ctypes.data
    value.update_inplace(ort.OrtValue.ortvalue_from_numpy(X[None]))
    assert array.tolist() == [[1, -2]]
    assert ort.OrtValue.ortvalue_from_numpy(np.arange(4)[::2]).numpy().tolist() == [0, 2]
    assert ort.OrtValue.ortvalue_from_numpy(np.array(1)).shape() == []


@on_both
def test_a_value_takes_numpys_types_and_onnxs(ort):
    for given, name in (np.int8, "int8"), (bool, "bool"), (11, "double"), (16, "bfloat16"):
        value = ort.OrtValue.ortvalue_from_shape_and_type([2, 3], given)
        assert (value.shape(), value.data_type()) == ([2, 3], f"tensor({name})")
        assert value.element_type() == TensorProto.DataType.Value(name.upper())
    bits = np.uint16([0x3C00])
    assert ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, TensorProto.FLOAT16).numpy() == 1


@on_both
def test_dlpack_shares_memory_both_ways(ort):
    array = X.copy()
    for source in array, array.__dlpack__():
        value = ort.OrtValue.from_dlpack(source)
        assert (value.data_ptr(), value.__dlpack_device__()) == (array.ctypes.data, (1, 0))
    value.update_inplace(-X)
    assert array.tolist() == [-1, 2]
    assert ort.OrtValue.from_dlpack(value._ortvalue.to_dlpack()).data_ptr() == array.ctypes.data
    assert np.from_dlpack(value).ctypes.data == array.ctypes.data


@on_both
def test_values_are_misused(ort):
    value = ort.OrtValue.ortvalue_from_numpy(X.copy())
    for ours, act in (
        (tk.InputError, lambda: ort.OrtValue.ortvalue_from_numpy([1.0])),
        (tk.UnsupportedError, lambda: ort.OrtValue.ortvalue_from_numpy(np.array(["a"]))),
        (tk.OptionError, lambda: ort.OrtValue.ortvalue_from_numpy(X, "cuda")),
        (tk.ShapeError, lambda: ort.OrtValue.ortvalue_from_shape_and_type([-2], np.float32)),
        (tk.InputError, lambda: ort.OrtValue.ortvalue_from_numpy_with_onnx_type(X, 16)),
        (tk.InputError, lambda: value.update_inplace(np.float32([1, 2, 3]))),
    ):
        assert_fails(ort, "RuntimeError", ours, act)
    assert_fails(ort, "TypeError", tk.InputError, lambda: value.update_inplace([1, 2]))


def test_copy_tensors_writes_in_place():
    source, destination = map(stand_in.OrtValue.ortvalue_from_numpy, (X, array := 0 * X))
    stand_in.copy_tensors([source], [destination])
    assert array.tolist() == [1, -2]


@on_both
def test_values_go_in_and_come_out(ort):
    session, feed = session_of(ort), {"x": ort.OrtValue.ortvalue_from_numpy(X)}
    outputs = session.run_with_ort_values(["z", "y"], feed)
    assert listed(it.numpy() for it in outputs) == [[1, 2], [-1, 2]]
    assert listed(session.run(["y"], {"x": outputs[0]})) == [[-1, -2]]


@on_both
def test_bound_outputs_are_written_in_place(ort):
    session, x, y, z = session_of(ort), X.copy(), 0 * X, 0 * X
    binding = session.io_binding()
    binding.bind_input("x", *by_address(x))
    binding.bind_output("z", *by_address(z))
    binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_numpy(y))
    for _ in range(2):
        x *= 2
        binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        assert listed([y, z]) == listed([-x, abs(x)])
    assert [it.data_ptr() for it in binding.get_outputs()] == [z.ctypes.data, y.ctypes.data]
    assert listed(binding.copy_outputs_to_cpu()) == [[4, 8], [-4, 8]]


@on_both
def test_an_output_without_memory_keeps_what_it_gets_until_it_is_bound_again(ort):
    session = session_of(ort)
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("y")
    assert not binding.get_outputs()[0].has_value()
    session.run_with_iobinding(binding)
    (first,), (copied,) = binding.get_outputs(), binding.copy_outputs_to_cpu()
    binding.bind_cpu_input("x", 2 * X)
    session.run_with_iobinding(binding)
    assert listed([first.numpy(), copied]) == [[-2, 4], [-1, 2]]
    binding.bind_ortvalue_input("x", first)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert listed([first.numpy(), binding.get_outputs()[0].numpy()]) == [[-2, 4], [2, -4]]


@pytest.mark.parametrize("size", [3, 160])
def test_an_output_may_be_bound_to_the_memory_of_an_input_or_another_output(size):
    session = session_of(
        stand_in, "(float[n, n] x) => (y, z) { y = Transpose (x)  z = MatMul (y, x) }"
    )
    x, shared = (4 * floats(size, size)).round(), np.zeros((size + 1, size), np.float32)
    binding, state = session.io_binding(), x.copy()
    binding.bind_cpu_input("x", state)
    binding.bind_output("y", *by_address(shared[:-1]))
    binding.bind_output("z", *by_address(shared[1:]))
    session.run_with_iobinding(binding)
    assert listed([shared[0], shared[1:]]) == listed([x.T[0], x.T @ x])
    binding.bind_output("y", *by_address(state))
    shared[...] = 0
    session.run_with_iobinding(binding)
    assert listed([state, shared[1:]]) == listed([x.T, x.T @ x])


@on_both
def test_bindings_are_misused(ort):
    session = session_of(ort)
    binding = session.io_binding()

    def assert_refused(act=lambda: session.run_with_iobinding(binding)):
        assert_fails(ort, "RuntimeError", tk.InputError, act)

    assert_refused(lambda: binding.bind_cpu_input("absent", X))
    assert_refused(lambda: binding.bind_output("y", "cpu", 0, np.float32, [2], 0))
    binding.bind_cpu_input("x", X)
    assert_refused()
    for array in np.zeros(3, np.float32), np.zeros(2, np.int32):
        binding.bind_output("y", *by_address(array))
        assert_refused()
    binding.bind_output("y")
    binding.bind_output("absent")
    assert_refused()
    binding.clear_binding_outputs()
    binding.bind_output("y")
    binding.clear_binding_inputs()
    assert_refused()
    other = session_of(ort)
    assert_fails(ort, "ValueError", tk.InputError, lambda: other.run_with_iobinding(binding))


def test_a_read_only_array_is_no_output():
    value = stand_in.OrtValue.ortvalue_from_numpy(np.frombuffer(bytes(8), np.float32))
    with pytest.raises(tk.InputError, match="read-only"):
        session_of(stand_in).io_binding().bind_ortvalue_output("y", value)

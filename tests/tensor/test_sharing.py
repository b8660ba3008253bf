"""Memory that a tensor shares with arrays, with other libraries, with C and with programs."""

import ctypes
import gc
import struct
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx_models import floats, model, result

import tensorkiln as tk
from tensorkiln.tensor.dtypes import NUMERIC, DType


class OnlyDLPack:
    """Stands for another library's array."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_an_array_is_borrowed_with_its_strides():
    x = floats(2, 4, 6, 3)
    view = x[:, ::-1, ::2]
    tensor = tk.Tensor(view, "NHWC")
    assert (tensor.address, tensor.strides) == (view.ctypes.data, (72, -18, 6, 1))
    with tensor.map("w") as array:
        array[0, 0, 1, 0] = 42
    assert x[0, 3, 2, 0] == 42
    assert tensor.to("nhwc", "cpu") is tensor
    for alias in np.asarray(tensor), np.from_dlpack(tensor), tk.Tensor(OnlyDLPack(view)):
        assert np.asarray(alias).ctypes.data == view.ctypes.data
    assert not np.shares_memory(np.array(tensor), x)


def test_owned_memory_is_aligned():
    assert all(tk.Tensor.zeros((size,), "uint8").address % 64 == 0 for size in range(1, 20))


def test_swapped_bytes_become_native():
    assert np.from_dlpack(tk.Tensor(np.array([1, 2], ">i4"))).tolist() == [1, 2]


def test_read_only_memory_stays_so():
    tensor = tk.Tensor(np.frombuffer(bytes(8), np.float32))
    for write in lambda: tensor.map("w").__enter__(), lambda: tensor.copy_from(floats(2)):
        with pytest.raises(tk.InputError, match="read-only"):
            write()
    assert not np.asarray(tensor.restride((1,))).flags.writeable
    tensor.clone().copy_from(floats(2))


def test_an_owner_lives_as_long_as_anything_made_from_its_memory():
    owner = np.arange(8, dtype=np.float32)
    tensor = tk.Tensor.from_address(owner.ctypes.data, (1, 3, 2), layout="NC4HW4", owner=owner)
    assert np.asarray(tensor).tolist() == [[[0, 4], [1, 5], [2, 6]]]
    alive, buffer = weakref.ref(owner), tensor.halide_buffer()
    del owner, tensor
    gc.collect()
    assert alive() is not None
    del buffer
    gc.collect()
    assert alive() is None


def test_packed_elements_are_never_passed_off_as_plain_ones():
    x = floats(2, 5, 2, 2)
    packed = tk.Tensor(x, "NC4HW4")
    np.testing.assert_array_equal(np.asarray(packed), x)
    np.testing.assert_array_equal(np.from_dlpack(packed), x)
    assert not hasattr(packed, "__array_interface__")
    with pytest.raises(BufferError, match="only a copy"):
        packed.__dlpack__(copy=False)
    with pytest.raises(ValueError, match="only a copy"):
        np.asarray(packed, copy=False)
    with pytest.raises(tk.UnsupportedError, match="strides cannot describe NC4HW4"):
        packed.restride((4,))


@pytest.mark.parametrize("dtype", NUMERIC)
def test_dlpack_keeps_the_element_type(dtype):
    tensor = tk.Tensor(np.ones(3, dtype.numpy))
    again = tk.Tensor(OnlyDLPack(tensor))
    assert (again.dtype, again.address) == (dtype.numpy, tensor.address)


def test_pytorch_shares_memory_both_ways():
    torch = pytest.importorskip("torch")
    for dtype in torch.float32, torch.bfloat16:
        theirs = torch.arange(6, dtype=dtype).reshape(2, 3).T
        back = torch.from_dlpack(tk.Tensor(theirs))
        assert (back.data_ptr(), back.dtype) == (theirs.data_ptr(), dtype)
        assert back.tolist() == theirs.tolist()
    with pytest.raises(tk.InputError, match="is not an array"):
        tk.Tensor(torch.zeros(2, device="meta"))


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(-7, 7)), max_size=3), st.integers(-12, 30))
def test_restriding_is_allowed_exactly_within_the_memory(axes, offset):
    shape, strides = [size for size, _ in axes], [stride for _, stride in axes]
    places = [offset + int(np.dot(index, strides)) for index in np.ndindex(*shape)]
    tensor = tk.Tensor(np.arange(-10, 40)[10:34])
    if not all(0 <= place < 24 for place in places):
        with pytest.raises(tk.ShapeError, match="the tensor's memory has elements 0 to 23"):
            tensor.restride(shape, strides, offset)
        return
    view = np.asarray(tensor.restride(shape, strides, offset))
    assert view.ravel().tolist() == places
    assert len(set(places)) == len(places) or not view.flags.writeable


def test_a_restrided_tensor_is_a_view():
    x = np.zeros(12, DType.bfloat16.numpy)
    tk.Tensor(x).restride((2, 2), (1, 4), offset=2).copy_from(np.ones((2, 2), x.dtype))
    assert np.flatnonzero(x).tolist() == [2, 3, 6, 7]
    with pytest.raises(tk.ShapeError, match="needs 2 strides, not 1"):
        tk.Tensor(x).restride((2, 2), (1,))


@pytest.mark.parametrize(
    ("dtype", "described"),
    [("bool", (1, 1, 1)), ("int8", (0, 8, 1)), ("uint16", (1, 16, 1)), ("bfloat16", (4, 16, 1))],
)
def test_element_types_have_halides_codes(dtype, described):
    found = tk.Tensor.zeros((), dtype).element_type
    assert (found.code, found.bits, found.lanes) == described


@pytest.mark.parametrize(("abi", "fields"), [("mnn", "QQQQiBxHi4xQQ"), ("halide", "QQQQBBHiQQ")])
def test_the_bytes_of_a_halide_buffer(abi, fields):
    tensor = tk.Tensor.zeros((1, 2, 3, 4, 5, 6, 7))
    buffer = tensor.halide_buffer(abi)
    *head, dim, padding = struct.unpack(f"={fields}", bytes(buffer))
    assert (*head, padding) == (0, 0, tensor.address, 0, 2, 32, 1, 7, 0)
    dimensions = list(struct.iter_unpack("iiiI", ctypes.string_at(dim, 7 * 16)))
    assert dimensions == [(0, *it, 0) for it in zip(tensor.shape, tensor.strides, strict=True)]


def test_sizes_go_beyond_32_bits_but_a_halide_buffer_does_not():
    tensor = tk.Tensor(np.broadcast_to(np.float32(0), (2**31, 3)))
    assert tensor.nbytes == 3 * 2**33
    with pytest.raises(tk.LimitError, match="32 bits"):
        tensor.halide_buffer()


def test_programs_take_tensors(backend):
    program = tk.compile(model("(float[n, 3, h, w] x) => (y) { y = Neg (x) }"), backend)
    x = floats(2, 3, 4, 5)
    for tensor in tk.Tensor(x), tk.Tensor(x, "NC4HW4"), OnlyDLPack(x):
        np.testing.assert_array_equal(result(program, x=tensor), -x)
    with pytest.raises(tk.InputError, match=r'to\(layout="NCHW"\) would give this tensor'):
        result(program, x=tk.Tensor(x).to("NHWC"))

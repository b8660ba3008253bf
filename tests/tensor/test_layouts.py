"""Layouts, copies and mapping, which must not depend on where a tensor is."""

import copy
import itertools
import pickle

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.tensor.dtypes import NUMERIC

LAYOUTS = ["NHWC", "NCHW", "NC4HW4"]
SHAPES = [(2, 5, 3, 2), (1, 3, 2, 2), (3, 8, 1, 1), (2, 9, 7), (2, 6, 2, 3, 2), (3, 5), (5,), ()]
EMPTY_SHAPES = [(0, 5, 2, 2), (2, 0, 2, 2), (2, 5, 0, 2)]


def counting(shape, dtype=np.float32):
    return np.arange(1, 1 + np.prod(shape, dtype=int)).reshape(shape).astype(dtype)


def in_memory(nchw, layout):
    """Each element placed by the formula of its layout."""
    if layout == "NHWC" and nchw.ndim >= 3:
        return np.moveaxis(nchw, 1, -1).ravel().tolist()
    if layout != "NC4HW4" or nchw.ndim < 2:
        return nchw.ravel().tolist()
    batch, channels, area = *nchw.shape[:2], np.prod(nchw.shape[2:], dtype=int)
    flat = np.zeros(-(-channels // 4) * 4 * batch * area, nchw.dtype)
    for (n, c, s), element in np.ndenumerate(nchw.reshape(batch, channels, area)):
        flat[((c // 4 * batch + n) * area + s) * 4 + c % 4] = element
    return flat.tolist()


def memory_of(tensor, layout=None):
    with tensor.map("r", layout) as array:
        return array.ravel().tolist()


def test_packing_is_block_major(device):
    x = np.float32([[1, 2, 3, 4, 5], [11, 12, 13, 14, 15]]).reshape(2, 5, 1, 1)
    packed = tk.Tensor(x, device=device).to("NC4HW4")
    assert memory_of(packed) == [1, 2, 3, 4, 11, 12, 13, 14, 5, 0, 0, 0, 15, 0, 0, 0]
    assert (packed.layout, packed.shape, packed.memory_shape) == (
        "NC4HW4",
        x.shape,
        (2, 2, 1, 1, 4),
    )
    assert (packed.size, packed.nbytes, packed.strides) == (10, 64, (8, 4, 4, 4, 1))


@pytest.mark.parametrize("shape", SHAPES + EMPTY_SHAPES)
def test_every_conversion(shape, device):
    x = counting(shape)
    for first, second in itertools.product(LAYOUTS, LAYOUTS):
        source = tk.Tensor(x).to(first, device)
        target = source.zeros_like(second)
        assert not any(memory_of(target))
        target.copy_from(source)
        for made in target, source.to(second), source.to(second, "cpu"):
            assert memory_of(made) == in_memory(x, second)
        assert memory_of(source, second) == in_memory(x, second)
        np.testing.assert_array_equal(np.asarray(target.to("NCHW")), x, strict=True)


@pytest.mark.parametrize("dtype", NUMERIC)
def test_every_element_type(dtype, device):
    x = counting((2, 5, 3, 1), dtype.numpy)
    moved = tk.Tensor(x, device=device).to("NC4HW4").to("NHWC")
    assert np.asarray(moved).dtype == moved.dtype == dtype.numpy
    assert memory_of(moved) == in_memory(x, "NHWC")
    assert tk.Tensor.zeros((2,), dtype.name, device=device).nbytes == 2 * dtype.itemsize


@pytest.mark.parametrize("layout", LAYOUTS)
def test_named_extents(layout):
    tensor = tk.Tensor(counting((2, 3, 4, 5))).to(layout)
    assert (tensor.batch, tensor.channel, tensor.height, tensor.width) == (2, 3, 4, 5)
    scalar = tk.Tensor.zeros((), layout=layout)
    assert (scalar.batch, scalar.channel, scalar.height, scalar.width, scalar.size) == (1,) * 5


@pytest.mark.parametrize("own", LAYOUTS)
@pytest.mark.parametrize("mapped", [None, *LAYOUTS])
def test_writing_through_a_map(own, mapped, device):
    x = counting((2, 3, 2, 2))
    tensor = tk.Tensor(x.copy()).to(own, device)
    with tensor.map("rw", mapped) as array:
        array += 100  # padding too, which must not stay
    assert memory_of(tensor) == in_memory(x + 100, own)
    with tensor.map("w", mapped) as array:
        array.flat[0] = -1
    assert memory_of(tensor) == [-1, *in_memory(x + 100, own)[1:]]
    with pytest.raises(ValueError, match="read-only"):
        array.flat[0] = 7


def test_a_map_for_reading_cannot_be_written(device):
    with tk.Tensor.zeros((2,), device=device).map("r") as array:
        assert not array.flags.writeable


def test_a_staged_write_is_dropped_after_an_exception(device):
    tensor = tk.Tensor.zeros((1, 2, 2, 2), device=device)

    def fail_half_way():
        with tensor.map("w", "NHWC") as array:
            array[...] = 1
            raise KeyError

    with pytest.raises(KeyError):
        fail_half_way()
    assert not np.asarray(tensor).any()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "duplicate",
    [tk.Tensor.clone, copy.copy, copy.deepcopy, lambda t: pickle.loads(pickle.dumps(t))],
)
def test_copies_share_nothing(duplicate, layout, device):
    x = counting((2, 5, 2, 1))
    tensor = tk.Tensor(x.copy()).to(layout, device)
    twin = duplicate(tensor)
    tensor.copy_from(tensor.zeros_like())
    assert (twin.layout, twin.device) == (layout, tensor.device)
    assert memory_of(twin) == in_memory(x, layout)


@pytest.mark.parametrize("layout", ["NHWC", "NC4HW4"])
def test_a_copy_between_tensors_that_share_memory(layout, device):
    x = counting((2, 8, 3, 3))
    source = tk.Tensor(x.copy(), device=device)
    shape = source.to(layout).shape
    target = tk.Tensor.from_address(source.address, shape, layout=layout, device=device)
    target.copy_from(source)
    assert memory_of(target) == in_memory(x, layout)


def test_a_copy_that_does_not_fit_is_refused(device):
    tensor = tk.Tensor.zeros((1, 3, 2, 4), device=device)
    with pytest.raises(tk.DTypeError, match="int32 elements cannot be copied to a float32"):
        tensor.copy_from(np.ones((1, 3, 2, 4), np.int32))
    with pytest.raises(tk.ShapeError, match=r"\[1, 3, 2, 4\] NHWC cannot be copied to one"):
        tensor.copy_from(tk.Tensor(counting((1, 3, 2, 4)), "NHWC"))
    with pytest.raises(tk.ShapeError):
        tensor.copy_from(np.float32(1))
    assert not np.asarray(tensor).any()


def test_printing_shows_the_elements_in_their_shape(device):
    tensor = tk.Tensor(np.int8([[1, 2, 3], [4, 5, 6]]), "NC4HW4", device)
    assert repr(tensor) == f"<Tensor int8[2, 3] NC4HW4 on {tensor.device}>"
    assert str(tensor) == f"int8[2, 3] NC4HW4 on {tensor.device}\n[[1 2 3]\n [4 5 6]]"


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: tk.Tensor([1.0], "CHWN"), "layout cannot be 'CHWN'; it may be NHWC, NCHW, NC4HW4"),
        (lambda: tk.Tensor([1.0]).to(device="tpu"), "device cannot be 'tpu'"),
        (lambda: tk.Tensor([1.0]).to(device=0), "device cannot be 0"),
        (lambda: tk.Tensor([1.0]).map("x").__enter__(), "mode cannot be 'x'"),
        (lambda: tk.Tensor([[1], [2, 3]]), "is not an array"),
        (lambda: tk.Tensor(["a"]), "element type str32 is not supported"),
        (lambda: tk.Tensor(None), "element type object is not supported"),
        (lambda: tk.Tensor.zeros((2, -1)), "none negative"),
        (lambda: tk.Tensor.zeros((2.5,)), "a shape must be whole numbers"),
        (lambda: tk.Tensor.zeros((2,), "float31"), "'float31' is not an element type"),
        (lambda: tk.Tensor.zeros((2**40, 2**40)), "no tensor of shape"),
        (lambda: tk.Tensor.zeros((2**28, 2**28)), "no tensor of shape"),
        (lambda: tk.Tensor([1.0]).restride((2**70,), (0,)), "no tensor of shape"),
        (lambda: tk.Tensor.zeros((2,), "f4,,"), "'f4,,' is not an element type"),
        (lambda: tk.Tensor.from_address(0, (2,)), "cannot lie at the address 0x0"),
        (lambda: tk.Tensor.from_address(4097, (2,)), "cannot lie at the address 0x1001"),
        (lambda: tk.Tensor.from_address("here", (2,)), "'here' is not an address"),
    ],
)
def test_bad_arguments_are_named(attempt, message):
    with pytest.raises(tk.Error, match=message):
        attempt()

import numpy as np
import pytest
from onnx_models import floats, model, result

import tensorkiln as tk

DOUBLE = model("(float[n, 4] x) => (y) { y = Add (x, x) }")


def unaligned(x):
    moved = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    moved[...] = x
    return moved


LAYOUTS = {
    "transposed": lambda x: x.T,
    "stepped": lambda x: np.tile(x, 2)[:, ::2],
    "reversed": lambda x: x[::-1, ::-1],
    "broadcast": lambda x: np.broadcast_to(x[0], x.shape),
    "read-only": lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    "big-endian": lambda x: x.astype(">f4"),
    "unaligned": unaligned,
    "subclass": np.ma.asarray,
}


@pytest.mark.parametrize("arrange", LAYOUTS.values(), ids=LAYOUTS)
def test_any_layout_is_read_rightly_beside_a_dense_array_of_its_shape(backend, arrange):
    program, dense = tk.compile(DOUBLE, backend), floats(4, 4)
    for x in [dense, arrange(dense), arrange(dense), dense]:
        assert result(program, x=x).tolist() == (2 * x).tolist()


def test_outputs_belong_to_the_caller(backend):
    text = """(float[2] x) => (x, same, stored, made, again) {
        same = Identity (x)
        made = Neg (x)
        again = Identity (made)
    }"""
    program, x = tk.compile(model(text, stored=np.float32([5, 6])), backend), np.float32([1, 2])
    first = program.run({"x": x})
    for array in first.values():
        array += 10
    second = program.run({"x": x})
    assert list(first) == ["x", "same", "stored", "made", "again"]
    assert [array[0] for array in first.values()] == [11, 11, 15, 9, 9]
    assert [array[0] for array in second.values()] == [1, 1, 5, -1, -1]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, r"input 'x' is missing; the model takes 'x': float32\[n, 4\]"),
        ({"X": floats(1, 4)}, "there is no input 'X'; input 'x' is missing"),
        ({"x": floats(1, 4), "z": 1}, "there is no input 'z'"),
        ({"x": np.zeros((1, 4))}, "input 'x' must be float32, not float64"),
        ({"x": floats(1, 5)}, r"input 'x' must be float32\[n, 4\], not float32\[1, 5\]"),
        ({"x": floats(4)}, r"must be float32\[n, 4\], not float32\[4\]"),
        ({"x": None}, "input 'x' must be float32, not object"),
        ({"x": [[1, 2], [3]]}, "input 'x' is not an array"),
        ({"x": [[1e99] * 4]}, "float32, which cannot hold 1e"),
        ([floats(1, 4)], "inputs must be a dict of arrays by name, not list"),
    ],
)
def test_a_wrong_input_is_named(backend, inputs, message):
    program = tk.compile(DOUBLE, backend)
    program.run({"x": floats(1, 4)})
    with pytest.raises(tk.InputError, match=message):
        program.run(inputs)


def test_python_numbers_are_converted_only_if_they_fit():
    program = tk.compile(model("(uint8 x) => (y) { y = Add (x, x) }"), "reference")
    assert repr(result(program, x=7)) == "array(14, dtype=uint8)"
    for wrong in 256, -1, 1.5, True, np.int64(7):
        with pytest.raises(tk.InputError, match="must be uint8"):
            result(program, x=wrong)


def test_hidden_elements_are_not_read():
    with pytest.raises(tk.InputError, match="mask"):
        tk.compile(DOUBLE).run({"x": np.ma.masked_less(floats(4, 4), 0)})

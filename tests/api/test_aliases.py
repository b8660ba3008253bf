"""`CompileOptions.aliases` in the driver: the cache, variants, restarts and other back ends."""

import pickle

import numpy as np
import pytest
from onnx_models import floats, model

import tensorkiln as tk
from tensorkiln.driver.compiled_model import CompiledModel
from tensorkiln.driver.compiler import compile_source
from tensorkiln.driver.donation import StateUpdate
from tensorkiln.driver.options import CompileOptions
from tensorkiln.driver.sources import open_source
from tensorkiln.runtime.cancellation import Cancellation

COUNTING = """(float[n] old, int64[1] i, float[m] x) => (y, new) {
    new = ScatterElements<reduction = "add">(old, i, one)  y = Sin(x) }"""


def compiled(text, aliases=(("new", "old"),), **options):
    options = CompileOptions(aliases=aliases, **options)
    source = open_source(model(text, one=np.float32([1])).SerializeToString())
    return CompiledModel(compile_source(source, options), options)


def feed(x=(0,), i=1):
    return {"old": np.zeros(3, np.float32), "i": np.array([i]), "x": np.float32(x)}


def assert_counts(counter, inputs, **options):
    for count in 1, 2:
        _, outputs = counter.run(inputs, **options)
        assert outputs["new"] is inputs["old"]
        assert inputs["old"].tolist() == [0, count, 0]
    return outputs


def test_the_cache_tells_aliases_apart_and_a_pickle_keeps_them():
    for _ in range(2):
        assert_counts(counter := compiled(COUNTING), feed())
        assert compiled(COUNTING, aliases=()).run(inputs := feed())[1]["new"].any()
        assert not inputs["old"].any()
    assert_counts(pickle.loads(pickle.dumps(counter)), feed())


def test_a_cache_entry_that_is_loaded_as_a_file_overwrites_nothing(cache_folder):
    compiled(COUNTING)
    with pytest.warns(tk.Notice, match="would overwrite its inputs"):
        program = tk.load_program(next(cache_folder.glob("*.kiln")))
    assert program.run(inputs := feed())["new"].any()
    assert not inputs["old"].any()


def test_the_state_is_updated_whichever_outputs_are_chosen(backend):
    counter = compiled(COUNTING, backend=backend)
    assert assert_counts(counter, feed(), outputs=("y",))["y"] == 0
    assert_counts(counter, feed(), outputs=("new",))
    offered = {"y": np.ones(1, np.float32), "new": np.ones(3, np.float32)}
    assert assert_counts(counter, feed(), into=offered)["y"] == 0


def test_a_gpu_copies_the_state_back(gpu):
    assert_counts(compiled(COUNTING, backend=gpu), feed())


def test_a_users_back_end_sees_the_state_of_its_moment():
    class Sines(tk.Backend):
        def takes(self, node):
            return node.op.name == "Sin"

        def compile(self, graph):
            return np.sin

    def step(x):
        return x.at[0].add(1), np.sin(x)

    engine, x = tk.Engine(), np.zeros(2)
    engine.add_backend("sines", Sines())
    new, sines = tk.jit(step, donate_argnums=0, backend="sines", engine=engine)(x)
    assert new is x
    assert (x.tolist(), sines.tolist()) == ([1, 0], [0, 0])


@pytest.mark.parametrize(
    "rest",
    [
        "z = Mul(x, total)  found = NonZero(z)  y = Squeeze(found)",  # a guess about data
        "z = Mul(x, total)  y = Squeeze(z)",  # and about an input's size
    ],
)
def test_a_run_that_starts_again_updates_once(backend, rest):
    text = COUNTING.replace("y = Sin(x)", f"total = ReduceSum(new)  {rest}")
    counter = compiled(text, backend=backend)
    for x, rank in ([1, 2], 1), ([3], 0), ([4, 5], 1), ([6], 0):
        assert assert_counts(counter, feed(x))["y"].ndim == rank
    assert counter.specialised


def test_a_specialised_variant_that_fails_late_is_not_run_again():
    text = """(float[n] old, int64[1] i, float[n] x) => (y, new) {
        new = ScatterElements<reduction = "add">(old, i, one)
        last = Gather(new, i)  size = Cast<to = 7>(last)  y = Reshape(x, size) }"""
    counter, inputs = compiled(text), feed()  # `x` is shorter than declared
    assert counter.run(inputs)[0] is not counter.default
    with pytest.raises(tk.ShapeError, match="cannot reshape"):
        counter.run(inputs)
    assert inputs["old"].tolist() == [0, 2, 0]


def test_an_output_of_another_shape_fails_before_any_write(backend):
    counter = compiled("(float[n] old, float[m] x) => (new) { new = Neg(x) }", backend=backend)
    old = np.zeros(99, np.float32)
    with pytest.raises(tk.ShapeError, match="new"):
        counter.run({"old": old, "x": floats(98)})
    assert not old.any()
    counter.run({"old": old, "x": floats(99)})
    assert (old == -floats(99)).all()


def test_what_cannot_be_aliased_is_refused():
    for aliases in [("z", "old")], [("new", "i")], [("new", "old"), ("y", "old")], [("new", "z")]:
        with pytest.raises(tk.OptionError):
            compiled(COUNTING, tuple(aliases))
    assert_counts(counter := compiled(COUNTING), feed())
    for old in np.zeros(6, np.float32)[::2], np.frombuffer(bytes(12), np.float32), [0, 0, 0]:
        with pytest.raises(tk.InputError, match="'old' is overwritten, so it must be"):
            counter.run(feed() | {"old": old})


def test_a_run_that_is_cancelled_at_its_start_leaves_the_state_usable(backend):
    counter, inputs, cancellation = compiled(COUNTING, backend=backend), feed(), Cancellation()
    state = {"old": inputs["old"]}
    cancellation.request()
    with pytest.raises(tk.Cancelled, match=r"cancelled$"):  # noqa: SIM117
        with StateUpdate(state, inputs, "refill it", cancellation) as update:
            counter.run(inputs, update)
    with StateUpdate(state, inputs, "refill it") as update:
        assert_counts(counter, inputs, cancellation=update)


def test_new_sizes_are_checked_without_the_slow_path(monkeypatch):
    def function(x, y):
        return x + y

    traced = tk.jit(function, free={"x": {0: "n"}, "y": {0: "n"}})
    program = tk.compile(traced.graph(floats(2, 3), floats(2, 3)))
    for run in traced, lambda x, y: program.run({"x": x, "y": y})["output"]:
        run(floats(2, 3), floats(2, 3))
        with pytest.raises(tk.InputError, match="the size n is 4 in input 'x', but 5"):
            run(floats(4, 3), floats(5, 3))
        with monkeypatch.context() as patch:
            patch.delattr(CompiledModel, "_check_and_run")
            assert (run(floats(4, 3), floats(4, 3)) == 2 * floats(4, 3)).all()
    assert traced(floats(2, 4), floats(2, 4)).shape == (2, 4)
    with pytest.raises(tk.InputError, match="must be float32"):
        program.run({"x": floats(2, 4), "y": floats(2, 4)})

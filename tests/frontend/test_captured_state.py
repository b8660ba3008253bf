"""A compiled function follows the Python state that it reads, as the plain function does."""

import collections
import contextvars
import dataclasses
import enum
import functools
import gc
import operator
import threading
import types
import weakref

import numpy as np
import pytest
from traced import assert_same, normal

import tensorkiln as tk
from tensorkiln.driver.jit import function as jit_function

X = np.arange(1.0, 4)
SCALE = np.ones(3)
RATE_OF = operator.attrgetter("rate")


@pytest.fixture
def compiles(monkeypatch):
    """The inputs' names, for each graph that is compiled."""
    seen, build = [], jit_function.compile_source

    def counted(source, *others):
        seen.append([x.name for x in source.graph().inputs])
        return build(source, *others)

    monkeypatch.setattr(jit_function, "compile_source", counted)
    return seen


class Slotted:
    __slots__ = ("w",)


class Delegating:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


class Defaulting:
    def __getattr__(self, name):
        return 1.0


@dataclasses.dataclass(frozen=True)
class Settings:
    rate: float


class Mode(enum.Enum):
    fast = 1
    slow = 2


class Layer:
    shift = 0.0

    def __init__(self):
        self.w = np.ones(3)

    def __call__(self, x):
        return x * self.w + self.shift


def scaled(x):
    return x * SCALE


def matched(layer, x):
    match layer:
        case Layer(w=factor):
            return x * factor


def new_model():
    class Base:
        gain = 1.0

    class Model(Base):
        @property
        def doubled(self):
            return self._hidden * 2

        @functools.cached_property
        def cached(self):
            return np.ones(3)

        def activation(self, x):
            return x

        @tk.jit(backend="reference")
        def apply(self, x, read):
            return read(self, x)

    model, slotted = Model(), Slotted()
    slotted.w = np.ones(3)
    vars(model).update(
        w=np.ones(3),
        _hidden=np.ones(3),
        big=np.ones((200, 200)),
        rate=0.0,
        count=1,
        training=False,
        bias=None,
        mode=Mode.fast,
        settings=Settings(1.0),
        function=np.tanh,
        layers=[Layer(), Layer()],
        table={"a": [np.ones(3)]},
        numbers=list(range(40)),
        examples=[(X, number) for number in range(2000)],
        chosen={"a"},
        slotted=slotted,
        space=types.SimpleNamespace(w=np.ones(3)),
        chained=collections.ChainMap({"w": np.ones(3)}),
        proxy=Delegating(Layer()),
        partial=functools.partial(np.multiply, np.ones(3)),
        tensor=tk.Tensor(np.ones(3)),
        optimizer=tk.SGD(0.5),
        variable=contextvars.ContextVar("gain"),
        objects=np.array([Layer()]),
        defaults=Defaulting(),
    )
    model.layers[0].parent = model
    model.weak, model.weak_proxy = weakref.ref(model.layers[0]), weakref.proxy(model.layers[1])
    model.dead_proxy, model.local = weakref.proxy(Layer()), threading.local()
    model.local.w = np.ones(3)
    model.variable.set(1.0)
    return model


CHANGES = {
    "self.w = self.w * 5": lambda self, x: x * self.w,
    "self.w -= 3": lambda self, x: x * np.exp(self.w),
    "self.w[1] = 7": lambda self, x: x * float(self.w[1]),
    "self.w = np.ones((2, 3), np.float32)": lambda self, x: x * self.w,
    "self.big[7, 1] = 9": lambda self, x: x * self.big[7, :3],
    "self.big = self.big + 1": lambda self, x: x * self.big[7, :3],
    "self._hidden = X": lambda self, x: x * self.doubled,
    "self.cached = X": lambda self, x: x * self.cached,
    "self.rate = 0.5": lambda self, x: x * self.rate,
    "self.rate = -0.0": lambda self, x: np.copysign(x, self.rate),
    "self.count = 2": lambda self, x: x[: self.count],
    "self.count += 1": lambda self, x: x * len(range(tk.ops.asarray(self.count))),
    "self.training = True": lambda self, x: x / 2 if self.training else x,
    "self.bias = X": lambda self, x: x if self.bias is None else x + self.bias,
    "self.extra = X": lambda self, x: x + getattr(self, "extra", 0),
    "self.mode = Mode.slow": lambda self, x: x if self.mode is Mode.fast else -x,
    "self.settings = Settings(2.0)": lambda self, x: x if self.settings == Settings(1.0) else -x,
    "self.function = np.sin": lambda self, x: self.function(x),
    "self.gain = 3.0": lambda self, x: x * self.gain,
    "type(self).gain = 3.0": lambda self, x: x * self.gain,
    "type(self).__base__.gain = 3.0": lambda self, x: x * self.gain,
    "self.activation = np.sin": lambda self, x: self.activation(x),
    "self.layers[1].w = X": lambda self, x: self.layers[1](x),
    "self.layers[1].shift = 2.0": lambda self, x: self.layers[1](x),
    "self.layers.append(np.sin)": lambda self, x: sum(layer(x) for layer in self.layers),
    "self.table['a'][0] = X": lambda self, x: x * self.table["a"][0],
    "self.table['b'] = [X]": lambda self, x: x + sum(it[0] for it in self.table.values()),
    "self.numbers[30] = 0": lambda self, x: x * sum(self.numbers),
    "self.examples.pop()": lambda self, x: x / len(self.examples),
    "self.examples[5] = (X, 0)": lambda self, x: x * self.examples[5][1],
    "self.chosen.add('b')": lambda self, x: -x if "b" in self.chosen else x,
    "self.slotted.w = X": lambda self, x: x * self.slotted.w,
    "self.space.w = X": lambda self, x: x * self.space.w,
    "self.chained['w'] = X": lambda self, x: x * self.chained["w"],
    "self.proxy.inner.w = X": lambda self, x: x * self.proxy.w,
    "self.weak().w = X": lambda self, x: x * self.weak().w,
    "self.weak_proxy.w = X": lambda self, x: x * self.weak_proxy.w,
    "self.local.w = X": lambda self, x: x * self.local.w,
    "self.variable.set(2.0)": lambda self, x: x * self.variable.get(),
    "self.objects[0].w = X": lambda self, x: self.objects[0](x),
    "self.defaults.gain = 2.0": lambda self, x: x * self.defaults.gain,
    "self.rate = 2.0": lambda self, x: x * RATE_OF(self),
    "self.rate = 3.0": lambda self, x: x * getattr(self, "ra" + "TE".lower()),
    "self.space.extra = 0": lambda self, x: x if hasattr(self.space, "extra") else -x,
    "self.layers[0].w = X": lambda self, x: matched(self.layers[0], x),
    "self.partial.args[0][0] = 4": lambda self, x: self.partial(x),
    "np.asarray(self.tensor)[0] = 4": lambda self, x: x * np.asarray(self.tensor),
    "self.optimizer = tk.SGD(0.25)": lambda self, x: self.optimizer.step(x, x)[0],
    "self.layers[0].w *= 2": lambda self, x: tk.grad(lambda x: self.layers[0](x).sum())(x),
    "self.w *= 2": lambda self, x: tk.switch(x[0] > 0, [np.sin, lambda x: x * self.w], x),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_method_follows_its_object(change):
    model, read = new_model(), CHANGES[change]
    before = [model.apply(X, read) for _ in range(2)][-1]
    exec(change, globals(), {"self": model})
    wanted = read(model, X)
    assert not np.array_equal(before, wanted)
    for _ in range(2):
        assert_same(model.apply(X, read), wanted)


def test_closures_globals_defaults_and_other_functions(monkeypatch):
    w, default, layer, module = np.ones(3), np.ones(3), Layer(), types.ModuleType("settings")
    module.offset = 0
    inner = tk.jit(lambda x: x * w)
    slope = tk.grad(lambda x: scaled(x).sum())

    def plain(x, layer, factor=default):
        return inner(x) * factor + slope(x) + layer(x) + module.offset

    def rebind():
        nonlocal w
        w = X.copy()

    compiled, last = tk.jit(plain), None
    for change in (
        lambda: None,
        rebind,
        lambda: default.fill(2),
        lambda: monkeypatch.setitem(globals(), "SCALE", X.copy()),
        lambda: setattr(module, "offset", 4),
        lambda: setattr(layer, "w", X),
    ):
        change()
        wanted = X * w * default + SCALE + layer(X) + module.offset
        assert not np.array_equal(wanted, last)
        assert_same(last := compiled(X, layer), wanted)
        assert_same(compiled.run_async(X, layer).wait(), wanted)
        assert_same(compiled.program(X, layer).run({"x": X})["output"], wanted)


def test_a_training_loop_compiles_twice_and_keeps_what_is_fixed_constant(compiles):
    class Model:
        def __init__(self):
            self.fixed, self.w, self.rate = normal(3, 4), normal(4), 0.1

        @tk.jit
        def step(self, x):
            return self.rate * tk.grad(lambda w: (x @ self.fixed @ w) ** 2)(self.w)

    model = Model()
    for number in range(6):
        features = X @ model.fixed
        step = model.step(X)
        assert_same(step, model.rate * 2 * (features @ model.w) * features)
        model.rate *= 0.9
        if number % 2:
            model.w -= step
        else:
            model.w = model.w - step
    assert list(map(len, compiles)) == [1, 3]


def test_a_flag_that_goes_back_and_forth_compiles_once_for_each_side(compiles):
    model, read = new_model(), CHANGES["self.training = True"]
    for model.training in 3 * [False, True]:
        assert_same(model.apply(X, read), read(model, X))
    assert len(compiles) == 2


def test_state_that_is_not_read_and_counters_cost_no_trace():
    class Model(Layer):
        @tk.jit(backend="reference")
        def apply(self, x):
            self.traces += 1
            log.append(x)
            return self(x) + getattr(self, "bias", 0) if hasattr(x, "shape") else x

    model, log = Model(), []
    model.traces = 0
    for number in range(6):
        model.loss, model.w = number, np.ones(3)
        model.apply(X[: 1 + number % 2 * 2])
    assert model.traces == len(log) == 2


def test_weights_that_the_first_trace_makes_are_followed():
    weights = {}
    function = tk.jit(lambda x: x * weights.setdefault("w", np.ones(3)), backend="reference")
    function(X)
    weights["w"] = X
    assert_same(function(X), X * X)


@pytest.mark.parametrize("kind", [Layer, Slotted])
def test_instances_are_not_kept_alive_or_confused(kind):
    apply = tk.jit(lambda self, x: x * self.w, backend="reference")
    for number in range(4):
        model = kind()
        model.w = np.full(10_000, float(number))
        assert_same(apply(model, X[:1]), model.w)
        weights, program = weakref.ref(model.w), weakref.ref(apply.program(model, X[:1]))
        del model
        assert weights() is None
        assert program() is None or kind is Slotted


def test_an_instance_in_a_cycle_is_collected():
    model = new_model()
    model.apply(X, lambda self, x: self.layers[0].parent.layers[1](x))
    reference, kind = weakref.ref(model), type(model)
    del model
    gc.collect()
    assert reference() is None
    assert kind.apply


def test_one_element_of_a_large_array_is_followed_on_every_call():
    layer = types.SimpleNamespace(w=np.ones(100_000))
    function = tk.jit(lambda x: x * layer.w[1], backend="reference")
    for number in range(2, 5):
        for _ in range(30):
            function(X)
        layer.w[1] = number
        assert_same(function(X), number * X)


def test_a_large_read_only_array_is_followed_once_it_can_be_written():
    layer = types.SimpleNamespace(w=np.ones(100_000))
    layer.w.flags.writeable = False
    function = tk.jit(lambda x: x * layer.w[1], backend="reference")
    function(X)
    layer.w.flags.writeable = True
    layer.w[1] = 2
    assert_same(function(X), 2 * X)


def test_a_closed_over_array_is_followed_if_an_object_holds_it_too():
    weights, layer = [np.ones(3)], Layer()
    layer.weights = weights
    function = tk.jit(lambda x: weights[0] * x + layer.weights[0], backend="reference")
    function(X)
    weights[0] *= 2
    assert_same(function(X), 2 * X + 2)


def test_a_graph_that_is_edited_or_replaced():
    models = [tk.jit(np.sin).graph(X)]
    function = tk.jit(lambda x: models[0](x)["output"], backend="reference")
    function(X)
    models[0] = tk.jit(np.cos).graph(X)
    assert_same(function(X), np.cos(X))
    tk.rewrite(next(iter(models[0])), np.tanh)
    assert_same(function(X), np.tanh(X))


def test_a_users_operator_that_reads_a_variable():
    @tk.operator
    class Amplify(tk.Op):
        def infer(self, x):
            return x

        def reference(self, x):
            return x * gain

        def decompose(self, x):
            return x * gain

    function = tk.jit(lambda x: Amplify()(x))
    for gain in 2, 3:
        assert_same(function(X), gain * X)


def test_eager_loops_and_branches_see_changes():
    layer = Layer()
    for layer.w, layer.shift in (X, 0.0), (2 * X, 0.0), (2 * X, 1.0):
        assert_same(tk.switch(1, [np.sin, layer], X), layer(X))
        looped = tk.while_loop(lambda it: it[0] < 1, lambda it: (it[0] + 1, layer(it[1])), (0, X))
        assert_same(looped[1], layer(X))

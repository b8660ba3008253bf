"""Families of graphs with about `n` parts, for seeing how the work of a compile grows."""

import numpy as np
from onnx_models import model

import tensorkiln as tk
from tensorkiln import ops

FAMILIES = {}  # by name, a function from `n` to a graph or an ONNX model

_CONSTANTS = {
    **{name: np.array([n]) for name, n in [("zero", 0), ("one", 1), ("two", 2), ("last", -1)]},
    "far": np.array([2**62]),
    "trips": np.array(2),
    "yes": np.array(True),
    "pads": np.array([1, 0, 2, 0]),
    "tiles": np.array([1, 1, 5]),
    "weights": np.eye(4, dtype=np.float32),
}


def each(n, text, separator=" "):
    """In `text`, @ is the number of the part, and $ that of the next."""
    return separator.join(text.replace("@", str(k)).replace("$", str(k + 1)) for k in range(n))


def listed(n, text):
    return each(n, text, ", ")


def from_text(write, name=None):
    def family(n):
        text = write(n)
        return model(text, **{name: it for name, it in _CONSTANTS.items() if name in text})

    FAMILIES[name or write.__name__] = family


# Chains


def chain(name, step, first="float[N,4] x0", extra=""):
    def write(n):
        inputs = f"{first}, {listed(n, extra)}" if extra else first
        return f"({inputs}) => (y) {{{each(n, step)} y = Neg(x{n})}}"

    from_text(write, name)


_SIGNAL = "float[B,4,N] x0"
_BODY = "body = b (int64 i@, bool c@, s@) => (c@, t@)"

chain("smoothing", "a@ = Slice(x@, one, far) b@ = Slice(x@, zero, last) x$ = Add(a@, b@)")
chain("stepped_slices", "a@ = Slice(x@, one, last, zero, two) x$ = Relu(a@)")
chain("backward_slices", "a@ = Slice(x@, last, zero, zero, last) x$ = Relu(a@)")
chain(
    "pools",
    "a@ = Tile(x@, tiles) x$ = MaxPool<kernel_shape=[3], strides=[4]>(a@)",
    _SIGNAL,
)
chain("shuffles", "s@ = Shape(x@) t@ = Transpose(x@) x$ = Reshape(t@, s@)", "float[N,M] x0")
chain("appends", "x$ = Concat<axis=0>(x@, z@)", extra="float[M@,4] z@")
chain("broadcasts", "x$ = Add(x@, z@)", extra="float[M@,4] z@")
chain("residuals", "a@ = MatMul(x@, weights) b@ = Relu(a@) x$ = Add(x@, b@)")
chain("growing_loops", f"x$ = Loop(trips, yes, x@) <{_BODY} {{t@ = Pad(s@, pads)}}>")
chain(
    "guessed_ranks",
    "m@ = ReduceMax<keepdims=0>(x@) c@ = IsNaN(m@) v@ = If(c@) <else_branch = a () => (t@) "
    "{t@ = Sin(x@)}, then_branch = b () => (e@) {e@ = Unsqueeze(x@, zero)}> x$ = Neg(v@)",
)


# Fans


@from_text
def wide_concat(n):
    return f"({listed(n, 'float[N@,M@] x@')}) => (y) {{y = Concat<axis=0>({listed(n, 'x@')})}}"


@from_text
def split_by_data(n):
    parts = listed(n, "y@")
    return f"(float[N,4] x, int64[{n}] k) => ({parts}) {{{parts} = Split(x, k)}}"


@from_text
def every_view_an_output(n):
    steps = each(n, "x$ = Slice(x@, one, far) y@ = Sin(x$)")
    return f"(float[N] x0) => ({listed(n, 'y@')}) {{{steps}}}"


@from_text
def shift_register(n):
    """Each state takes the size of the one before it, and only the first grows."""
    body = f"(int64 i, bool c, {listed(n + 1, 's@')}) => (c, t, {listed(n, 't@')})"
    steps = f"t = Pad(s0, pads) {each(n, 't@ = Sin(s@)')}"
    loop = f"Loop(trips, yes, {listed(n + 1, 'x')}) <body = b {body} {{{steps}}}>"
    return f"(float[N,4] x) => (y{n}) {{{listed(n + 1, 'y@')} = {loop}}}"


# Nests


def nest(name, level):
    """`level` gives t@ from s@, and has % where the next level goes."""

    def write(depth):
        text = "%"
        for k in range(depth):
            text = text.replace("%", level.replace("@", str(k)).replace("$", str(k + 1)))
        text = text.replace("%", f"t{depth} = Relu(s{depth})")
        return f"(float[N,4] s0) => (t0) {{{text}}}"

    from_text(write, f"nested_{name}")


_COLLECTS = (
    "e@ = SequenceEmpty() q@ = Loop(trips, yes, e@) <body = b (int64 i@, bool c@, p@) => (c@, u@) "
    "{s$ = Sin(s@) % u@ = SequenceInsert(p@, t$)}> t@ = ConcatFromSequence<axis=0>(q@)"
)
nest("short_sequences", _COLLECTS)
nest("long_sequences", "k@ = Size(s0) " + _COLLECTS.replace("trips", "k@"))
nest(
    "ranks",
    "n@ = Size(s@) c@ = Greater(n@, trips) v@ = If(c@) <then_branch = a () => (t$) "
    "{s$ = Sin(s@) %}, else_branch = b () => (e@) {e@ = Unsqueeze(s@, zero)}> t@ = Neg(v@)",
)


# Traced functions


def traced(function):
    def family(n):
        jitted = tk.jit(lambda x: function(n, x), free={"x": 0})
        return jitted.graph(np.ones((5, 4), np.float32))

    FAMILIES[f"traced_{function.__name__}"] = family


def repeated(step, n, x):
    for _ in range(n):
        x = step(x)
    return x


@traced
def tails(n, x):
    return repeated(lambda y: ops.sin(y[-9:][::-1][1:]), n, x)


@traced
def gradient_of_smoothing(n, x):
    return tk.grad(lambda y: ops.sin(repeated(lambda z: z[1:] + z[:-1], n, y)).sum())(x)


@traced
def live_buffers(n, x):
    """They differ in size, and each is read at the start and at the end."""
    parts = [ops.cumsum(x[k:], 0) for k in range(n)]
    total = sum(part.max() for part in parts)
    return sum((part * total).min() for part in parts)

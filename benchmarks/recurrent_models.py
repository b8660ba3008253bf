"""LSTMs in the form that tf2onnx gives a masked Keras layer, and a tagger of characters."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx
from operator_cases import Case, floats, integers, stored

CHARACTERS, TAGS, WIDTH = 44, 16, 400


def exported_lstm(name: str, x: str, mask: str, joined: bool = False) -> str:
    """A Loop over `x` and `mask`, which are time-major. Its weights are `{name}_w`, `_u` and `_b`.

    The weights are loop state, the condition compares floats, and the mask selects by arithmetic.
    TensorFlow 1's cells have one matrix for the `joined` input and state.
    """
    products = (
        "rows = Concat<axis=1>(row, h) both = Concat<axis=0>(w, u) sums = MatMul(rows, both)"
        if joined
        else "from_x = MatMul(row, w) from_h = MatMul(h, u) sums = Add(from_x, from_h)"
    )
    return f"""
        {name}_shape = Shape({x}) {name}_first = Constant<value_int=0>()
        {name}_steps = Gather({name}_shape, {name}_first) {name}_end = Cast<to=1>({name}_steps)
        {name}_go = Less({name}_first, {name}_steps) {name}_start = Cast<to=6>({name}_first)
        {name}_batch = Shape<start=1, end=2>({x}) {name}_width = Shape<end=1>({name}_u)
        {name}_size = Concat<axis=0>({name}_batch, {name}_width)
        {name}_zeros = ConstantOfShape({name}_size)
        {name}_t, {name}_h, {name}_c, {name}_w2, {name}_u2, {name}_b2, {name} = Loop(
            "", {name}_go, {name}_start, {name}_zeros, {name}_zeros, {name}_w, {name}_u, {name}_b
        ) <body = cell (int64 n, bool go, int32 t, float[?, ?] h, float[?, ?] c,
                        float[?, ?] w, float[?, ?] u, float[?] b)
            => (bool again, int32 t2, float[?, ?] h2, float[?, ?] c2,
                float[?, ?] w2, float[?, ?] u2, float[?] b2, float[?, ?] item) {{
            row = Gather({x}, t) {products} gates = Add(sums, b)
            i, f, g, o = Split<axis=1, num_outputs=4>(gates)
            si = Sigmoid(i) sf = Sigmoid(f) tg = Tanh(g) so = Sigmoid(o)
            kept = Mul(sf, c) added = Mul(si, tg) cell = Add(kept, added)
            squashed = Tanh(cell) hidden = Mul(so, squashed)
            live = Gather({mask}, t) dead = Not(live) on = Cast<to=1>(live) off = Cast<to=1>(dead)
            new_h = Mul(on, hidden) old_h = Mul(off, h) h2 = Add(new_h, old_h)
            new_c = Mul(on, cell) old_c = Mul(off, c) c2 = Add(new_c, old_c)
            one = Constant<value=int32 {{1}}>() t2 = Add(t, one)
            time = Cast<to=1>(t2) again = Less(time, {name}_end)
            w2 = Identity(w) u2 = Identity(u) b2 = Identity(b) item = Identity(h2) }}>"""


def lstm_weights(name: str, inputs: int, hidden: int) -> dict[str, object]:
    shapes = {"w": (inputs, 4 * hidden), "u": (hidden, 4 * hidden), "b": (4 * hidden,)}
    return {f"{name}_{it}": stored(floats(*shapes[it], scale=hidden**-0.5)) for it in shapes}


def _tagger() -> Case:
    text = f"""steps = Transpose(ids) x = Gather(table, steps) padding = Equal(steps, zero)
        present = Not(padding) mask = Unsqueeze(present, last)
        xb = Slice(x, last, before, first, last) maskb = Slice(mask, last, before, first, last)
        {exported_lstm("ahead", "x", "mask")} {exported_lstm("back", "xb", "maskb")}
        behind = Slice(back, last, before, first, last) sum = Add(ahead, behind)
        scores = MatMul(sum, head) tags = Transpose<perm=[1, 0, 2]>(scores)"""
    return Case(
        text,
        ids=integers("1", "128", low=1, high=CHARACTERS),
        table=stored(floats(CHARACTERS, WIDTH)),
        head=stored(floats(WIDTH, TAGS)),
        outputs=["tags"],
        zero=0,
        first=[0],
        last=[-1],
        before=[-(2**62)],
        **lstm_weights("ahead", WIDTH, WIDTH),
        **lstm_weights("back", WIDTH, WIDTH),
    )


def write_tagger(path: Path) -> None:
    onnx.save(_tagger().build()[0], path)


def tagger_inputs() -> dict[str, np.ndarray]:
    return _tagger().build()[1]

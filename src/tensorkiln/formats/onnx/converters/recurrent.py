"""RNN, GRU and LSTM: one product for all the steps' inputs, then a loop over time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from tensorkiln.errors import ShapeError
from tensorkiln.formats.onnx.context import NodeContext, choice
from tensorkiln.formats.onnx.converters.activations import named_activation
from tensorkiln.formats.onnx.converters.indexing import reversed_in_time
from tensorkiln.formats.onnx.converters.integer_products import dynamic_product
from tensorkiln.formats.onnx.converters.loops import Capture, emit_counted_loop
from tensorkiln.formats.onnx.converters.requirements import with_shape
from tensorkiln.formats.onnx.registry import MICROSOFT, converts
from tensorkiln.formats.onnx.schemas import Schema
from tensorkiln.formats.onnx.scopes import Scope
from tensorkiln.graph import guards, sizes
from tensorkiln.operators import Term
from tensorkiln.operators.terms import stack
from tensorkiln.tensor.dtypes import DType

Activation: TypeAlias = Callable[[Term], Term]

_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_DEFAULT_ACTIVATIONS = {
    "RNN": ["Tanh"],
    "GRU": ["Sigmoid", "Tanh"],
    "LSTM": ["Sigmoid", "Tanh", "Tanh"],
}
_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[Activation]:
    remaining = (iter(alphas), iter(betas))

    def bound(name: str) -> Activation:
        function, defaults = named_activation(name)
        parameters = list(map(next, remaining, defaults))
        return lambda x: function(x, *parameters)

    return list(map(bound, names))


@dataclass(frozen=True)
class _Weights:
    """One direction's matrix, `[inputs, gates * hidden]`."""

    matrix: Term
    quantization: tuple[Term, ...] = ()  # a scale and a zero point, if the matrix is of bytes

    @staticmethod
    def of_direction(number: int, stored: Term, quantization: Sequence[Term]) -> _Weights:
        """Floats are stored transposed, and bytes are not."""
        if not quantization:
            return _Weights(stored.widened().at(0, number).transposed())
        (scale, zero), (directions, _, width) = quantization, stored.shape
        shape = (directions, width) if scale.rank > 1 else (directions,)
        parameters = with_shape(scale, shape, "a scale"), with_shape(zero, shape, "a zero point")
        return _Weights(stored, parameters).map(lambda it: it.at(0, number))

    def map(self, change: Callable[[Term], Term]) -> _Weights:
        return _Weights(change(self.matrix), tuple(map(change, self.quantization)))

    def project(self, x: Term) -> Term:
        if self.quantization:
            return dynamic_product(x, self.matrix, *self.quantization)
        return x @ self.matrix


@dataclass(frozen=True)
class _Cell:
    """One direction's weights and options. A step takes the projected input and the state."""

    kind: str
    recurrence: _Weights
    bias: Term  # the recurrence's
    peepholes: Term | None
    functions: list[Activation]
    clip: float | None
    input_forget: bool
    linear_before_reset: bool

    def step(self, capture: Capture, projection: Term, state: list[Term]) -> list[Term]:
        if self.kind == "LSTM":
            return self._lstm(capture, projection, *state)
        return (self._gru if self.kind == "GRU" else self._rnn)(capture, projection, *state)

    def _gates(self, x: Term, first: int, count: int = 1) -> Term:
        hidden = self.recurrence.matrix.shape[0]
        return x.slice(-1, first * hidden, count * hidden)

    def _activate(self, number: int, x: Term) -> Term:
        return self.functions[number](x if self.clip is None else x.clip(-self.clip, self.clip))

    def _recur(self, capture: Capture, h: Term, first: int, count: int) -> Term:
        weights = self.recurrence.map(capture)
        if not weights.quantization:  # only an LSTM is quantised, and it takes all gates at once
            weights = _Weights(self._gates(weights.matrix, first, count))
        return weights.project(h) + self._gates(capture(self.bias), first, count)

    def _rnn(self, capture: Capture, projection: Term, h: Term) -> list[Term]:
        return [self._activate(0, projection + self._recur(capture, h, 0, 1))]

    def _gru(self, capture: Capture, projection: Term, h: Term) -> list[Term]:
        recurred = self._recur(capture, h, 0, 3 if self.linear_before_reset else 2)
        update, reset = (
            self._activate(0, self._gates(projection, gate) + self._gates(recurred, gate))
            for gate in (0, 1)
        )
        if self.linear_before_reset:
            memory = reset * self._gates(recurred, 2)
        else:
            memory = self._recur(capture, reset * h, 2, 1)
        return [(1 - update) * self._activate(1, self._gates(projection, 2) + memory) + update * h]

    def _lstm(self, capture: Capture, projection: Term, h: Term, c: Term) -> list[Term]:
        total = self._recur(capture, h, 0, 4) + projection

        def gate(number: int, cell: Term) -> Term:
            x = self._gates(total, number)
            if self.peepholes is not None:
                x = x + self._gates(capture(self.peepholes), number) * cell
            return self._activate(0, x)

        input_gate = gate(0, c)
        forget_gate = 1 - input_gate if self.input_forget else gate(2, c)
        c = forget_gate * c + input_gate * self._activate(1, self._gates(total, 3))
        return [gate(1, c) * self.functions[2](c), c]


@converts("RNN", "GRU", "LSTM")
@converts(
    "DynamicQuantizeLSTM",
    domain=MICROSOFT,
    schema=Schema.parse(
        inputs="X: float, W: TW, R: TR, B?: float, sequence_lens?: int32, initial_h?: float,"
        "initial_c?: float, P?: float,"
        "W_scale: float, W_zero_point: TW, R_scale: float, R_zero_point: TR",
        outputs="Y?, Y_h?, Y_c?",
        attributes="direction: string = 'forward', activations?: strings, clip?: float,"
        "activation_alpha?: floats, activation_beta?: floats, hidden_size?: int,"
        "input_forget: int = 0",
        types="TW: uint8 | int8, TR: uint8 | int8",
    ),
)
def recurrent(
    ctx: NodeContext,
    x: Term,
    w: Term,
    r: Term,
    bias: Term | None = None,
    lengths: Term | None = None,
    initial_h: Term | None = None,
    initial_c: Term | None = None,
    peepholes: Term | None = None,
    *quantization: Term,
    direction: str,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    hidden_size: int | None = None,
    layout: int = 0,
    input_forget: int = 0,
    linear_before_reset: int = 0,
) -> tuple[Term, ...]:
    kind = ctx.op_type.removeprefix("DynamicQuantize")
    backwards = choice(_BACKWARDS, direction, "the direction")
    for term, role in (x, "the input"), (w, "the weights"), (r, "the recurrence"):
        term.type.require_rank(3, role)
    steps = (x.transpose(1, 0, 2) if layout else x).widened()
    hidden, each = r.shape[1 if quantization else 2], len(_DEFAULT_ACTIVATIONS[kind])
    if hidden_size is not None:
        ctx.writer.require(guards.equal(hidden, hidden_size, "the hidden size is {}, not {}"))
    width = _GATES[kind] * hidden
    if quantization:
        w = with_shape(w, (len(backwards), w.shape[1], width), "the weights")
        r = with_shape(r, (len(backwards), hidden, width), "the recurrence")
    names = activations or _DEFAULT_ACTIVATIONS[kind] * len(backwards)
    functions = _activations(names, activation_alpha, activation_beta)
    if len(functions) < each * len(backwards):
        raise ShapeError(f"it needs {each * len(backwards)} activations, not {len(functions)}")
    biases = (bias or x.coerce(0).expand((len(backwards), 2 * width))).widened()
    initial = [initial_h, initial_c] if kind == "LSTM" else [initial_h]
    runs, length = [], steps.shape[0]
    if lengths is not None and length != 1:  # no step is taken beyond the longest sequence
        longest = ctx.size(lengths.astype(DType.int64).max(range(lengths.rank)))
        steps = steps.slice(0, 0, ctx.dimension(sizes.clamp(longest, 0, length)))
    for number, backward in enumerate(backwards):
        cell = _Cell(
            kind,
            _Weights.of_direction(number, r, quantization[2:]),
            biases.at(0, number).slice(0, width, width),
            peepholes.widened().at(0, number) if peepholes else None,
            functions[number * each :],
            clip,
            bool(input_forget),
            bool(linear_before_reset),
        )
        weights = _Weights.of_direction(number, w, quantization[:2])
        ordered = partial(_in_time_order, lengths=lengths, backward=backward)
        projected = weights.project(ordered(steps)) + biases.at(0, number).slice(0, 0, width)
        state = [it.widened().at(layout, number) if it else steps.coerce(0) for it in initial]
        state = [it.expand((steps.shape[1], hidden)) for it in state]
        *last, made = _over_time(ctx, cell, projected, state, lengths)
        runs.append([*last, ordered(made).pad_axis(0, 0, length - steps.shape[0])])
    *finals, outputs = zip(*runs, strict=True)
    y = stack(outputs, 1).transpose(2, 0, 1, 3) if layout else stack(outputs, 1)
    return y.astype(x.dtype), *(stack(it, layout).astype(x.dtype) for it in finals)


def _in_time_order(x: Term, lengths: Term | None, backward: bool) -> Term:
    if not backward:
        return x
    return x.flip(0) if lengths is None else reversed_in_time(x, lengths, 0)


def _over_time(
    ctx: NodeContext, cell: _Cell, projection: Term, state: list[Term], lengths: Term | None
) -> list[Term]:
    """The final state, then the outputs. Past a sequence's length, its state is unchanged."""

    def step(scope: Scope, capture: Capture, counter: Term, old: list[Term]) -> list[Term]:
        new = cell.step(capture, capture(projection).gather(counter), old)
        if lengths is None:
            return [*new, new[0]]
        live = counter < capture(lengths).astype(DType.int64).unsqueeze(1)
        return [*map(live.where, new, old), live.where(new[0], 0)]

    *finals, outputs = emit_counted_loop(ctx, projection.shape[0], state, step)
    if lengths is not None:
        finals = [(lengths.unsqueeze(1) > 0).where(final, 0) for final in finals]
    return [*finals, outputs]

"""Recurrent layers, and loops: for one sequence, which waits on the weights, and for a batch."""

from recurrent_models import exported_lstm, lstm_weights

from operator_cases import Case, flags, floats, integers, stored

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def layer(kind: str, hidden: int, batch: int, options: str = "", ragged: bool = False) -> Case:
    directions, steps = 1 + ("bidirectional" in options), 100 if batch == 1 else 25
    inputs, width = min(hidden, 256), GATES[kind] * hidden
    lengths = {"lengths": integers(str(batch), low=5, high=20, dtype="int32")} if ragged else {}
    operands = ", ".join(["x, w, r, b", *lengths])
    return Case(
        f"y, h = {kind}<hidden_size={hidden}{options}>({operands})",
        x=floats(str(steps), str(batch), inputs),
        w=stored(floats(directions, width, inputs, scale=0.7 * inputs**-0.5)),
        r=stored(floats(directions, width, hidden, scale=0.7 * hidden**-0.5)),
        b=stored(floats(directions, 2 * width, scale=0.1)),
        **lengths,
    )


def exported(hidden: int, batch: int, joined: bool = False) -> Case:
    return Case(
        exported_lstm("y", "x", "mask", joined),
        label=f"TensorFlow {1 if joined else 2}'s LSTM as a Loop",
        outputs=["y"],
        x=floats("50", str(batch), 128),
        mask=flags("50", str(batch), 1, share=0.9),
        **lstm_weights("y", 128, hidden),
    )


def scan(body: str, label: str, width: int, **weights: object) -> Case:
    signature = f"(float[{width}] h, float[{width}] row) => (float[] h2, float[] item)"
    graph = f"step {signature} {{{body} item = Identity(h2)}}"
    text = f"last, y = Scan<num_scan_inputs=1, body={graph}>(start, x)"
    return Case(text, label=label, x=floats("200", width), start=floats(width), **weights)


BOTH_WAYS = ', direction="bidirectional"'
AS_IN_TORCH = ", linear_before_reset=1"
SQUARE = stored(floats(256, 256, scale=0.04))

CASES = [
    *(layer("LSTM", hidden, batch) for batch in (1, 32) for hidden in (64, 256, 1024)),
    layer("LSTM", 128, 1, BOTH_WAYS),
    layer("LSTM", 256, 32, BOTH_WAYS, ragged=True),
    layer("GRU", 64, 1, AS_IN_TORCH),
    layer("GRU", 384, 1),
    layer("GRU", 256, 32, AS_IN_TORCH + BOTH_WAYS),
    layer("RNN", 128, 1),
    layer("RNN", 512, 32),
    exported(256, 1),
    exported(256, 1, joined=True),
    exported(256, 32),
    scan("damped = Mul(h, rate) h2 = Add(damped, row)", "Scan of a moving average", 8, rate=0.9),
    scan(
        "p = MatMul(row, w) q = MatMul(h, u) sum = Add(p, q) h2 = Tanh(sum)",
        "Scan of an RNN's cell",
        256,
        w=SQUARE,
        u=SQUARE,
    ),
]

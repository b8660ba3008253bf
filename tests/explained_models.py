"""Models for the tests of profiles, checks and explanations."""

import numpy as np
from onnx_models import floats, model

HOSTILE = (
    "</script><script>window.hacked=1</script><img src=x onerror=hacked=1>[bold]\x1b[2J&\"'\nforged"
)


def perceptron():
    """A product with an epilogue, and a softmax. Its weights are too large for a pipeline."""
    return model(
        """(float[n, 256] x) => (y) {
            product = MatMul (x, w)
            biased = Add (product, b)
            active = Relu (biased)
            scores = MatMul (active, v)
            y = Softmax (scores)
        }""",
        w=floats(256, 320) / 16,
        b=floats(320),
        v=floats(320, 48) / 16,
    )


def looping():
    """A loop of `trips` rounds, with a branch in it that is never taken."""
    return model(
        """(float[4, 32] x, int64 trips) => (y) {
            y = Loop <body = body (int64 i, bool go, float[4, 32] s) => (bool on, float[4, 32] t) {
                on = Identity (go)
                mixed = MatMul (s, w)
                late = Greater (i, never)
                t = If (late) <
                    then_branch = unused () => (float[4, 32] a) { a = Exp (mixed) },
                    else_branch = used () => (float[4, 32] b) { b = Tanh (mixed) }
                >
            }> (trips, "", x)
        }""",
        w=floats(32, 32) / 4,
        never=np.int64(10**6),
    )


def hostile():
    """Every name that a model can choose tries to be markup."""
    source = model("(float[n, 8] x) => (y) { p = MatMul (x, w) y = Softmax (p) }", w=floats(8, 8))
    graph = source.graph
    graph.name = graph.node[0].name = graph.node[1].name = HOSTILE
    graph.input[0].name = graph.node[0].input[0] = f"in {HOSTILE}"
    graph.output[0].name = graph.node[1].output[0] = f"out {HOSTILE}"
    graph.input[0].type.tensor_type.shape.dim[0].dim_param = HOSTILE
    return source


def chain(length):
    """So many nodes, of which every tenth starts a kernel."""
    kinds = ["CumSum (v{}, axis)", *["Sin (v{})"] * 9]
    nodes = [f"v{n + 1} = {kinds[n % 10].format(n)}" for n in range(length)]
    return model(f"(float[16] v0) => (v{length}) {{ {' '.join(nodes)} }}", axis=np.int64(0))

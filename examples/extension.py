"""An operator, a pass that finds it in graphs, and a back end that runs it."""

import numpy as np

import tensorkiln as tk


@tk.operator
class Swish(tk.Op):
    """`x * sigmoid(x)`."""

    def infer(self, x):
        return x

    def reference(self, x):
        return x / (1 + np.exp(-x))

    def gradient(self, upstream, y, x):
        gate = tk.ops.sigmoid(x)
        return upstream * (gate + y * (1 - gate))


def find_swish(graph):
    """Puts one node in place of each `x * sigmoid(x)`."""
    for node in graph:
        if node.op.name != "Mul":
            continue
        x, gate = node.inputs
        if gate.producer and gate.producer.op.name == "Sigmoid" and gate.producer.inputs == (x,):
            tk.rewrite(node, Swish(), x)


class Tables(tk.Backend):
    """Looks Swish up in a table, as a small accelerator might. The rest runs on `cpu`."""

    PLACES = np.linspace(-20, 20, 40_001)

    def add_passes(self, engine):
        engine.add_stage("find swish", after="validate")
        engine.add_pass("find swish", find_swish)

    def takes(self, node):
        return isinstance(node.op, Swish)

    def compile(self, graph):
        """`graph` is a run of nodes that were taken."""
        table = Swish().reference(self.PLACES)

        def run(*arrays):
            values = dict(zip(graph.inputs, arrays, strict=True))
            for node in graph:
                x = values[node.inputs[0]]
                values[node.output] = np.where(x > 20, x, np.interp(x, self.PLACES, table))
            return [values[value] for value in graph.outputs]

        return run


def layer(x, w):
    hidden = x @ w
    return (hidden * tk.ops.sigmoid(hidden)).sum()


def main():
    engine = tk.Engine()
    engine.add_backend("tables", Tables())
    x, w = np.random.default_rng(0).standard_normal((2, 8, 8))

    compiled = tk.jit(layer, backend="tables", engine=engine)
    np.testing.assert_allclose(compiled(x, w), layer(x, w), rtol=1e-6)
    print(compiled.program(x, w).explain())

    by_rule = tk.grad(lambda x: Swish()(x @ w).sum())(x)
    np.testing.assert_allclose(by_rule, tk.grad(layer)(x, w))
    print("the operator's own gradient is right")


if __name__ == "__main__":
    main()

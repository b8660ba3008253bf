import numpy as np
import pytest
from onnx_models import floats, model, result

import tensorkiln as tk


def test_only_the_branch_that_is_taken_must_suit_the_inputs(backend):
    text = """(float[?] x, bool dot) => (y) {
        y = If (dot) <
            then_branch = a () => (scaled) { p = MatMul (x, w) scaled = Mul (p, w) },
            else_branch = b () => (twice) { twice = Concat <axis = 0> (x, x) }
        >
    }"""
    program = tk.compile(model(text, w=np.float32([1, 2, 3])), backend)
    assert result(program, x=[1, 1, 1], dot=True).tolist() == [6, 12, 18]
    assert result(program, x=[4], dot=False).tolist() == [4, 4]
    with pytest.raises(tk.ShapeError, match="MatMul 'p': inner sizes differ: 1 and 3"):
        result(program, x=[4], dot=True)


def test_a_loop_grows_its_state_and_stacks_its_scan_outputs(backend):
    text = """(int64[n] start, int64 most) => (grown, sums) {
        grown, sums = Loop (most, yes, start) <
            body = step (int64 i, bool going, int64[?] old) => (again, new, sum) {
                item = Unsqueeze (i, first)
                new = Concat <axis = 0> (old, item)
                sum = ReduceSum <keepdims = 0> (new)
                again = Less (sum, ten)
            }
        >
    }"""
    program = tk.compile(model(text, yes=True, first=[0], ten=10), backend)
    for most, grown, sums in [(0, [7], []), (2, [7, 0, 1], [7, 8]), (99, [7, 0, 1, 2], [7, 8, 10])]:
        outputs = program.run({"start": [7], "most": most})
        assert [array.tolist() for array in outputs.values()] == [grown, sums]


@pytest.mark.parametrize("axes", ["", "[1]"])
@pytest.mark.parametrize("most", [2, [2]])
def test_a_loops_counter_and_condition_have_their_declared_ranks(backend, axes, most):
    text = f"""(float[2, 3] x) => (rows, flags) {{
        rows, flags = Loop (most, yes) <
            body = step (int64{axes} i, bool{axes} going) => (going, row, going) {{
                row = Gather (x, i)
            }}
        >
    }}"""
    program, x = tk.compile(model(text, most=most, yes=[True]), backend), floats(2, 3)
    rows, flags = program.run({"x": x}).values()
    assert np.array_equal(rows, x[:, None] if axes else x)
    assert flags.tolist() == ([[True]] if axes else [True]) * 2


def test_a_loop_may_change_the_rank_of_its_state(backend):
    text = """(int64 most) => (total, totals) {
        total, totals = Loop (most, yes, ten) <
            body = step (int64[1] i, bool going, old) => (going, new, int64[1] new) {
                new = Add (old, i)
            }
        >
    }"""
    program = tk.compile(model(text, yes=True, ten=10), backend)
    assert [x.tolist() for x in program.run({"most": 3}).values()] == [[13], [[10], [11], [13]]]
    assert [x.shape for x in program.run({"most": 0}).values()] == [(), (0, 1)]


_RUNNING_SUM = "body = step (old, item) => (new, new) { new = Add (old, item) }"


def test_an_empty_scan_keeps_the_shape_of_its_outputs(backend):
    text = f"""(float[?] start, float[?, ?] x) => (last, all) {{
        last, all = Scan (start, x) <num_scan_inputs = 1, {_RUNNING_SUM}>
    }}"""
    outputs = tk.compile(model(text), backend).run({"start": [1, 2], "x": floats(0, 2)})
    assert [x.shape for x in outputs.values()] == [(2,), (0, 2)]


def test_a_scan_of_opset_8_stops_at_each_sequences_length(backend):
    text = f"""(int64[2] lengths, float[2, 1] start, float[2, n, 1] x) => (last, all) {{
        last, all = Scan (lengths, start, x) <num_scan_inputs = 1, directions = [1], {_RUNNING_SUM}>
    }}"""
    inputs = {"lengths": [3, 2], "start": [[0], [10]], "x": [[[1], [2], [4]]] * 2}
    last, every = tk.compile(model(text, 8), backend).run(inputs).values()
    assert (last.ravel().tolist(), every.ravel().tolist()) == ([7, 13], [4, 6, 7, 12, 13, 0])


def test_a_branch_in_a_scan_reads_the_outermost_graph(backend):
    text = """(float[n] x, float bonus) => (total, running) {
        total, running = Scan (zero, x) <
            num_scan_inputs = 1,
            scan_input_directions = [1],
            body = step (float old, float item) => (new, shown) {
                negative = Less (item, zero)
                new = If (negative) <
                    then_branch = a () => (helped) { helped = Add (old, bonus) },
                    else_branch = b () => (added) { added = Add (old, item) }
                >
                shown = Identity (new)
            }
        >
    }"""
    program = tk.compile(model(text, zero=np.float32(0)), backend)
    outputs = program.run({"x": [1, -5, 2], "bonus": 10})
    assert [array.tolist() for array in outputs.values()] == [13, [2, 12, 13]]


def test_a_map_over_a_sequence_reads_the_graph_around_it(backend):
    text = """(int64[3] x, int64 gain, int64 bias) => (y) {
        items = SplitToSequence <keepdims = 0> (x)
        mapped = SequenceMap (items, bias) <
            body = each (item, added) => (new) { big = Mul (item, gain) new = Add (big, added) }
        >
        y = ConcatFromSequence <axis = -1, new_axis = 1> (mapped)
    }"""
    y = result(tk.compile(model(text), backend), x=[1, 2, 3], gain=10, bias=5)
    assert y.tolist() == [15, 25, 35]


def test_a_function_takes_attributes_and_defaults(backend):
    text = """(float x) => (y) { once = local.Leak (x) y = local.Leak <slope = 0.25> (once) }
        <domain: "local", opset_import: ["" : 18]>
        Leak <slope: float = 0.5> (a) => (b) { b = LeakyRelu <alpha: float = @slope> (a) }"""
    assert result(tk.compile(model(text), backend), x=-16) == -2


@pytest.mark.parametrize(("kind", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_a_padded_batch_gives_each_sequence_its_own_result(backend, kind, gates):
    text = f"""(float[time, batch, 2] x, int32[batch] lengths) => (y, last) {{
        y, last = {kind} <direction = "bidirectional", hidden_size = 3> (x, w, r, , lengths)
    }}"""
    source = model(text, w=floats(2, 3 * gates, 2), r=floats(2, 3 * gates, 3))
    program, x = tk.compile(source, backend), floats(5, 2, 2)
    together = program.run({"x": x, "lengths": [5, 2]})
    alone = program.run({"x": x[:2, 1:], "lengths": [2]})
    np.testing.assert_allclose(together["y"][:2, :, 1:], alone["y"], atol=1e-6)
    np.testing.assert_allclose(together["last"][:, 1:], alone["last"], atol=1e-6)
    assert alone["y"].all()
    assert not together["y"][2:, :, 1].any()
    for lengths in [3, 2], [0, 0]:
        short = program.run({"x": x, "lengths": lengths})["y"]
        assert short.shape == together["y"].shape
        assert [it.any() for it in short] == [step < lengths[0] for step in range(5)]
        np.testing.assert_allclose(short[: lengths[1], :, 1:], alone["y"][: lengths[1]], atol=1e-6)


def test_loops_whose_state_grows_nest_deeply():
    nodes, grown = "", "x"
    for n in range(24):
        inner = f"{nodes} o{n} = Concat <axis = 0> (s{n}, {grown})"
        nodes = f"y{n} = Loop (k, yes, x) <body = b (i{n}, c{n}, s{n}) => (c{n}, o{n}) {{{inner}}}>"
        grown = f"y{n}"
    text = f"(float[1] x, int64 k) => (y) {{{nodes} y = Identity ({grown})}}"
    program = tk.compile(model(text, yes=True), "reference")
    assert result(program, x=[2], k=1).tolist() == [2] * 25

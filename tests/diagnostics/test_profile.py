"""What a profile counts. Times are only held against each other, never against a figure."""

import itertools
import json
from types import SimpleNamespace

import numpy as np
import pytest
from explained_models import looping, perceptron
from onnx_models import floats, model

import tensorkiln as tk
from tensorkiln.backends.cpu import peaks, probes, profiler
from tensorkiln.runtime import measurements


def profile_of(source, inputs=None, **options):
    return tk.compile(source, threads=1).profile(inputs, seconds=0, **options)


def summary(profile):
    return json.loads(profile.to_json())


def calls_in_trace(profile):
    return [it for it in json.loads(profile.to_trace())["traceEvents"] if it["ph"] == "X"]


@pytest.fixture(scope="module")
def program():
    return tk.compile(perceptron(), threads=1)


@pytest.fixture(scope="module")
def profile(program):
    return program.profile(sizes={"n": 10}, seconds=0)


def test_the_kernels_are_those_of_the_explanation(program, profile):
    listed = [(step.kind, step.covers) for step in program.explain().steps]
    assert [(it.step.kind, it.step.covers) for it in profile.kernels] == listed
    assert [it.name for it in profile.kernels[0].step.covers] == ["product", "biased", "active"]
    assert profile.kernels[0].step.results == "float32[10, 320]"


def test_nodes_that_passes_merged_are_covered_but_not_folded_ones():
    text = """(float[8, 8] x) => (y, z) {
        scores = MatMul (x, x) root = Sqrt (three) scaled = Div (scores, root) y = Softmax (scaled)
        twin = MatMul (x, x) z = CumSum (twin, zero)
    }"""
    profile = profile_of(model(text, three=np.float32(3), zero=np.int64(0)))
    covered = [[origin.name for origin in it.step.covers] for it in profile.kernels]
    assert sorted(covered) == [["scaled", "y"], ["scores", "twin"], ["z"]]


def test_a_row_starts_with_the_node_that_does_the_work():
    text = "(float[4, 6] x) => (y) { t = Transpose (x) y = Exp (t) }"
    assert "Exp 'y', Transpose 't'" in str(profile_of(model(text)))


def test_the_page_holds_a_run_against_the_peak_of_its_own_type():
    profile = profile_of(model("(double[9, 9] x) => (y) { y = MatMul (x, x) }"))
    assert "float64 peak" in profile.to_html()


def test_the_table_can_stop_after_the_slowest(profile):
    *faster, slowest = sorted(profile.kernels, key=lambda it: it.seconds)
    _, row, rest = profile.to_text(1).split("\n\n")[0].split("\n")
    assert row.split()[0] == str(slowest.number)
    assert f"2 more, with {faster[1].share_of_time + faster[0].share_of_time:.1%}" in rest


@pytest.mark.parametrize("share", [0.25, 1])
def test_a_busy_machine_is_pointed_out(program, monkeypatch, share):
    ticks = itertools.count()
    clocks = SimpleNamespace(
        perf_counter=lambda: next(ticks), thread_time=lambda: share * next(ticks)
    )
    monkeypatch.setattr(measurements, "time", clocks)
    profile = program.profile(seconds=0)
    for form in str(profile), profile.to_json(), profile.to_html():
        assert ("machine was busy" in form) == (share < 1)


def test_a_product_counts_its_arithmetic_and_memory(profile):
    first = profile.kernels[0]
    assert first.operations == 2 * 10 * 256 * 320 + 2 * 10 * 320
    assert first.nbytes == 4 * (10 * 256 + 256 * 320 + 320 + 10 * 320)
    assert first.gflops == pytest.approx(first.operations / first.seconds / 1e9)
    assert first.gbps == pytest.approx(first.nbytes / first.seconds / 1e9)
    assert (
        first.share_of_peak >= first.gflops / summary(profile)["peaks"]["gflops"]["float32"] - 1e-9
    )


@pytest.mark.parametrize(
    ("text", "operations", "elements"),
    [
        ("(float[6, 50] x) => (y) { y = ReduceSum (x, last) }", 300, 306),
        ("(float[6, 50] x, float[50] z) => (y) { y = Mul (x, z) }", 300, 650),
        ("(int32[3] i) => (y) { y = Gather (table, i) }", 0, 3 + 2 * 3 * 16),
        ("(float[1, 16, 5, 5] x) => (y) { y = Conv <group = 16> (x, filters) }", 2 * 9 * 144, None),
    ],
)
def test_only_what_is_needed_is_counted(text, operations, elements):
    constants = {"last": [1], "table": floats(1000, 16), "filters": floats(16, 1, 3, 3)}
    kernels = profile_of(model(text, **constants)).kernels
    assert sum(it.operations for it in kernels) == operations
    assert elements is None or sum(it.nbytes for it in kernels) == 4 * elements


def test_an_empty_batch_reads_no_weights(program):
    assert program.profile(sizes={"n": 0}, seconds=0).kernels[1].nbytes == 0


def test_the_scores_of_attention_are_not_counted_as_memory():
    source = model(
        """(float[2, 64, 16] q, float[2, 16, 64] k, float[2, 64, 16] v) => (y) {
            scores = MatMul (q, k) weights = Softmax (scores) y = MatMul (weights, v)
        }"""
    )
    (kernel,) = profile_of(source).kernels
    assert (kernel.step.kind, kernel.nbytes) == ("pipeline", 4 * 4 * 2 * 64 * 16)
    assert 0 < kernel.operations - 2 * 2 * 2 * 64 * 64 * 16 < 10 * 2 * 64 * 64


def test_winograd_counts_the_products_that_it_makes():
    text = "(float[1, 64, 34, 34] x) => (y) { y = Conv (x, w) }"
    kernels = profile_of(model(text, w=floats(64, 64, 3, 3))).kernels
    (kernel,) = [it for it in kernels if it.step.kind == "winograd"]
    assert 2 * 9 * 64 * 64 * 32 * 32 / kernel.operations in (2.25, 4)


def test_rounds_are_added_up_and_an_untaken_branch_has_none():
    profile = profile_of(looping(), {"trips": 7})
    by_name = {it.step.covers[-1].name: it for it in profile.kernels}
    assert (by_name["mixed"].calls, by_name["mixed"].operations) == (7, 7 * 2 * 4 * 32 * 32)
    assert (by_name["b"].calls, by_name["a"].calls, by_name["a"].seconds) == (7, 0, 0)
    assert "1 did not run" in str(profile)


def test_a_long_loop_cuts_the_trace_short_but_not_the_totals(monkeypatch):
    monkeypatch.setattr(probes, "MAX_EVENTS", 20)
    profile = profile_of(looping(), {"trips": 100})
    assert len(calls_in_trace(profile)) == 20
    assert max(it.calls for it in profile.kernels) == 100


def test_a_step_in_numpy_is_timed_but_its_arithmetic_is_unknown():
    profile = profile_of(model("(float[3, 3] x) => (y) { y = Cast<to = 8> (x) }"))
    (foreign,) = [it for it in profile.kernels if not it.step.native]
    assert (foreign.calls, foreign.operations) == (1, 0)
    assert foreign.seconds > 0
    assert "?" in str(profile)


def test_the_arena_is_the_programs_own(program, profile):
    program.run({"x": floats(10, 256)})
    scratch = program.explain().arena_bytes - summary(profile)["arena_bytes"]
    assert 0 < scratch < 2**14
    assert summary(profile)["weight_bytes"] == program.explain().weight_bytes
    spans = [(it["type"], it["first"], it["last"]) for it in summary(profile)["arena"]]
    assert spans == [("float32[10, 320]", 0, 1), ("float32[10, 48]", 1, 2)]


def test_a_peak_that_a_kernel_beats_is_measured_again(program, monkeypatch):
    speeds = iter([1.0, 1e15])
    monkeypatch.setattr(peaks, "_operations", lambda *_: next(speeds))
    monkeypatch.setattr(peaks, "_bandwidths", lambda *_: {2**20: 1e10})
    monkeypatch.setattr(profiler, "gauge_for", peaks.Gauge)
    assert summary(program.profile(seconds=0))["peaks"]["gflops"] == {"float32": 1e6}


def test_json_has_the_figures(profile):
    figures = summary(profile)
    assert (figures["inputs"], figures["made_up"]) == ({"x": "float32[10, 256]"}, ["x"])
    assert figures["kernels"][0]["covers"][0]["name"] == "product"
    assert [it["seconds"] for it in figures["kernels"]] == [it.seconds for it in profile.kernels]
    assert sum(it["share_of_time"] for it in figures["kernels"]) == pytest.approx(1)
    assert 0 < figures["peaks"]["memory_gbps"] <= figures["peaks"]["cache_gbps"]


def test_the_trace_has_each_call_in_order():
    profile = profile_of(looping(), {"trips": 3})
    events = calls_in_trace(profile)
    assert len(events) == sum(it.calls for it in profile.kernels)
    moments = [round(at, 3) for it in events for at in (it["ts"], it["ts"] + it["dur"])]
    assert [0, *moments] == sorted([0, *moments])
    assert sum("nodes" in it["args"] for it in events) == len({it["name"] for it in events})


def test_the_program_itself_gets_no_probes(program, profile, tmp_path):
    program.save(tmp_path / "model.kiln")
    assert b"clock_gettime" not in (tmp_path / "model.kiln").read_bytes()
    loaded = tk.load_program(tmp_path / "model.kiln", threads=1).profile(sizes={"n": 10}, seconds=0)
    assert [it.operations for it in loaded.kernels] == [it.operations for it in profile.kernels]


def test_the_variant_that_the_inputs_choose_is_profiled():
    source = model("(float[4, 6] x, int64[1] axes) => (y) { y = ReduceSum (x, axes) }")
    for axis, result in enumerate(["float32[1, 6]", "float32[4, 1]"]):
        kernels = profile_of(source, {"axes": np.int64([axis])}).kernels
        assert kernels[-1].step.results == result


def test_a_traced_function_is_profiled_by_its_lines():
    x = floats(8, 8)
    profile = tk.jit(lambda x: tk.ops.tanh(x @ x), threads=1).program(x).profile(seconds=0)
    assert "test_profile.py" in str(profile)


def test_a_program_of_no_kernels_has_a_profile():
    profile = profile_of(model("(float[0] x) => (y) { y = Neg (x) }"))
    assert profile.kernels == ()
    assert "steps" in str(profile)
    assert "0 kernels" in profile.to_html()


def test_another_back_end_is_refused_by_name():
    with pytest.raises(tk.UnsupportedError, match=r"needs the cpu back end.* for reference"):
        tk.compile(perceptron(), "reference").profile()


@pytest.mark.parametrize("seconds", [-1, float("nan"), float("inf"), "1"])
def test_bad_seconds_are_refused(program, seconds):
    with pytest.raises(tk.OptionError, match="seconds must be"):
        program.profile(seconds=seconds)

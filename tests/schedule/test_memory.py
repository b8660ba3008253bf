"""The plan is simulated: whatever a step reads must still be in its slot."""

from hypothesis import given, settings
from native import graph_of, random, scheduled
from onnx_models import model
from random_networks import C, build, programs

import tensorkiln as tk
from tensorkiln.operators.activations import Softmax
from tensorkiln.schedule.memory import plan_memory
from tensorkiln.schedule.steps import Jump


def steps_with_loops_run_twice(steps):
    taken, number = set(), 0
    while number < len(steps):
        yield (step := steps[number])
        goes_back = isinstance(step, Jump) and steps.index(step.target) < number
        number = steps.index(step.target) if goes_back and step not in taken else number + 1
        taken.add(step)


def assert_nothing_is_lost(plan):
    slots, tenants = plan_memory(plan), {}
    for step in steps_with_loops_run_twice(plan.steps):
        for buffer in (slots.keys() & step.reads) - set(step.writes):
            assert tenants[slots[buffer]] is buffer
        for buffer in step.writes:
            displaced = tenants.get(slots[buffer], buffer)
            assert (
                displaced is buffer
                or displaced not in step.reads
                or displaced in step.may_overwrite
            )
            assert buffer.type.nbytes in slots[buffer].sizes
            tenants[slots[buffer]] = buffer
    for output in plan.outputs:
        assert tenants[slots[output.buffer]] is output.buffer


@settings(max_examples=80)
@given(programs)
def test_live_values_never_overlap(steps):
    assert_nothing_is_lost(scheduled(build(steps, (1, C, 4, 4))))


def test_what_a_loop_reads_is_live_in_every_iteration():
    text = """(int64 n, float[4, 4] x) => (float[4, 4] y) {
        w = MatMul(x, x)
        y = Loop(n, "", x) <body = b (int64 i, bool c, float[4, 4] s) => (bool d, float[4, 4] t) {
            d = Identity(c)
            u = MatMul(s, w)
            v = MatMul(u, u)
            z = MatMul(v, v)
            t = MatMul(z, z) }> }"""
    assert_nothing_is_lost(scheduled(tk.load(model(text))))


def test_a_chain_needs_two_slots_however_long_it_is():
    def chain(x):
        for _ in range(20):
            x = Softmax(0)(x @ x)
        return x

    assert len(set(plan_memory(scheduled(graph_of(chain, random((8, 8))))).values())) == 2

import asyncio
import os
import signal
import threading

import numpy as np
import pytest

import tensorkiln as tk

FOR_EVER = {"n": 2**62}


@pytest.fixture
def counter(backend):
    graph = tk.jit(lambda n: tk.while_loop(lambda i: i < n, lambda i: i + 1, 0)).graph(0)
    return tk.compile(graph, backend)


def test_a_run_goes_on_until_it_is_cancelled_and_the_program_stays_usable(counter):
    run = counter.run_async(FOR_EVER)
    with pytest.raises(TimeoutError):
        run.wait(0.02)
    assert not run.done()
    assert counter.run({"n": 3})["output"] == 3
    assert run.cancel()
    with pytest.raises(tk.Cancelled):
        run.wait(60)
    assert run.done()
    assert counter.run({"n": 4})["output"] == 4


def test_a_finished_run_keeps_its_result_or_error(counter):
    n = np.array(5000)
    run = counter.run_async({"n": n})
    n[...] = 0
    assert run.wait()["output"] == 5000
    assert not run.cancel()
    assert run.wait(0)["output"] == 5000
    with pytest.raises(tk.InputError, match="'n' is missing"):
        counter.run_async({}).wait()


def test_awaiting(counter):
    async def main():
        endless = counter.run_async(FOR_EVER)
        results = await asyncio.gather(*(counter.run_async({"n": n}) for n in range(3)))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(endless, 0.02)
        return results, endless

    results, endless = asyncio.run(main())
    assert [it["output"] for it in results] == [0, 1, 2]
    with pytest.raises(tk.Cancelled):
        endless.wait(60)


def test_a_traced_function_runs_asynchronously():
    assert tk.jit(lambda x: {"twice": (x * 2,)}).run_async(4).wait() == {"twice": (8,)}


def test_ctrl_c_stops_a_run(counter):
    assert threading.current_thread() is threading.main_thread()
    timer = threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            timer.start()
            counter.run(FOR_EVER)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert counter.run({"n": 4})["output"] == 4

"""Jobs on a second thread are all done in the end, whatever becomes of that thread."""

import os
import threading

import pytest

from tensorkiln.runtime import background
from tensorkiln.runtime.background import Background

LARGE = 2**30


def test_a_large_job_runs_beside_the_caller_and_a_small_one_at_once():
    threads, has_started = [], threading.Event()
    with Background() as jobs:
        jobs.add(lambda: threads.append(threading.get_ident()), 1)
        jobs.add(lambda: (has_started.set(), threads.append(threading.get_ident())), LARGE)
        has_started.wait()
    assert [it == threading.get_ident() for it in threads] == [True, False]


def test_without_a_thread_the_caller_does_them(monkeypatch):
    monkeypatch.setattr(background, "start_thread", lambda work: False)
    done = []
    with Background() as jobs:
        for number in range(3):
            jobs.add(lambda number=number: done.append(number), LARGE)
    assert done == [0, 1, 2]


def test_an_error_on_the_thread_reaches_the_caller():
    jobs, has_started = Background(), threading.Event()
    jobs.add(lambda: (has_started.set(), 1 / 0), LARGE)
    has_started.wait()
    with pytest.raises(ZeroDivisionError):
        jobs.finish()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_repeats_the_job_that_was_under_way():
    jobs, parent, done = Background(), os.getpid(), []
    has_started, may_end = threading.Event(), threading.Event()

    def job():
        if os.getpid() == parent:
            has_started.set()
            may_end.wait()
        done.append(True)

    jobs.add(job, LARGE)
    has_started.wait()
    if (child := os.fork()) == 0:
        jobs.finish()
        os._exit(len(done))
    may_end.set()
    jobs.finish()
    assert (len(done), os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) == (1, 1)

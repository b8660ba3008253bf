"""Starting threads, in a process that may have no room for another."""

from __future__ import annotations

import _thread
import weakref
from collections.abc import Callable
from queue import SimpleQueue

from tensorkiln.errors import LimitError
from tensorkiln.runtime.storage import require_room

# A stack must not take the last of the memory: glibc aborts if a thread's variables find none.
_ROOM = 2**25  # bytes


def start_thread(work: Callable[[], None]) -> bool:
    """Gives False if the system has no thread to give. Python does not wait for it at exit.

    `threading.Thread.start` hangs if the new thread runs out of memory before its first line, and
    an interrupt can leave its locks held. This takes no lock.
    """
    news: SimpleQueue[object] = SimpleQueue()

    def main() -> None:
        news.put(True)
        work()

    died = weakref.ref(main, news.put)  # a thread that ends lets go of its function
    try:
        require_room(_ROOM)
        _thread.start_new_thread(main, ())
    except (LimitError, MemoryError, RuntimeError):
        return False
    del main
    return news.get() is not died

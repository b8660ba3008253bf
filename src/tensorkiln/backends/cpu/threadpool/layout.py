"""What a host and the native code agree on: entry points, and the pool's memory, in int64 words.

The memory starts out zeroed. A host touches only the workers' `awake_word`s.
"""

RESUME, WORK = "tensorkiln_resume", "tensorkiln_work"

MAX_THREADS = 256
LINE_WORDS = 16  # against false sharing, what different threads write is two cache lines apart
BUSY, JOB, UNFINISHED, THREAD_SLOTS = (line * LINE_WORDS for line in range(4))
POOL_WORDS = THREAD_SLOTS + MAX_THREADS * LINE_WORDS  # a slot has a task range and an awake flag


def awake_word(thread: int) -> int:
    """The host sets it to 1 when it wakes the worker, who clears it before returning."""
    return THREAD_SLOTS + thread * LINE_WORDS + 1

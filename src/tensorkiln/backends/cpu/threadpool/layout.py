"""What a host and the native code agree on: entry points, and the pool's memory, in int64 words.

The memory starts out zeroed. A host touches only the workers' `awake_word`s.
"""

RESUME, WORK = "tensorkiln_resume", "tensorkiln_work"

MAX_THREADS = 256
LINE_WORDS = 16  # against false sharing, what different threads write is two cache lines apart
BUSY, AWAKE_FLAGS = 0, LINE_WORDS
QUEUES = AWAKE_FLAGS + MAX_THREADS
POOL_WORDS = QUEUES + MAX_THREADS * LINE_WORDS


def awake_word(thread: int) -> int:
    """The host sets it to 1 when it wakes the worker, who clears it before returning."""
    return AWAKE_FLAGS + thread

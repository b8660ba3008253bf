"""Where things lie in the pool's memory, in words. Python and native code both read it."""

MAX_THREADS = 256
LINE_WORDS = 16  # words that different threads write are kept two cache lines apart
BUSY, JOB, UNFINISHED, SEATS = (line * LINE_WORDS for line in range(4))
POOL_WORDS = SEATS + MAX_THREADS * LINE_WORDS


def awake_word(thread: int) -> int:
    return SEATS + thread * LINE_WORDS + 1

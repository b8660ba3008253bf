"""The little machine that steers a run: it works out sizes, checks them, and calls kernels.

An instruction is its opcode, its length in words, and its operands. An operand is the number
of a register unless said otherwise. Registers are int64, and hold sizes and addresses alike.
"""

from __future__ import annotations

from enum import IntEnum


class Opcode(IntEnum):
    ADD = 0  # result, a, b; this and MULTIPLY saturate
    MULTIPLY = 1
    FLOORDIV = 2
    MIN = 3
    MAX = 4
    BROADCAST = 5
    JUMP = 6  # a, b, and the word to go on at if a <= b
    LOAD = 7  # result, address, and a number of bytes to add to it
    LOAD_BYTE = 8
    COPY = 9  # target address, source address, bytes
    CALL = 10  # kernel address, tasks, work, and the kernel's own arguments
    YIELD = 11  # the number of a request for Python


class Register(IntEnum):
    """The registers that every program has."""

    NEXT = 0  # the word to go on at
    ALLOWANCE = 1  # the work after which the machine pauses, so that Python sees signals
    THREADS = 2
    SCRATCH = 3
    SCRATCH_STRIDE = 4  # the bytes that each thread has
    FAULT = 5  # 0, or which of a kernel's lookups failed, from 1
    FAULT_INDEX = 6
    FAULT_SIZE = 7
    CANCELLATION = 8  # the address of a word that is not 0 once the run is to stop
    MISSING_THREADS = 9  # that could not be started; each YIELD clears it, so as to try again


class Stop(IntEnum):
    """Why the machine returned, where it was not for a request."""

    PAUSE = -1
    WAKE_WORKERS = -2
    FAULT = -3


HEADER_WORDS = 2

"""The bytecode that drives a run: it computes sizes, checks them, and calls kernels.

An instruction is its opcode, its length in words, and its operands. An operand is the number of a
register unless stated otherwise. Words and registers are int64, and hold sizes and addresses alike.
"""

from __future__ import annotations

from enum import IntEnum

HEADER_WORDS = 2  # the opcode and the length


class Opcode(IntEnum):
    ADD = 0  # result, a, b, as for the next five; ADD and MULTIPLY saturate
    MULTIPLY = 1
    FLOORDIV = 2
    MIN = 3
    MAX = 4
    BROADCAST = 5
    JUMP = 6  # a, b, and an immediate: the word to jump to if a <= b
    LOAD = 7  # result, address, and an immediate offset in bytes
    LOAD_BYTE = 8
    COPY = 9  # target address, source address, bytes
    CALL = 10  # kernel address, tasks, estimated cycles, and the kernel's own arguments
    YIELD = 11  # an immediate to return to the host: `Stop.DONE`, or the number of a request


class Register(IntEnum):
    """The fixed registers, which come first in every program."""

    NEXT = 0  # the program counter
    TIME_SLICE = 1  # the estimated cycles after which the interpreter pauses
    THREADS = 2
    SCRATCH = 3  # the address of the threads' scratch memory
    SCRATCH_STRIDE = 4  # its bytes per thread
    FAULT = 5  # 0, or which of a kernel's index checks failed, counting from 1
    FAULT_INDEX = 6
    FAULT_SIZE = 7
    CANCELLATION = 8  # the address of a word that becomes positive to cancel the run
    MISSING_THREADS = 9  # workers that could not be started; each YIELD clears it, to try again
    CODE = 10  # the address of the bytecode
    POOL = 11  # the address of the thread pool's memory
    WORK_ALONE = 12  # the estimated cycles that sleeping workers could have shared, over all runs
    OVERWRITING = 13  # the program sets it to 1 before it first writes to an aliased input


class Stop(IntEnum):
    """Why the interpreter returned to its host. A result of 0 or more is a request's number."""

    DONE = -1  # the end of the prologue or of the body
    PAUSE = -2  # the time slice is used up, or the run is cancelled
    WAKE_WORKERS = -3  # a kernel needs workers that are asleep
    FAULT = -4  # a kernel found an index out of range

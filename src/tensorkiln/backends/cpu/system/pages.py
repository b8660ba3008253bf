"""Executable memory."""

from __future__ import annotations

import ctypes
import mmap
import os

from tensorkiln.errors import UnsupportedError

PROCESS = ctypes.CDLL(None, use_errno=True)


class CodePages:
    """The pages are never writable and executable at once, and are freed with this object."""

    def __init__(self, code: bytes | bytearray) -> None:
        self._pages = mmap.mmap(-1, len(code), mmap.MAP_PRIVATE)
        self._pages.write(code)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._pages))
        start, length = ctypes.c_void_p(self.address), ctypes.c_size_t(len(code))
        if PROCESS.mprotect(start, length, mmap.PROT_READ | mmap.PROT_EXEC):
            reason = os.strerror(ctypes.get_errno())
            raise UnsupportedError(f"this system does not let generated code run: {reason}")

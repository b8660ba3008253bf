"""A stream as awkward as a socket."""

import io


class Trickle(io.RawIOBase):
    """Cannot seek, and gives a few bytes at a time."""

    def __init__(self, data, most=7):
        self._data, self._most = io.BytesIO(data), most

    def readable(self):
        return True

    def readinto(self, buffer):
        return self._data.readinto(memoryview(buffer)[: self._most])

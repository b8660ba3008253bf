"""How the versions of RITE differ."""

from __future__ import annotations

from typing import NamedTuple

from tensorkiln.formats.container import RITE_MAGICS
from tensorkiln.formats.container.cursor import fault
from tensorkiln.formats.container.sections import Framing, name_of

VERSIONS = ("0002", "0003", "0004", "0005", "0006", "0007", "0200", "0300", "0400")


class Dialect(NamedTuple):
    """mruby 3.1.0 alone has `terminated_digits`: a NUL after a big integer."""

    magic: str
    version: str
    terminated_digits: bool = False

    @staticmethod
    def of(start: bytes) -> Dialect:
        """From a file's first eight bytes."""
        if start[:4] not in RITE_MAGICS:
            raise fault(0, "this is not a RITE file")
        if len(start) < 8:
            raise fault(len(start), "the file is cut short in its version")
        dialect = Dialect(name_of(start[:4]), name_of(start[4:8]))
        if dialect.version not in VERSIONS:
            raise fault(4, f"version {dialect.version} is not one of {', '.join(VERSIONS)}")
        if dialect.magic == "ETIR" and not "0003" <= dialect.version <= "0006":
            raise fault(0, f"version {dialect.version} has no ETIR form")
        return dialect

    @property
    def is_old(self) -> bool:
        """Before mruby 3: with a CRC, and with numbers as text."""
        return self.version < "0200"

    @property
    def framing(self) -> Framing:
        return Framing(22, "I", before_size=2) if self.is_old else Framing(20, "I")

    @property
    def unit_bytes(self) -> int:
        return 4 if self.version <= "0004" else 1

    @property
    def pads_code(self) -> bool:
        """These versions also overstate each record's size."""
        return self.is_old and self.version != "0002"

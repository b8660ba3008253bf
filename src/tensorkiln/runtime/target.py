"""The processor that machine code is made for, as plain data."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    """Code is tuned for `cpu`, but uses only the baseline instructions and `features`.

    `cpu` is empty for this machine's processor until LLVM has been asked for its name.
    """

    triple: str
    cpu: str
    features: frozenset[str] = frozenset()

    def __str__(self) -> str:
        family = "" if self.is_x86 else " AArch64"
        return f"{self.cpu}{family}, {self.vector_bytes * 8}-bit vectors"

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def has_avx512(self) -> bool:
        return {"avx512f", "avx512bw", "avx512dq", "avx512vl"} <= self.features

    @property
    def has_bf16(self) -> bool:
        return "avx512bf16" in self.features

    @property
    def vector_bytes(self) -> int:
        if self.has_avx512:
            return 64
        return 32 if "avx" in self.features else 16

    @property
    def lanes(self) -> int:
        """The float32 elements of one vector register."""
        return self.vector_bytes // 4

    @property
    def registers(self) -> int:
        return 16 if self.is_x86 and not self.has_avx512 else 32

    @property
    def cache_bytes(self) -> int:
        """The typical size of such a core's L2 cache."""
        return 2**20 if self.has_avx512 else 2**19

"""The back end that generates vectorised, threaded machine code through LLVM."""

from tensorkiln.backends.cpu.backend import CpuBackend, foreign_operators

__all__ = ["CpuBackend", "foreign_operators"]

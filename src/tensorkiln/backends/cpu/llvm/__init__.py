"""A small typed builder for LLVM IR."""

from tensorkiln.backends.cpu.llvm.builder import (
    Function,
    Operand,
    Val,
    Variable,
    interleaved,
    part_of,
)
from tensorkiln.backends.cpu.llvm.module import Module
from tensorkiln.backends.cpu.llvm.transposes import exchanged, transposed
from tensorkiln.backends.cpu.llvm.types import F32, F64, I1, I8, I16, I32, I64, PTR, Type

__all__ = [
    "F32",
    "F64",
    "I1",
    "I8",
    "I16",
    "I32",
    "I64",
    "PTR",
    "Function",
    "Module",
    "Operand",
    "Type",
    "Val",
    "Variable",
    "exchanged",
    "interleaved",
    "part_of",
    "transposed",
]

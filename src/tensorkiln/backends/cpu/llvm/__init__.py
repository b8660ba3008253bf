"""A small typed vocabulary for writing LLVM IR."""

from tensorkiln.backends.cpu.llvm.functions import Function, Module, Variable
from tensorkiln.backends.cpu.llvm.values import (
    F32,
    F64,
    I1,
    I8,
    I16,
    I32,
    I64,
    PTR,
    Type,
    Val,
    part_of,
)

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
    "Type",
    "Val",
    "Variable",
    "part_of",
]

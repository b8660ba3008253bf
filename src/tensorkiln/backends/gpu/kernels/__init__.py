"""Kernels as C-like source, which a header of macros specialises to OpenCL or to CUDA."""

from __future__ import annotations

from importlib.resources import files
from typing import Literal, TypeAlias

Dialect: TypeAlias = Literal["opencl", "cuda"]


def header(name: str) -> str:
    return files("tensorkiln.backends.gpu.kernels").joinpath(f"{name}.h").read_text("utf-8")


def in_dialect(source: str, dialect: Dialect, group_size: int, wide: bool) -> str:
    """GPUs divide and multiply 64-bit integers slowly, so indices are `wide` only where needed."""
    settings = f"#define GROUP_SIZE {group_size}\n#define INDEX {'i64' if wide else 'i32'}\n"
    return "\n".join([settings, header(dialect), header("common"), source])

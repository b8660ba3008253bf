"""ONNX Runtime's functions for the whole process."""

from __future__ import annotations

from tensorkiln.compat.onnxruntime.capi.build_and_package_info import __version__
from tensorkiln.version import VERSION

__all__ = [
    "create_and_register_allocator",
    "create_and_register_allocator_v2",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_build_info",
    "get_version_string",
    "has_collective_ops",
    "preload_dlls",
    "print_debug_info",
    "set_default_logger_callback",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
    "set_seed",
]


class Defaults:
    """For the sessions that are made from now on."""

    seed: int | None = None
    shared_threads = 0  # of those that do not `use_per_session_threads`


def set_seed(seed: int) -> None:
    Defaults.seed = int(seed) % 2**64


def set_global_thread_pool_sizes(
    intra_op_num_threads: int = 0, inter_op_num_threads: int = 0
) -> None:
    Defaults.shared_threads = intra_op_num_threads


def get_version_string() -> str:
    return __version__


def get_build_info() -> str:
    return f"tensorkiln {VERSION}, standing in for ONNX Runtime {__version__}"


def print_debug_info() -> None:
    print(get_build_info())


def has_collective_ops() -> bool:
    return False


def no_effect(*arguments: object, **options: object) -> None:
    """tensorkiln logs nothing, sends nothing, loads no GPU library, and plans its own memory."""


set_default_logger_severity = set_default_logger_verbosity = set_default_logger_callback = no_effect
disable_telemetry_events = enable_telemetry_events = preload_dlls = no_effect
create_and_register_allocator = create_and_register_allocator_v2 = no_effect

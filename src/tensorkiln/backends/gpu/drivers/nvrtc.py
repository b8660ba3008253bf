"""Compiling CUDA source, which needs no GPU. CuPy's own compile would flush denormals to zero."""

from __future__ import annotations

from typing import Any

from cuda.bindings import nvrtc

from tensorkiln.errors import UnsupportedError

_OPTIONS = ("--fmad=false", "--disable-warnings")  # division and roots are exact by default


def compile_cuda(source: str, architecture: int) -> bytes:
    """Machine code for sm_<architecture>; for a GPU newer than NVRTC, PTX that its driver takes."""
    known = _architectures()
    if architecture < min(known):
        raise UnsupportedError(
            f"this NVRTC compiles for sm_{min(known)} and later, and the GPU is sm_{architecture}; "
            "use the opencl back end"
        )
    if architecture in known:
        target = f"sm_{architecture}"
        size_of = nvrtc.nvrtcGetCUBINSize
        get = nvrtc.nvrtcGetCUBIN
    else:
        older = max(it for it in known if it < architecture)
        target = f"compute_{older}"
        size_of = nvrtc.nvrtcGetPTXSize
        get = nvrtc.nvrtcGetPTX
    options = [option.encode() for option in (f"--gpu-architecture={target}", *_OPTIONS)]
    program = _checked(*nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = _fetched(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            reason = log.decode(errors="replace").rstrip("\0\n")
            raise UnsupportedError(f"NVRTC could not compile the kernels: {reason}")
        return _fetched(program, size_of, get)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _architectures() -> list[int]:
    try:
        return list(_checked(*nvrtc.nvrtcGetSupportedArchs()))
    except (RuntimeError, OSError) as error:  # the library is loaded by the first call
        raise UnsupportedError(
            f"NVRTC cannot be loaded ({error}); install it with: pip install 'tensorkiln[cuda]'"
        ) from None


def _fetched(program: Any, size_of: Any, get: Any) -> bytes:
    content = bytearray(_checked(*size_of(program)))
    _checked(*get(program, content))
    return bytes(content)


def _checked(status: Any, result: Any = None) -> Any:
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise UnsupportedError(f"NVRTC failed with {status.name}")
    return result

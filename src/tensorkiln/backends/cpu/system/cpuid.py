"""x86-64 feature detection by CPUID, since /proc/cpuinfo is wrong under an emulator."""

from __future__ import annotations

import ctypes

from tensorkiln.backends.cpu.system.pages import CodePages

_CPUID = bytes.fromhex(
    "53 49 89 d0 89 f8 89 f1"  # push rbx; mov r8, rdx; mov eax, edi; mov ecx, esi
    "0f a2"  # cpuid
    "41 89 00 41 89 58 04 41 89 48 08 41 89 50 0c"  # store eax, ebx, ecx and edx at r8
    "5b c3"  # pop rbx; ret
)
_XGETBV = bytes.fromhex("31 c9 0f 01 d0 c3")  # xor ecx, ecx; xgetbv; ret

_EAX, _EBX, _ECX, _EDX = range(4)
_HAS_XGETBV = (1, 0, _ECX, 27)
_YMM, _ZMM = 0b110, 0b1110_0110  # the registers that the operating system must be saving

# By LLVM's names: each feature's leaf, sub-leaf, register and bit, and the XCR0 bits it needs.
_FEATURES = {
    "sse2": ((1, 0, _EDX, 26), 0),
    "sse4.1": ((1, 0, _ECX, 19), 0),
    "avx": ((1, 0, _ECX, 28), _YMM),
    "fma": ((1, 0, _ECX, 12), _YMM),
    "f16c": ((1, 0, _ECX, 29), _YMM),
    "avx2": ((7, 0, _EBX, 5), _YMM),
    "avxvnni": ((7, 1, _EAX, 4), _YMM),
    "avx512f": ((7, 0, _EBX, 16), _ZMM),
    "avx512dq": ((7, 0, _EBX, 17), _ZMM),
    "avx512bw": ((7, 0, _EBX, 30), _ZMM),
    "avx512vl": ((7, 0, _EBX, 31), _ZMM),
    "avx512vnni": ((7, 0, _ECX, 11), _ZMM),
    "avx512bf16": ((7, 1, _EAX, 5), _ZMM),
}


def present_features() -> frozenset[str]:
    pages, word = CodePages(_CPUID + _XGETBV), ctypes.c_uint32
    cpuid = ctypes.CFUNCTYPE(None, word, word, ctypes.c_void_p)(pages.address)
    xgetbv = ctypes.CFUNCTYPE(word)(pages.address + len(_CPUID))

    def registers(leaf: int, subleaf: int) -> list[int]:
        cpuid(leaf, subleaf, results := (word * 4)())
        return list(results)

    def has(leaf: int, subleaf: int, register: int, bit: int) -> bool:
        is_known = leaf <= registers(0, 0)[_EAX] and subleaf <= registers(leaf, 0)[_EAX]
        return is_known and bool(registers(leaf, subleaf)[register] >> bit & 1)

    saved = xgetbv() if has(*_HAS_XGETBV) else 0
    return frozenset(
        name for name, (flag, state) in _FEATURES.items() if saved & state == state and has(*flag)
    )

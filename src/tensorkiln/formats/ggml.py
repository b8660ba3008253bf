"""GGML's block-quantised types, which GGUF files hold, as ordinary quantised tensors.

Each type scatters the bits of its codes in its own way. They are gathered here, into the packed
form that every other spelling of block-quantised weights has too.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tensorkiln.graph import Size, sizes
from tensorkiln.operators import Term, Writer
from tensorkiln.operators.packed_codes import packed, unpacker
from tensorkiln.operators.quantization import Dequantize, RepeatBlocks
from tensorkiln.tensor.dtypes import Array

_CHUNK_WEIGHTS = 2**18  # converted at a time, so that the temporaries stay in cache


class BlockType(NamedTuple):
    """A weight is `(code - zero) * scale - minimum`. A block has `weights` of them.

    The functions take blocks. `scales` and `minimums` give a float16 for each and, for the K types,
    the integer multiples of it that apply to the block's equal parts.
    """

    weights: int
    bits: int
    zero: int
    fields: np.dtype[Any]
    codes: Callable[[Array], Array]
    scales: Callable[[Array], list[Array]] = lambda it: [it["d"]]
    minimums: Callable[[Array], list[Array]] | None = None

    @property
    def nbytes(self) -> int:
        return self.fields.itemsize


def dequantized(writer: Writer, name: str, rows: Array) -> Term:
    """float32 `[N, K]`, from a copy of uint8 `[N, bytes]`. Each row must be whole blocks."""
    kind = BLOCK_TYPES[name]
    blocks = rows.view(kind.fields)
    count, depth = len(blocks), blocks.shape[1] * kind.weights

    def per_weight(factors: list[Array]) -> Term:
        halves, *multiples = (writer.constant(np.array(it).reshape(count, -1)) for it in factors)
        table = halves.widened()
        for codes in multiples:
            table = Dequantize()(codes, _repeated(table, codes.shape[1]), codes.coerce(0))
        return _repeated(table, depth)

    codes = unpacker(kind.bits, depth)(writer.constant(_packed_codes(kind, blocks)))
    weights = Dequantize()(codes, per_weight(kind.scales(blocks)), codes.coerce(kind.zero))
    return weights - per_weight(kind.minimums(blocks)) if kind.minimums else weights


def _repeated(table: Term, size: Size) -> Term:
    (block,) = sizes.fixed([size // table.shape[1]])
    return RepeatBlocks(1, block, size)(table)


def _packed_codes(kind: BlockType, blocks: Array) -> Array:
    count, depth = len(blocks), blocks.shape[1] * kind.weights
    result = np.empty((count, depth * kind.bits // 8), np.uint8)
    step = max(_CHUNK_WEIGHTS // depth, 1)
    for first in range(0, count, step):
        codes = kind.codes(blocks[first : first + step])
        result[first : first + step] = packed(codes.reshape(-1, depth), kind.bits)
    return result


def _bit_fields(data: Array, bits: int, span: int) -> Array:
    """Each `span` bytes hold the lowest fields of so many codes, then the next of as many more."""
    data, mask = np.ascontiguousarray(data), (1 << bits) - 1
    spans = [(data >> shift & mask).view(f"V{span}") for shift in range(0, 8, bits)]
    return np.stack(spans, -1).reshape(*data.shape[:-1], -1).view(np.uint8)


def _joined(low: Array, high: Array) -> Array:
    return np.asarray(low | high.reshape(low.shape) * 16)  # NumPy shifts bytes slowly


def _q8(blocks: Array) -> Array:
    return np.asarray(blocks["codes"].copy() ^ 128)


def _q4(blocks: Array) -> Array:
    return _bit_fields(blocks["codes"], 4, 16)


def _q5(blocks: Array) -> Array:
    return _joined(_q4(blocks), np.unpackbits(blocks["high"].ravel(), bitorder="little"))


def _q4_k(blocks: Array) -> Array:
    return _bit_fields(blocks["codes"], 4, 32)


def _q5_k(blocks: Array) -> Array:
    return _joined(_q4_k(blocks), _bit_fields(blocks["high"], 1, 32))


def _q6_k(blocks: Array) -> Array:
    return _joined(_bit_fields(blocks["codes"], 4, 64), _bit_fields(blocks["high"], 2, 32))


def _six_bit_multiples(blocks: Array, which: int) -> Array:
    """Of the scales (0) or minimums (1). The last four keep their high bits above the first's."""
    words = np.ascontiguousarray(blocks["parts"]).view("<u4")
    first, low = words[..., which], words[..., 2] >> 4 * which
    halves = [first & 0x3F3F3F3F, low & 0x0F0F0F0F | first >> 2 & 0x30303030]
    return np.stack(halves, -1).view(np.uint8)


def _fields(**sizes: int) -> np.dtype[Any]:
    """`d` and `m` are float16, and the others bytes."""
    return np.dtype([(it, "<f2") if it in "dm" else (it, "u1", n) for it, n in sizes.items()])


def _negated_m(blocks: Array) -> list[Array]:
    return [-blocks["m"]]


def _k_scales(blocks: Array) -> list[Array]:
    return [blocks["d"], _six_bit_multiples(blocks, 0)]


def _k_minimums(blocks: Array) -> list[Array]:
    return [blocks["m"], _six_bit_multiples(blocks, 1)]


def _q6_k_scales(blocks: Array) -> list[Array]:
    return [blocks["d"], blocks["parts"].view(np.int8)]


_K_PARAMETERS = _k_scales, _k_minimums

BLOCK_TYPES = {
    "Q8_0": BlockType(32, 8, 128, _fields(d=2, codes=32), _q8),
    "Q4_0": BlockType(32, 4, 8, _fields(d=2, codes=16), _q4),
    "Q4_1": BlockType(32, 4, 0, _fields(d=2, m=2, codes=16), _q4, minimums=_negated_m),
    "Q5_0": BlockType(32, 5, 16, _fields(d=2, high=4, codes=16), _q5),
    "Q5_1": BlockType(32, 5, 0, _fields(d=2, m=2, high=4, codes=16), _q5, minimums=_negated_m),
    "Q4_K": BlockType(256, 4, 0, _fields(d=2, m=2, parts=12, codes=128), _q4_k, *_K_PARAMETERS),
    "Q5_K": BlockType(
        256, 5, 0, _fields(d=2, m=2, parts=12, high=32, codes=128), _q5_k, *_K_PARAMETERS
    ),
    "Q6_K": BlockType(256, 6, 32, _fields(codes=128, high=64, parts=16, d=2), _q6_k, _q6_k_scales),
}

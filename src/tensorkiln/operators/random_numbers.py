"""Random numbers. Each is a hash of a key and of its position, so they fuse like any arithmetic."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from tensorkiln.graph import Shape, Symbol, TensorType, sizes
from tensorkiln.graph.guards import Guard
from tensorkiln.operators.base import Op, operator
from tensorkiln.operators.elementwise import Binary, Cos, Log, ShiftLeft, ShiftRight, Sqrt
from tensorkiln.operators.movement import not_negative
from tensorkiln.operators.terms import Term, Writer
from tensorkiln.tensor.dtypes import Array, DType

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA
_PRECISION = {DType.float32: 24, DType.float64: 53}  # bits

Word = TypeVar("Word", bound=Any)


def threefry(
    key: Sequence[Word], counter: Sequence[Word], rotate: Callable[[Word, int], Word]
) -> tuple[Word, Word]:
    """Threefry-2x32 with 20 rounds, on any kind of 32-bit word. It is JAX's generator too."""
    keys = *key, key[0] ^ key[1] ^ _PARITY
    a, b = counter[0] + keys[0], counter[1] + keys[1]
    for block in range(1, 6):
        for distance in _ROTATIONS[1 - block % 2]:
            a = a + b
            b = rotate(b, distance) ^ a
        a, b = a + keys[block % 3], b + (keys[(block + 1) % 3] + block)
    return a, b


def _hashed(key: Array, counter: Array) -> Array:
    words: list[list[Any]] = [
        [x.astype(np.uint32) for x in (it >> 32, it)] for it in (key, counter)
    ]
    with np.errstate(over="ignore"):
        high, low = threefry(words[0], words[1], lambda x, by: x << by | x >> 32 - by)
    return np.asarray(high.astype(np.int64) << 32 | low)


@operator
class Threefry(Binary):
    """The random bits for a key and a counter. In all three, the first word is the high half."""

    accepts = frozenset({DType.int64})
    function = staticmethod(_hashed)

    def decompose(self, key: Term, counter: Term) -> Term:
        def halves(x: Term) -> list[Term]:
            return [it.astype(DType.uint32) for it in (ShiftRight()(x, 32), x)]

        def rotated(x: Term, by: int) -> Term:
            return ShiftLeft()(x, by) | ShiftRight()(x, 32 - by)

        high, low = threefry(halves(key), halves(counter), rotated)
        return ShiftLeft()(high.astype(DType.int64), 32) | low.astype(DType.int64)


@operator
class NextKey(Op):
    """Binds a symbol to the next key of the named `stream`. Successive runs continue the stream."""

    key: Symbol
    stream: str
    seed: int | None = None
    pure = False

    @property
    def defines(self) -> tuple[Symbol, ...]:
        return (self.key,)

    def infer(self) -> Sequence[TensorType]:
        return ()


@operator
class Random(Op):
    """Uniform in [0, 1), or standard normal, from the key that `NextKey` would give.

    Normal numbers come from the Box-Muller transform. Its two uniform ones are the halves of one
    hash for float32; for float64 the second is the hash of the inverted counter.
    """

    shape: Shape
    stream: str
    normal: bool = False
    seed: int | None = None
    dtype: DType = DType.float32
    pure = False

    def infer(self) -> TensorType:
        return TensorType(self.dtype, self.shape)

    def guards(self) -> Iterator[Guard]:
        return not_negative(self.shape)

    def draw(self, key: int) -> Array:
        shape, precision = sizes.fixed(self.shape), _PRECISION[self.dtype]
        keys, counters = np.array(key), np.arange(math.prod(shape))

        def uniform(bits: Array) -> Array:
            whole = bits.view(np.uint64) >> 64 - precision
            return np.asarray(whole * 2.0**-precision, self.dtype.numpy)

        drawn = uniform(bits := _hashed(keys, counters))
        if self.normal:
            turns = uniform(bits << 32 if precision < 32 else _hashed(keys, ~counters))
            drawn = np.sqrt(np.log(1 - drawn) * -2) * np.cos(turns * math.tau)
        return drawn.reshape(shape)

    def decompose(self, writer: Writer) -> Term:
        symbol, precision = sizes.fresh_symbol("key", signed=True), _PRECISION[self.dtype]
        writer.apply(NextKey(symbol, self.stream, self.seed))
        key, counters = writer.sizes([symbol], ()), writer.iota(sizes.product(self.shape))

        def uniform(bits: Term) -> Term:
            whole = ShiftRight()(bits.astype(DType.uint64), 64 - precision)
            signed = whole.astype(DType.int32 if precision < 32 else DType.int64)  # converts faster
            return signed.astype(self.dtype) * 2.0**-precision

        drawn = uniform(bits := Threefry()(key, counters))
        if self.normal:
            more = ShiftLeft()(bits, 32) if precision < 32 else Threefry()(key, ~counters)
            drawn = Sqrt()(Log()(1 - drawn) * -2) * Cos()(uniform(more) * math.tau)
        return drawn.reshape(self.shape)

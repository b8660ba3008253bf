"""The frequencies of rotary position embeddings (RoPE).

They are worked out in float32, step by step as in training. An angle is a frequency times a
position, so far into the context even a frequency's last bit shows in the logits.
"""

from __future__ import annotations

import math

import numpy as np

from tensorkiln.errors import FormatError, UnsupportedError
from tensorkiln.language.config import Config
from tensorkiln.tensor.dtypes import Array


def frequencies(config: Config, head_size: int, divisors: Array | None) -> Array:
    """In radians per token, for each pair of a head's elements."""
    rope = config.section("rope_scaling") or config.section("rope_parameters")
    if any(isinstance(it, dict) for it in rope.values()):
        raise UnsupportedError("rope_parameters for each type of layer are not supported")
    for settings in config, rope:
        settings.require("partial_rotary_factor", 1)
    if head_size % 2:
        raise FormatError(f"heads of the odd size {head_size} cannot be rotated")
    base = np.float32(rope.number("rope_theta", config.number("rope_theta", 10_000)))
    exponents = np.arange(0, head_size, 2, dtype=np.float32) / head_size
    plain = 1 / (base ** exponents.astype(np.float64)).astype(np.float32)
    match rope.get("rope_type") or rope.get("type") or "default":
        case "default":
            scaled = plain
        case "linear":
            scaled = plain / rope.number("factor")
        case "llama3":
            scaled = _llama3(plain, rope)
        case other:
            raise UnsupportedError(f"the RoPE scaling {other!r} is not supported")
    if divisors is not None and (divisors.shape != plain.shape or not (divisors > 0).all()):
        raise FormatError(f"its rope_freqs must be {len(plain)} positive numbers")
    return np.asarray(scaled if divisors is None else scaled / divisors)


def _llama3(plain: Array, rope: Config) -> Array:
    """Slow rotations are slowed further, fast ones are kept, and those between are blended."""
    factor, low, high = (rope.number(f"{it}factor") for it in ("", "low_freq_", "high_freq_"))
    if high < low:
        raise FormatError("its high_freq_factor is below its low_freq_factor")
    wavelengths = 1 / plain * (2 * math.pi)
    turns = 1 / wavelengths * rope.count("original_max_position_embeddings")
    kept = ((turns - low) / (high - low)).clip(0, 1) if high > low else np.float32(turns > low)
    return np.asarray((1 - kept) * plain / factor + kept * plain)

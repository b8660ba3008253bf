"""Seeded inputs that look like real ones: text, a photograph, a page and a voice."""

from __future__ import annotations

import numpy as np
import transformers
from PIL import Image, ImageDraw, ImageFont

SAMPLE_RATE = 16_000
TEXT = (
    "The kiln had been cooling since Tuesday, and nobody was allowed to open it before the "
    "needle fell below the red mark. The potter spent the wait mixing glazes and weighing "
    "clay, and every hour she walked across the yard to lay a hand on the bricks. Some of "
    "the bowls would have cracked, as they always did, and some would come out in a colour "
    "that she could never get again. She wrote down the weather and the wood all the same. "
)


def tokens(tokenizer_name: str, length: int) -> np.ndarray:
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_name)
    encoded = tokenizer(TEXT * (1 + length // 64), truncation=True, max_length=length)
    return np.array([encoded["input_ids"]], np.int64)


def photograph(side: int = 224) -> np.ndarray:
    """Noise whose detail fades as the scale shrinks."""
    generator = np.random.default_rng(0)
    pixels = np.full((side, side, 3), 128.0)
    for octave in range(1, 8):
        grid = generator.integers(0, 256, (2**octave, 2**octave, 3), np.uint8)
        smooth = Image.fromarray(grid).resize((side, side), Image.Resampling.BICUBIC)
        pixels += (np.asarray(smooth) - 128.0) / octave
    return _as_batch(pixels.clip(0, 255))


def page(height: int, width: int) -> np.ndarray:
    image = Image.new("RGB", (width, height), "white")
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(28)
    for line, top in enumerate(range(8, height - 32, 48)):
        pen.text((8, top), (TEXT * 2)[40 * line : 40 * (line + 1)], "black", font)
    return _as_batch(np.asarray(image))


def _as_batch(pixels: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray((pixels / 127.5 - 1).transpose(2, 0, 1)[None], np.float32)


def voice(samples: int) -> np.ndarray:
    """A vowel: the harmonics of a wavering pitch under two formants."""
    time = np.arange(samples) / SAMPLE_RATE
    phase = 2 * np.pi * np.cumsum(130 + 15 * np.sin(6 * np.pi * time)) / SAMPLE_RATE
    wave = np.random.default_rng(0).normal(0, 0.02, samples)
    for harmonic in range(1, 26):
        gain = sum(1 / (1 + ((130 * harmonic - formant) / 120) ** 2) for formant in (700, 1200))
        wave += gain * np.sin(harmonic * phase)
    return np.asarray(0.3 * wave[None] / np.abs(wave).max(), np.float32)

"""Measure language models beside llama.cpp on the same files, and print tables in Markdown."""

from __future__ import annotations

import argparse
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np
from harness import in_new_process, print_headings, print_row, resident_bytes

CASES = [f"{size}-{form}" for size in ("135M", "360M") for form in ("q4_0", "q4_k_m", "q8_0")]

_THREADS, _CONTEXT = 2, 2304
_PROMPT, _DEPTH, _STEPS = 512, 2000, 64
_TEXT = " ".join(topics["execmodel"].split())  # a chapter of Python's manual
_QUESTION = "Tell a long story about a lighthouse."


class Runtime(NamedTuple):
    encode: Callable[[str], list[int]]
    feed: Callable[[Sequence[int]], np.ndarray]
    rewind: Callable[[int], None]


class Figures(NamedTuple):
    """Speeds are in tokens a second. A start is from the process's own to the first logits."""

    prompt: float
    generation: float
    at_depth: float
    start_seconds: float
    megabytes: float


def _tensorkiln(source: str, weights: str | None = None) -> Runtime:
    import tensorkiln as tk

    model = tk.LanguageModel(source, _THREADS, weights=weights)
    sequence = model.sequence()
    return Runtime(model.encode, sequence.feed, sequence.rewind)


def _llama_cpp(path: str, flash: bool) -> Runtime:
    import llama_cpp

    threads = {"n_threads": _THREADS, "n_threads_batch": _THREADS}
    model = llama_cpp.Llama(path, n_ctx=_CONTEXT, flash_attn=flash, verbose=False, **threads)

    def feed(ids: Sequence[int]) -> np.ndarray:
        model.eval(ids)
        logits = llama_cpp.llama_get_logits_ith(model.ctx, -1)
        return np.ctypeslib.as_array(logits, (model.n_vocab(),))

    def encode(text: str) -> list[int]:
        return model.tokenize(text.encode(), add_bos=False)

    return Runtime(encode, feed, partial(setattr, model, "n_tokens"))


def _measure(load: Callable[[], Runtime], spawned: float) -> Figures:
    encode, feed, rewind = load()
    feed(encode(_QUESTION))
    start_seconds = time.time() - spawned
    ids = np.resize(encode(_TEXT), _DEPTH).tolist()

    def speed(start: int, pieces: list[list[int]]) -> float:
        times = []
        for _ in range(2):
            rewind(start)
            before = time.perf_counter()
            for piece in pieces:
                feed(piece)
            times.append(time.perf_counter() - before)
        return sum(map(len, pieces)) / min(times)

    steps = [[token] for token in ids[:_STEPS]]
    generation, prompt = speed(0, steps), speed(0, [ids[:_PROMPT]])
    feed(ids[_PROMPT:])
    at_depth = speed(_DEPTH, steps)
    return Figures(prompt, generation, at_depth, start_seconds, resident_bytes("VmHWM") / 2**20)


def _best(samples: list[Figures]) -> Figures:
    *speeds, starts, peaks = zip(*samples, strict=True)
    return Figures(*map(max, speeds), min(starts), min(peaks))


def _sampling_share(path: str) -> float:
    """Of `generate`'s time after the first token, the part that is spent outside the model."""
    import tensorkiln as tk
    from tensorkiln.language.sequence import Sequence

    calls, feed = [], Sequence.feed

    def timed(sequence: Sequence, ids: list[int]) -> np.ndarray:
        before, logits = time.perf_counter(), feed(sequence, ids)
        calls.append((before, time.perf_counter()))
        return logits

    Sequence.feed = timed
    "".join(tk.LanguageModel(path, _THREADS).generate(_QUESTION, max_tokens=256, seed=0))
    starts, ends = np.transpose(calls)
    return 1 - (ends - starts)[1:].sum() / (ends[-1] - ends[0])


def _perplexity(load: Callable[[], Runtime]) -> float:
    encode, feed, _ = load()
    ids, surprises = encode(_TEXT)[:_PROMPT], []
    for token, following in pairwise(ids):
        logits = feed([token]).astype(np.float64)
        surprises.append(np.logaddexp.reduce(logits) - logits[following])
    return float(np.exp(np.mean(surprises)))


def print_speeds(paths: list[Path], rounds: int) -> None:
    """llama.cpp runs with and without flash attention, and its better figure counts."""
    print_headings(
        ("File", "Prompt", "Generation", "At 2,000", "Compile, s", "Start, s", "Memory", "Sampling")
    )
    for path in paths:
        ours, theirs = [], []
        loaders = [(ours, partial(_tensorkiln, str(path)))]
        loaders += [(theirs, partial(_llama_cpp, str(path), flash)) for flash in (False, True)]
        for samples, load in loaders * rounds:
            samples.append(in_new_process(_measure, load, time.time()))
        a, b = _best(ours), _best(theirs)
        speeds = (f"{x:,.4g} ({x / y:.2f}x)" for x, y in zip(a[:3], b[:3], strict=True))
        starts = f"{ours[0].start_seconds:.1f}", f"{a.start_seconds:.2f}"
        share = in_new_process(_sampling_share, str(path))
        print_row(
            [path.stem, *speeds, *starts, f"{a.megabytes / b.megabytes:.2f}x", f"{share:.1%}"]
        )


def print_perplexities(paths: list[Path], hub_names: dict[str, str]) -> None:
    print_headings(("Weights", "Perplexity", "llama.cpp's"))
    for size, name in hub_names.items():
        for weights in (None, "q8", "q4"):
            ours = in_new_process(_perplexity, partial(_tensorkiln, name, weights))
            print_row([f"{size}, weights={weights!r}", f"{ours:.2f}", "-"])
    for path in paths:
        loaders = partial(_tensorkiln, str(path)), partial(_llama_cpp, str(path), False)
        print_row([path.stem, *(f"{in_new_process(_perplexity, it):.2f}" for it in loaders)])


def main() -> None:
    from gguf_files import HUB_NAMES, gguf_file  # or every measured process would import gguf

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the files are kept")
    parser.add_argument("cases", nargs="*", help=f"by default {' '.join(CASES)}; or 8B-q4_0")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    cases = [name.split("-") for name in arguments.cases or CASES]
    paths = {gguf_file(arguments.folder, size, form): size for size, form in cases}
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TENSORKILN_CACHE"] = cache
        print_speeds(list(paths), arguments.rounds)
        print()
        trained = {size: name for size, name in HUB_NAMES.items() if size in paths.values()}
        print_perplexities([path for path, size in paths.items() if size in trained], trained)


if __name__ == "__main__":
    main()

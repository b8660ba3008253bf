"""Compares the logits of language models with those of transformers, in float32.

    pip install torch
    python scripts/language_logits.py [MODEL ...]

A MODEL is a folder or a name on the hub. Without any, the tests' small models of each family are
compared, from safetensors and from GGUF, and so is the NumPy oracle that the tests rely on.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM
from transformers.utils import logging

import tensorkiln as tk

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from tiny_language_models import FAMILIES, TinyModel

TOLERANCE = 1e-4
TOKENS, STEPS = 300, 8  # the last of them are fed one by one


def reference(source: str | Path) -> tuple[list[int], np.ndarray]:
    """Some ids, and the logits of the last `STEPS`."""
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    ids = np.random.default_rng(0).integers(model.config.vocab_size, size=TOKENS).tolist()
    with torch.no_grad():
        return ids, model(torch.tensor([ids]), logits_to_keep=STEPS).logits[0].numpy()


def logits_of(source: str | Path, ids: list[int]) -> np.ndarray:
    sequence = tk.LanguageModel(source).sequence()
    sequence.feed(ids[:-STEPS])
    return np.array([sequence.feed([token]) for token in ids[-STEPS:]])


def differences(sources: list[str], scratch: Path):
    for source in sources:
        ids, expected = reference(source)
        yield source, logits_of(source, ids) - expected
    for family in () if sources else FAMILIES:
        model = TinyModel.of(family)
        ids, expected = reference(folder := model.save(scratch / family))
        yield f"{family}, safetensors", logits_of(folder, ids) - expected
        yield f"{family}, oracle", model.logits(ids)[-STEPS:] - expected
        if "max_window_layers" not in model.config:  # GGUF has no key for it
            yield f"{family}, GGUF", logits_of(model.save_gguf(folder / "a.gguf"), ids) - expected


def main() -> None:
    logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        errors = {name: np.abs(it).max() for name, it in differences(sys.argv[1:], Path(scratch))}
    for name, error in errors.items():
        print(f"{error:.1e}  {name}")
    if not all(error <= TOLERANCE for error in errors.values()):
        sys.exit(f"some logits differ by more than {TOLERANCE}")


if __name__ == "__main__":
    main()

"""Each family's logits, from each kind of file, against a NumPy oracle."""

import re
from itertools import cycle
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest
from tiny_language_models import FAMILIES, TinyModel

import tensorkiln as tk

IDS = np.random.default_rng(0).integers(96, size=300).tolist()


def errors_of(source, tiny, ids=IDS, **options):
    """For a prompt of more than one chunk, a few tokens, and single ones."""
    sequence, expected = tk.LanguageModel(source, **options).sequence(), tiny.logits(ids)
    pieces = ids[:-6], ids[-6:-2], ids[-2:-1], ids[-1:]
    return np.array([sequence.feed(it) - expected[len(sequence) - 1] for it in pieces])


def rms(errors):
    return np.sqrt(np.mean(errors**2))


@pytest.mark.parametrize(
    ("family", "dtype"), [*zip(FAMILIES, cycle([np.float32, np.float16, ml_dtypes.bfloat16]))]
)
def test_safetensors(family, dtype, tmp_path):
    tiny = TinyModel.of(family)
    narrow = {name: it.astype(dtype) for name, it in tiny.tensors.items()}
    folder = TinyModel(tiny.config, narrow).save(tmp_path, shards=3 if family == "qwen2" else 1)
    tiny.tensors = {name: it.astype(np.float32) for name, it in narrow.items()}
    assert np.abs(errors_of(folder, tiny)).max() < 1e-4


@pytest.mark.parametrize("family", ["llama3", "biased", "mistral", "qwen2", "qwen3"])
def test_gguf_of_floats(family, tmp_path):
    tiny = TinyModel.of(family, num_hidden_layers=1)
    path = tiny.save_gguf(tmp_path / "model.gguf", ("F16", "BF16", "F32"))
    assert np.abs(errors_of(path, tiny)).max() < 1e-4


def test_gguf_of_every_block_type(tmp_path):
    """The logits are about 1 in size. What differs is the rounding of activations and the cache."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 1}
    tiny = TinyModel.of("llama3", **sizes)
    types = ("Q4_K", "Q5_K", "Q4_1", "Q5_0", "Q8_0", "Q4_0", "Q5_1", "F16", "Q6_K")
    assert rms(errors_of(tiny.save_gguf(tmp_path / "model.gguf", types), tiny)) < 0.03


@pytest.mark.parametrize("weights", ["q8", "q4"])
def test_quantising(weights, tmp_path):
    tiny = TinyModel.of(num_hidden_layers=1, intermediate_size=80 if weights == "q8" else 96)
    folder = tiny.save(tmp_path)
    wider = {"embed_tokens": "Q8_0", "v_proj": "Q8_0", "down_proj": "Q5_0"}
    for name, array in tiny.tensors.items():
        if array.ndim == 2 and array.shape[1] % 32 == 0:
            type = "Q8_0" if weights == "q8" else wider.get(name.split(".")[-2], "Q4_0")
            kind = gguf.GGMLQuantizationType[type]
            tiny.tensors[name] = gguf.dequantize(gguf.quantize(array, kind), kind)
    assert 1e-3 < rms(errors_of(folder, tiny, weights=weights)) < 0.03


def test_a_tied_table_may_be_stored_under_either_name_or_both(tmp_path, cache_folder):
    tiny = TinyModel.of(num_hidden_layers=1, vocab_size=2048)
    table = tiny.tensors["model.embed_tokens.weight"]
    both = tiny.tensors | {"lm_head.weight": table.copy()}
    only_head = {name: it for name, it in both.items() if "embed" not in name}
    for tensors in both, only_head:
        folder = TinyModel(tiny.config, tensors).save(tmp_path)
        assert np.abs(errors_of(folder, tiny, IDS[:9])).max() < 1e-4
    assert max(it.stat().st_size for it in cache_folder.iterdir()) < 2 * table.nbytes


def granite_of_the_manual():
    page = (Path(__file__).parents[2] / "docs" / "architectures.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], names := {})
    return names["granite"]


def test_a_users_architecture_is_cached_but_never_stale(tmp_path, cache_folder):
    factors = {"embedding_multiplier": 1, "residual_multiplier": 1, "attention_multiplier": 0.25}
    tiny = TinyModel.of(model_type="granite", num_hidden_layers=1, logits_scaling=1, **factors)
    folder, granite, offsets = tiny.save(tmp_path), granite_of_the_manual(), np.zeros(96, "f4")

    def architecture(model, ids):
        return granite(model, ids) + offsets

    for entries, offset in enumerate([0, 5], 1):
        offsets[:] = offset
        errors = errors_of(folder, tiny, IDS[:9], architecture=architecture)
        assert np.abs(errors - offset).max() < 1e-4
        assert len(list(cache_folder.iterdir())) == entries
    with pytest.raises(tk.UnsupportedError, match="'granite', which is none of the supported"):
        tk.LanguageModel(folder)
    with pytest.raises(tk.ShapeError, match=r"last token's logits, not float32\[1, 96\]"):
        tk.LanguageModel(folder, architecture=lambda *given: granite(*given)[None])

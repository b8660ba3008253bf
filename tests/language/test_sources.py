"""Opening a model's files: what is refused, and what the compile cache keeps."""

import json
import os
import struct
import subprocess
import sys

import numpy as np
import pytest
from tiny_language_models import TinyModel

import tensorkiln as tk

Unsupported, Malformed = tk.UnsupportedError, tk.FormatError
UP = "model.layers.0.mlp.up_proj"


@pytest.fixture
def tiny():
    return TinyModel.of(num_hidden_layers=1)


def check(model, tiny):
    logits = model.sequence().feed([3, 1, 4])
    np.testing.assert_allclose(logits, tiny.logits([3, 1, 4])[-1], atol=1e-4)


# Refusals


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"model_type": "gemma3"}, Unsupported, "architecture is 'gemma3'"),
        ({"model_type": ["llama"]}, Unsupported, "architecture is"),
        ({"hidden_act": "gelu"}, Unsupported, "hidden_act = 'gelu'"),
        ({"is_causal": False}, Unsupported, "is_causal"),
        ({"quantization_config": {"quant_method": "awq"}}, Unsupported, "by 'awq'"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, Unsupported, "'yarn'"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, Unsupported, "'dynamic'"),
        ({"rope_parameters": {"full_attention": {}}}, Unsupported, "each type of layer"),
        ({"partial_rotary_factor": 0.5}, Unsupported, "partial_rotary_factor = 0.5"),
        ({"model_type": "mistral", "layer_types": ["mamba"]}, Unsupported, "'mamba'"),
        ({"model_type": "mistral", "layer_types": []}, Malformed, "type of layer 0"),
        ({"model_type": "mistral", "sliding_window": 0}, Malformed, "sliding_window must"),
        ({"rope_scaling": {"type": "linear"}}, Malformed, "has no factor"),
        ({"rope_scaling": 2}, Malformed, "rope_scaling must be an object"),
        ({"rope_theta": 1e300}, Malformed, "rope_theta must be"),
        ({"hidden_size": "64"}, Malformed, "hidden_size must be a positive whole number"),
        ({"hidden_size": 32}, Malformed, r"embed_tokens.weight' is \[96, 64\], not \[96, 32\]"),
        ({"vocab_size": 95}, Malformed, r"not \[95, 64\]"),
        ({"num_attention_heads": 2}, Malformed, r"q_proj.weight' is \[64, 64\], not \[32, 64\]"),
        ({"num_key_value_heads": 3}, Malformed, "4 heads cannot share 3"),
        ({"num_hidden_layers": 2**31 - 1}, Malformed, "no tensor 'model.layers.1.input_layernorm"),
        ({"tie_word_embeddings": False}, Malformed, "no tensor 'lm_head.weight'"),
        ({"attention_bias": True}, Malformed, "no tensor .*q_proj.bias"),
        ({"attention_bias": "no"}, Malformed, "attention_bias must be true or false"),
    ],
)
def test_configurations_that_are_refused(tiny, changes, error, message, tmp_path):
    tiny.config |= changes
    with pytest.raises(error, match=message) as caught:
        tk.LanguageModel(tiny.save(tmp_path))
    assert str(caught.value).startswith(str(tmp_path))


@pytest.mark.parametrize(
    ("name", "array", "message"),
    [
        ("score.weight", np.ones((2, 64), "f4"), "does not use its 'score.weight'"),
        (f"{UP}.weight", np.ones((96, 64), "i1"), "up_proj.weight' is 'I8'"),
        (f"{UP}.weight", np.ones((1, 64), "f4"), r"is \[1, 64\], not \[96, 64\]"),
        (f"{UP}.bias", np.ones(1, "f4"), r"is \[1\], not \[96\]"),
        ("lm_head.weight", np.ones((), "f4"), r"is \[\], not \[96, 64\]"),
    ],
)
def test_tensors_that_are_refused(tiny, name, array, message, tmp_path):
    tiny.tensors[name] = array
    with pytest.raises(tk.Error, match=message):
        tk.LanguageModel(tiny.save(tmp_path))


@pytest.mark.parametrize("weight", [np.nan, -np.inf, 1e30])
def test_weights_that_cannot_be_quantised(tiny, weight, tmp_path):
    tiny.tensors[f"{UP}.weight"][5, 7] = weight
    with pytest.raises(Malformed, match=r"up_proj.* huge or not finite"):
        tk.LanguageModel(tiny.save(tmp_path), weights="q4")


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", None, "config.json: cannot read .*No such file"),
        ("config.json", b"{", "config.json: cannot read it"),
        ("config.json", b"[]", "config.json: it holds no JSON object"),
        ("config.json", b"{}", "configuration has no"),
        ("model-00002-of-00002.safetensors", None, "cannot read .*00002-of-00002.*No such file"),
        ("model-00002-of-00002.safetensors", b"", "00002-of-00002.safetensors: it is empty"),
        ("model-00002-of-00002.safetensors", slice(-1), "00002.safetensors: cannot read it"),
        ("model-00002-of-00002.safetensors", b"<html>" * 9, "00002.safetensors: cannot read it"),
        ("model.safetensors.index.json", b"{}", "weight_map must name"),
        (
            "model.safetensors.index.json",
            b'{"weight_map": {"a": "../a.safetensors"}}',
            "same folder",
        ),
        ("model.safetensors.index.json", None, "has no model"),
    ],
)
def test_damaged_folders(tiny, file, content, message, tmp_path):
    path = tiny.save(tmp_path, shards=2) / file
    if content is None:
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[content] if isinstance(content, slice) else content)
    with pytest.raises(Malformed, match=message):
        tk.LanguageModel(tmp_path)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"metadata": {"general.architecture": "phi3"}}, Unsupported, "architecture is 'phi3'"),
        ({"metadata": {"general.type": "adapter"}}, Malformed, "is 'adapter', not a whole model"),
        ({"metadata": {"prism.hadamard.version": 1}}, Unsupported, "prism.hadamard.version = 1"),
        ({"metadata": {"llama.expert_count": 8}}, Unsupported, "llama.expert_count = 8"),
        ({"metadata": {"llama.rope.scaling.type": "yarn"}}, Unsupported, "'yarn'"),
        ({"metadata": {"llama.rope.dimension_count": 8}}, Unsupported, "dimension_count = 8"),
        ({"metadata": {"llama.attention.causal": False}}, Unsupported, "causal = False"),
        ({"metadata": {"llama.attention.value_length": 8}}, Unsupported, "value_length = 8"),
        ({"metadata": {"llama.block_count": None}}, Malformed, "has no llama.block_count"),
        ({"metadata": {"llama.block_count": 2**30}}, Malformed, "no tensor 'blk.1.attn_norm"),
        ({"metadata": {"llama.attention.head_count": [4, 2]}}, Malformed, "head_count must be"),
        ({"metadata": {"llama.attention.head_count": 6}}, Malformed, "blk.0.attn_q.weight' is"),
        ({"metadata": {"split.count": 2}}, Malformed, "one of 2 parts"),
        ({"types": ["MXFP4"]}, Unsupported, "type of 'token_embd.weight' is 'MXFP4'"),
        ({"extra": {"x": (np.zeros((1, 84), "u1"), "Q2_K")}}, Unsupported, "'Q2_K'"),
        ({"extra": {"blk.0.ffn_gate_inp.weight": (np.ones(4, "f4"), "F32")}}, Unsupported, "inp"),
        ({"extra": {"rope_freqs.weight": (np.ones(3, "f4"), "F32")}}, Malformed, "8 positive"),
    ],
)
def test_gguf_files_that_are_refused(tiny, options, error, message, tmp_path):
    with pytest.raises(error, match=message):
        tk.LanguageModel(tiny.save_gguf(tmp_path / "a.gguf", **options))


def test_damaged_gguf_files(tiny, tmp_path):
    lists = {"tokenizer.ggml.tokens": ["a", "b"], "tokenizer.ggml.scores": [0.5, 1.5]}
    path = tiny.save_gguf(tmp_path / "a.gguf", metadata=lists)
    whole = path.read_bytes()

    def with_count_after(key, count):
        at = whole.index(key) + len(key) + 8
        return whole[:at] + struct.pack("<Q", count) + whole[at + 8 :]

    cases = [(whole[:size], "cut short") for size in [*range(4, 1500, 37), len(whole) - 1]]
    cases += [(b"", "is empty"), (b"GG", "not a GGUF file"), (b"<html>", "not a GGUF file")]
    cases += [(b"GGUF\x09" + whole[5:], "version 9"), (b"GGUF\0\0\0\3" + whole[8:], "big-endian")]
    cases += [(with_count_after(b"ggml.scores", 2**63), "cut short")]
    cases += [(with_count_after(b"ggml.tokens", 2**40), "metadata is damaged")]
    cases += [(whole.replace(b"block_count", b"block_coun\xff"), "cannot be read as GGUF")]
    cases += [(whole.replace(b"embd.weight\2\0\0\0\x40", b"embd.weight\2\0\0\0\x41"), "overlap")]
    shape = b"embd.weight" + struct.pack("<IQQ", 2, 64, 96)
    cases += [(whole.replace(shape + b"\0", shape + b"\x1f"), "unknown type number 31")]
    for content, message in cases:
        path.write_bytes(content)
        with pytest.raises(tk.Error, match=f"a.gguf.*{message}"):
            tk.LanguageModel(path)


@pytest.mark.parametrize(
    "source", ["typo", "a/typo.gguf", "./a/typo", "/a/typo", "a/b/typo", "here/typo", "a\0b"]
)
def test_a_missing_path_is_not_sought_on_the_hub(source, tmp_path, monkeypatch):
    monkeypatch.delattr("tensorkiln.language.sources.hub.hub_path")
    monkeypatch.chdir(tmp_path)
    os.mkdir("here")
    with pytest.raises(Malformed, match="there is no file or folder"):
        tk.LanguageModel(source)


def test_bad_options(tiny, tmp_path):
    path = tiny.save_gguf(tmp_path / "a.gguf", ["Q8_0"])
    cases = [{"source": it} for it in (None, "", 3, b"a.gguf")]
    cases += [{"weights": "q3"}, {"weights": "q4"}, {"threads": 0}, {"context": 0}, {"progress": 1}]
    for options in [*cases, {"architecture": "llama"}, {"architecture": print}]:
        with pytest.raises(tk.OptionError):
            tk.LanguageModel(**{"source": path} | options)


def test_without_the_extra_the_message_says_what_to_install():
    script = """
import sys
sys.modules.update(dict.fromkeys("gguf huggingface_hub jinja2 safetensors tokenizers".split()))
import tensorkiln as tk
try:
    tk.LanguageModel("model.gguf")
except tk.UnsupportedError as error:
    print(error)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "pip install 'tensorkiln[llm]'" in printed


# What loads


def test_a_split_gguf_file_by_any_part_or_by_its_folder(tiny, tmp_path):
    harmless = {"llama.expert_count": 0, "llama.vocab_size": 96, "llama.rope.scaling.type": "none"}
    harmless |= {"llama.attention.layer_norm_epsilon": 1e-5, "llama.expert_used_count": 2}
    tiny.save_gguf(tmp_path / "a.gguf", metadata=harmless, split=4)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 3
    for source in parts[0], parts[2], tmp_path:
        check(model := tk.LanguageModel(source, context=3), tiny)
    with pytest.raises(tk.LimitError, match="context of 3"):
        model.sequence().feed([1] * 4)
    with pytest.raises(tk.LimitError, match="the model's own is 700"):
        tk.LanguageModel(tmp_path, context=701)
    with pytest.raises(tk.Error, match="tokenizer"):
        model.encode("a model without one still takes ids")
    parts[1].rename(tmp_path / "b.gguf")
    with pytest.raises(Malformed, match=r"cannot read .*a-00002-of-00003"):
        tk.LanguageModel(parts[0])
    with pytest.raises(tk.OptionError, match=r"one of: a-00001-of-00003\.gguf, b\.gguf"):
        tk.LanguageModel(tmp_path)


def test_a_missing_tokenizer_is_reported_with_the_folder_that_was_opened(tiny, tmp_path):
    for folder in tiny.save(tmp_path / "cold"), tiny.save(tmp_path / "warm"):
        with pytest.raises(Malformed) as caught:
            tk.LanguageModel(folder).encode("a")
        assert str(caught.value) == f"{folder}: it has no tokenizer.json"


def test_a_model_outlives_its_files_and_is_cached_by_their_content(tmp_path):
    first, second = (
        TinyModel.of("llama3", seed, num_hidden_layers=1, vocab_size=5000) for seed in (0, 1)
    )
    file, activities = first.save(tmp_path) / "model.safetensors", []
    cold = tk.LanguageModel(tmp_path, progress=lambda activity, *_: activities.append(activity))
    warm = tk.LanguageModel(tmp_path, progress=lambda *_: pytest.fail("it was compiled again"))
    assert {"reading weights", "making machine code"} <= set(activities)
    before = file.stat()
    with file.open("r+b") as opened:
        opened.write((second.save(tmp_path / "second") / file.name).read_bytes())
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    check(cold, first)
    check(warm, first)
    check(tk.LanguageModel(tmp_path), second)
    (tmp_path / "config.json").write_text(json.dumps(first.config | {"model_type": "other"}))
    with pytest.raises(Unsupported):
        tk.LanguageModel(tmp_path)


def test_a_file_that_is_written_during_the_compile_is_not_cached(tiny, tmp_path, cache_folder):
    path = tiny.save_gguf(tmp_path / "a.gguf")

    def append(activity, done, total):
        if activity == "making machine code":
            with path.open("ab") as file:
                file.write(b"\0")

    with pytest.raises(Malformed, match="changed while it was being read"):
        tk.LanguageModel(path, progress=append)
    assert not list(cache_folder.glob("*.kiln"))


@pytest.mark.parametrize("stage", ["reading weights", "optimise", "writing kernels"])
def test_a_file_that_shrinks_during_the_compile_is_not_read_further(tiny, stage, tmp_path):
    path = tiny.save_gguf(tmp_path / "a.gguf", ["F16", "Q8_0"])
    with pytest.raises(Malformed, match="changed while it was being read"):
        tk.LanguageModel(path, progress=lambda now, *_: now == stage and path.write_bytes(b""))


def test_a_model_too_large_for_the_cache_says_so(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORKILN_CACHE_MIB", "1")
    tiny = TinyModel.of(num_hidden_layers=1, vocab_size=5000)
    with pytest.warns(tk.Notice, match="raise TENSORKILN_CACHE_MIB"):
        check(tk.LanguageModel(tiny.save(tmp_path)), tiny)


def test_a_warm_start_imports_neither_the_readers_nor_the_compiler(tiny, tmp_path):
    path = tiny.save_gguf(tmp_path / "a.gguf", ["Q4_0", "BF16"])
    expected = tk.LanguageModel(path).sequence().feed([1, 2]).tolist()
    script = """
import json, sys, tensorkiln as tk
logits = tk.LanguageModel(sys.argv[1]).sequence().feed([1, 2])
print(json.dumps([logits.tolist(), list(sys.modules)]))
"""
    logits, modules = json.loads(subprocess.check_output([sys.executable, "-c", script, path]))
    assert logits == expected
    slow = {"gguf", "safetensors", "huggingface_hub", "onnx"}
    assert not slow.union(f"tensorkiln.{it}" for it in ("operators", "passes")) & set(modules)

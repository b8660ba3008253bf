"""The ONNX folders of onnxruntime-genai's builder, as language models."""

import json
import shutil
import subprocess
import sys

import huggingface_hub.constants
import numpy as np
import pytest
from genai_models import CONTEXT, KV_HEADS, SIZE, VOCABULARY, Decoder, info
from onnx_runtime import assert_same, oracle

import tensorkiln as tk

IDS = np.random.default_rng(0).integers(0, VOCABULARY, CONTEXT).tolist()
FORMS = {
    "plain": {},
    "pruned, with positions": {"head": "pruned", "kind": "positions", "layers": 1},
    "shared int4": {"head": "shared int4", "layers": 1},
    "float16": {"dtype": np.float16, "layers": 1},
    "growing past": {"kind": "growing", "layers": 1},
    "sliding cache": {"local_window_size": 5, "sliding_window_cache": 1, "layers": 1},
}


def expected(decoder, ids):
    """The last logits of a single run on all the tokens."""
    past = np.zeros((1, KV_HEADS, CONTEXT * bool(decoder.attention), SIZE), decoder.dtype)
    feeds = decoder.feeds(ids) | {name: past for name, _ in decoder.caches()}
    return oracle(decoder.model()).run(None, feeds)[0][0, -1].astype(np.float32)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return Decoder().save(tmp_path_factory.mktemp("genai"))


@pytest.mark.parametrize("form", FORMS.values(), ids=list(FORMS))
def test_logits_are_onnx_runtimes(tmp_path, form):
    decoder = Decoder(**form)
    model = tk.LanguageModel(decoder.save(tmp_path))
    sequence, tolerance = model.sequence(), 1e-2 if "dtype" in form else 1e-4
    for end in 7, 8, 9, 280, 281:  # the cache grows on the way
        logits = sequence.feed(IDS[len(sequence) : end])
        assert_same(logits, expected(decoder, IDS[:end]), tolerance)
    sequence.rewind(8)
    assert_same(sequence.feed([3, 4]), expected(decoder, [*IDS[:8], 3, 4]), tolerance)
    results = [step.results for step in model._decoder.runner.explain().steps]
    assert sum(f"[1, {KV_HEADS}, capacity, " in it for it in results) == len(decoder.caches())
    assert any(", end, " in it for it in results) <= (decoder.kind == "growing")
    assert not any(f"tokens, {VOCABULARY}]" in it for it in results)


def test_the_context_ends_where_the_rotations_would_change(tmp_path):
    decoder = Decoder(1, long_after=12)
    model = tk.LanguageModel(decoder.save(tmp_path))
    assert model.context == 12
    assert_same(model.sequence().feed(IDS[:12]), expected(decoder, IDS[:12]))
    options = {"provider_options": [{"webgpu": {"multiRotaryCacheConcatOffset": "9"}}]}
    assert tk.LanguageModel(decoder.save(tmp_path, {"session_options": options})).context == 9


def test_a_warm_start_imports_no_compiler_and_sees_new_weights(tmp_path):
    logits = tk.LanguageModel(Decoder(1).save(tmp_path)).sequence().feed([1, 2])
    script = f"""
import sys, tensorkiln as tk
print(tk.LanguageModel({str(tmp_path)!r}).sequence().feed([1, 2]).tolist())
assert not {{"onnx", "tensorkiln.operators"}} & sys.modules.keys()"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    assert json.loads(printed) == logits.tolist()
    weights = tmp_path / "model.onnx.data"
    (np.fromfile(weights, np.float32) / 2).tofile(weights)
    assert not np.allclose(tk.LanguageModel(tmp_path).sequence().feed([1, 2]), logits)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"type": "phi3v", "vision": {"filename": "v.onnx"}}, "'phi3v', with the parts vision"),
        ({"decoder": {"pipeline": [{}]}}, "with the parts pipeline"),
        ({"decoder": {"filename": "../model.onnx"}}, "in the same folder"),
        ({"decoder": {"filename": "absent.onnx"}}, "absent.onnx"),
        ({"decoder": {"filename": 3}}, "filename must be a string"),
        ({"decoder": {"head_size": 8}}, "the past must have shape"),
        ({"decoder": {"num_hidden_layers": 1}}, "input 'past_key_values.1.key' is not supported"),
        ({"decoder": {"inputs": {"input_ids": "ids"}}}, "input 'input_ids' is not supported"),
        ({"decoder": {"outputs": {"logits": "scores"}}}, "and give 'scores'"),
        ({"decoder": {"outputs": {"present_key_names": "k%d"}}}, "has no output 'k0'"),
        ({"context_length": 0}, "context_length must be a positive"),
    ],
)
def test_configurations_are_refused(tmp_path, changes, message):
    with pytest.raises(tk.Error, match=message):
        tk.LanguageModel(Decoder().save(tmp_path, **changes))


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        (info("past.0.conv", np.float32, 1, 4, 3), "input 'past.0.conv' is not supported"),
        (info("position_ids", np.int64, 3, "batch", "tokens"), r"cannot take int64\[1, tokens\]"),
        (info("position_ids", np.int64, 1, 64), r"is int64\[1, 64\], and cannot take"),
    ],
)
def test_other_inputs_are_refused(tmp_path, declared, message):
    decoder = Decoder()
    decoder.inputs.append(declared)
    with pytest.raises(tk.UnsupportedError, match=message):
        tk.LanguageModel(decoder.save(tmp_path))


def test_damaged_folders_and_other_weights_are_refused(folder, tmp_path):
    with pytest.raises(tk.OptionError, match="weights= is not for ONNX folders"):
        tk.LanguageModel(folder, weights="q4")
    for name, content, message in [
        ("model.onnx.data", b"short", "is cut short"),
        ("model.onnx", b"short", "not an ONNX model"),
        ("genai_config.json", b"[]", "holds no JSON object"),
        ("genai_config.json", None, "has an ONNX model, but not the genai_config.json"),
    ]:
        shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
        (tmp_path / name).write_bytes(content) if content else (tmp_path / name).unlink()
        with pytest.raises(tk.Error, match=message):
            tk.LanguageModel(tmp_path)


def test_a_folder_on_the_hub_is_chosen_by_its_name(folder, tmp_path, monkeypatch):
    names = [it.name for it in folder.iterdir()]
    listing = [f"{place}/{it}" for place in ("cpu/cpu-int4", "gpu/gpu-fp16") for it in names]
    snapshot, fetched = tmp_path / "snapshot", []

    def download(repository, name, **_):
        fetched.append(name)
        (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(folder / name.split("/")[-1], snapshot / name)

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: snapshot)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: listing)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(tk.OptionError, match="of: cpu/cpu-int4, gpu/gpu-fp16"):
        tk.LanguageModel("owner/model")
    logits = tk.LanguageModel("owner/model:int4").sequence().feed(IDS[:3])
    assert sorted(fetched) == sorted(listing[: len(names)])
    assert_same(logits, expected(Decoder(), IDS[:3]))

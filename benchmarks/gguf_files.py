"""The GGUF files that the language benchmark runs: SmolLM2, and a large model of random weights."""

from __future__ import annotations

import ctypes
import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401 (it lets safetensors give bfloat16)
import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file

HUB_NAMES = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")}

# The sizes of Llama 3.1 8B.
_LARGE = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}


def gguf_file(folder: Path, size: str, form: str) -> Path:
    """It is written if it is not there. A `form` is one of llama.cpp's, such as "q4_k_m"."""
    path = folder / f"{size}-{form}.gguf"
    if path.exists():
        return path
    write: Callable[[Path], None]
    if size not in HUB_NAMES:
        write = _write_random
    elif form == "f16":
        write = partial(_write_trained, _downloaded(size))
    else:
        write = partial(_quantize, gguf_file(folder, size, "f16"), form)
    folder.mkdir(parents=True, exist_ok=True)
    write(draft := path.with_suffix(".draft"))
    return draft.rename(path)


def _downloaded(size: str) -> Path:
    return Path(snapshot_download(HUB_NAMES[size], allow_patterns=["*.json", "*.safetensors"]))


def _read(folder: Path, name: str) -> dict:
    return json.loads((folder / name).read_bytes())


def _write_trained(folder: Path, path: Path) -> None:
    config = _read(folder, "config.json")
    writer = _writer(path, folder, config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    for name, array in sorted(load_file(folder / "model.safetensors").items()):
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # GGUF rotates neighbours
            halves = array.reshape(-1, 2, head_size // 2, array.shape[1])
            array = halves.swapaxes(1, 2).reshape(array.shape)
        stored = array.astype(np.float16 if array.ndim == 2 else np.float32)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), stored)
    _finish(writer)


def _write_random(path: Path) -> None:
    """In Q4_0, with SmolLM2's tokenizer."""
    folder, kind = _downloaded("135M"), gguf.GGMLQuantizationType.Q4_0
    writer = _writer(path, folder, _read(folder, "config.json") | _LARGE)
    rng = np.random.default_rng(0)
    for name, shape in _large_tensors():
        if len(shape) == 1:
            writer.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
            continue
        blocks = rng.integers(0, 2**16, (shape[0], shape[1] // 32, 9), np.uint16)
        signs = blocks[..., 0] & 0x8000
        blocks[..., 0] = np.float16(shape[1] ** -0.5 / 8).view(np.uint16) | signs
        rows = blocks.reshape(shape[0], -1).view(np.uint8)
        writer.add_tensor(f"{name}.weight", rows, raw_dtype=kind)
    _finish(writer)


def _large_tensors() -> Iterator[tuple[str, tuple[int, ...]]]:
    vocabulary, width, inner, layers, heads, kv_heads = _LARGE.values()
    shared = width // heads * kv_heads
    layer = {
        **dict.fromkeys(["attn_norm", "ffn_norm"], (width,)),
        **dict.fromkeys(["attn_q", "attn_output"], (width, width)),
        **dict.fromkeys(["attn_k", "attn_v"], (shared, width)),
        **dict.fromkeys(["ffn_gate", "ffn_up"], (inner, width)),
        "ffn_down": (width, inner),
    }
    yield from ((name, (vocabulary, width)) for name in ("token_embd", "output"))
    yield "output_norm", (width,)
    yield from ((f"blk.{n}.{name}", shape) for n in range(layers) for name, shape in layer.items())


def _writer(path: Path, folder: Path, config: dict) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(path, "llama", use_temp_file=True)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    tokenizer, kinds = _read(folder, "tokenizer.json"), gguf.TokenType
    tokens = [(f"[PAD{number}]", kinds.UNUSED) for number in range(config["vocab_size"])]
    for text, number in tokenizer["model"]["vocab"].items():
        tokens[number] = text, kinds.NORMAL
    for added in tokenizer["added_tokens"]:
        tokens[added["id"]] = added["content"], kinds.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([text for text, _ in tokens])
    writer.add_token_types([kind for _, kind in tokens])
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(_read(folder, "tokenizer_config.json")["chat_template"])
    return writer


def _finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _quantize(source: Path, form: str, path: Path) -> None:
    import llama_cpp

    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = gguf.LlamaFileType[f"MOSTLY_{form.upper()}"]
    if llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(options)):
        raise RuntimeError(f"llama.cpp could not quantise {source}")

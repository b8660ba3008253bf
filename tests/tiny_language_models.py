"""Small language models with seeded weights: their files, and their logits by plain NumPy."""

import json
from dataclasses import dataclass

import gguf
import numpy as np
from safetensors.numpy import save_file

SIZES = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 700,
    "rms_norm_eps": 1e-5,
}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
FAMILIES = {
    "llama": {"model_type": "llama", "tie_word_embeddings": True},
    "llama3": {"model_type": "llama", "rope_theta": 500_000.0, "rope_scaling": LLAMA3},
    "biased": {
        "model_type": "llama",
        "attention_bias": True,
        "mlp_bias": True,
        "rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1000.0},
    },
    "mistral": {"model_type": "mistral", "sliding_window": 5},
    "qwen2": {"model_type": "qwen2", "rope_theta": 1e6, "tie_word_embeddings": True},
    "qwen2-window": {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 7,
        "max_window_layers": 1,
    },
    "qwen3": {"model_type": "qwen3", "head_dim": 32, "num_key_value_heads": 1},
}


@dataclass
class TinyModel:
    config: dict
    tensors: dict

    @classmethod
    def of(cls, family="llama", seed=0, **changes):
        config = SIZES | FAMILIES[family] | changes
        rng = np.random.default_rng(seed)
        tensors = {}
        for name, shape in _shapes(config).items():
            spread = shape[-1] ** -0.5 if len(shape) == 2 else 0.2
            tensors[name] = rng.normal("norm" in name, spread, shape).astype(np.float32)
        return cls(config, tensors)

    def save(self, folder, shards=1):
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config))
        if shards == 1:
            save_file(self.tensors, folder / "model.safetensors")
            return folder
        files = [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
        homes = {name: files[n % shards] for n, name in enumerate(self.tensors)}
        for file in files:
            save_file({n: it for n, it in self.tensors.items() if homes[n] == file}, folder / file)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
        return folder

    def save_gguf(self, path, types=("F32",), metadata=(), extra=(), split=0):
        """Matrices take the `types` in turn, and this model's own become what the file holds."""
        config, family = self.config, self.config["model_type"].replace("mistral", "llama")
        writer = gguf.GGUFWriter(path, family, split_max_tensors=split)
        for key, value in (self._metadata(family) | dict(metadata)).items():
            if type(value) is int:
                writer.add_uint32(key, value)
            elif value is not None:
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, config["num_hidden_layers"])
        matrices = [name for name, it in self.tensors.items() if it.ndim == 2]
        for name, array in self.tensors.items():
            form = types[matrices.index(name) % len(types)] if name in matrices else "F32"
            kind = gguf.GGMLQuantizationType[form]
            stored = _random_blocks(array, kind) if "_K" in form else gguf.quantize(array, kind)
            self.tensors[name] = gguf.dequantize(stored, kind)
            if family == "llama" and ("q_proj" in name or "k_proj" in name):
                halves = np.arange(len(stored)).reshape(-1, 2, config["head_dim"] // 2)
                stored = stored[halves.swapaxes(1, 2).ravel()]
            label = names.get_name(name, try_suffixes=(".weight", ".bias")) or name
            writer.add_tensor(label, stored, raw_dtype=kind)
        if self._rope().get("rope_type") == "llama3":
            writer.add_tensor("rope_freqs.weight", self._slowdowns().astype(np.float32))
        for name, (array, form) in dict(extra).items():
            writer.add_tensor(name, array, raw_dtype=gguf.GGMLQuantizationType[form])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    def _metadata(self, family):
        config, rope = self.config, self._rope()
        is_linear = rope.get("rope_type") == "linear"
        values = {
            "block_count": config["num_hidden_layers"],
            "context_length": config["max_position_embeddings"],
            "embedding_length": config["hidden_size"],
            "feed_forward_length": config["intermediate_size"],
            "attention.head_count": config["num_attention_heads"],
            "attention.head_count_kv": config["num_key_value_heads"],
            "attention.key_length": config["head_dim"],
            "attention.value_length": config["head_dim"],
            "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
            "attention.sliding_window": config.get("sliding_window"),
            "rope.freq_base": rope["rope_theta"],
            "rope.scaling.type": "linear" if is_linear else None,
            "rope.scaling.factor": rope["factor"] if is_linear else None,
        }
        return {f"{family}.{key}": value for key, value in values.items()}

    # The oracle, in float64

    def logits(self, ids):
        """Of every token."""
        x = self.tensors["model.embed_tokens.weight"][ids].astype(np.float64)
        for number in range(self.config["num_hidden_layers"]):
            at = f"model.layers.{number}."
            x = x + self._attention(number, self._norm(f"{at}input_layernorm", x))
            y = self._norm(f"{at}post_attention_layernorm", x)
            gate, up = self._linear(f"{at}mlp.gate_proj", y), self._linear(f"{at}mlp.up_proj", y)
            x = x + self._linear(f"{at}mlp.down_proj", gate / (1 + np.exp(-gate)) * up)
        head = "lm_head" if "lm_head.weight" in self.tensors else "model.embed_tokens"
        return self._linear(head, self._norm("model.norm", x))

    def _attention(self, number, x):
        config, at, size = self.config, f"model.layers.{number}.self_attn.", self.config["head_dim"]
        q, k, v = (self._linear(f"{at}{it}_proj", x).reshape(len(x), -1, size) for it in "qkv")
        if config["model_type"] == "qwen3":
            q, k = self._norm(f"{at}q_norm", q), self._norm(f"{at}k_norm", k)
        k, v = (it.repeat(q.shape[1] // it.shape[1], 1) for it in (k, v))
        turns = np.exp(1j * np.arange(len(x))[:, None, None] * self._rates() / self._slowdowns())
        q, k = ((it[..., : size // 2] + 1j * it[..., size // 2 :]) * turns for it in (q, k))
        scores = (q.transpose(1, 0, 2) @ k.conj().transpose(1, 2, 0)).real / size**0.5
        slides = number >= config.get("max_window_layers", 0) and "sliding_window" in config
        ago = np.subtract.outer(range(len(x)), range(len(x)))
        shares = np.exp(scores) * (ago >= 0) * (ago < config["sliding_window"] if slides else 1)
        y = shares / shares.sum(-1, keepdims=True) @ v.swapaxes(0, 1)
        return self._linear(f"{at}o_proj", y.swapaxes(0, 1).reshape(len(x), -1))

    def _linear(self, name, x):
        return x @ self.tensors[f"{name}.weight"].T + self.tensors.get(f"{name}.bias", 0)

    def _norm(self, name, x):
        mean_square = (x * x).mean(-1, keepdims=True) + self.config["rms_norm_eps"]
        return x / np.sqrt(mean_square) * self.tensors[f"{name}.weight"]

    def _rope(self):
        given = self.config.get("rope_scaling") or self.config.get("rope_parameters") or {}
        return {"rope_theta": self.config.get("rope_theta", 10_000.0)} | given

    def _rates(self):
        pairs = self.config["head_dim"] // 2
        return self._rope()["rope_theta"] ** -(np.arange(pairs) / pairs)

    def _slowdowns(self):
        rope = self._rope()
        if rope.get("rope_type") != "llama3":
            return rope.get("factor", 1)
        turns = self._rates() * rope["original_max_position_embeddings"] / (2 * np.pi)
        band = rope["low_freq_factor"], rope["high_freq_factor"]
        return 1 / np.interp(turns, band, (1 / rope["factor"], 1))


def _shapes(config):
    width, inner, size = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    layer = {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    layer |= {"self_attn.q_proj": (queries, width), "self_attn.o_proj": (width, queries)}
    layer |= {f"self_attn.{it}_proj": (keys, width) for it in "kv"}
    layer |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width)}
    layer |= {"mlp.down_proj": (width, inner)}
    if config["model_type"] == "qwen3":
        layer |= {f"self_attn.{it}_norm": (size,) for it in "qk"}
    biased = [name for name in layer if "proj" in name and config.get("mlp_bias")]
    biased += [f"self_attn.{it}_proj" for it in "qkv" if config["model_type"] == "qwen2"]
    table = (config["vocab_size"], width)
    shapes = {"model.embed_tokens.weight": table, "model.norm.weight": (width,)}
    for number in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{number}.{name}.weight": it for name, it in layer.items()}
        shapes |= {f"model.layers.{number}.{name}.bias": layer[name][:1] for name in biased}
    return shapes if config.get("tie_word_embeddings") else shapes | {"lm_head.weight": table}


def _random_blocks(like, kind):
    """gguf reads the K types but cannot make them. Their float16 scales are set to suit."""
    rng = np.random.default_rng(like.size)
    blocks = rng.integers(0, 256, (like.size // 256, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    scales = {"Q4_K": [2e-4, 15e-4], "Q5_K": [1e-4, 15e-4], "Q6_K": [4e-5]}[kind.name]
    blocks[:, slice(-2, None) if kind.name == "Q6_K" else slice(4)] = np.float16(scales).view("u1")
    return blocks.reshape(len(like), -1)

"""The families of models. They differ only in their attention, so they share the rest."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from tensorkiln import ops
from tensorkiln.errors import FormatError, UnsupportedError
from tensorkiln.language.config import Config, require_known
from tensorkiln.language.modules import Module
from tensorkiln.language.options import Architecture, Tensor


def transformer(
    attention: Callable[[Module, Tensor], Tensor], model: Module, ids: Tensor
) -> Tensor:
    model.config.require("hidden_act", "silu", "swish")
    model.config.require("is_causal", True)
    x = model.embed(ids)
    for layer in model.layers:
        x = layer.needed(x) + attention(layer, layer.norm("input_layernorm", x))
        x = x + mlp(layer, layer.norm("post_attention_layernorm", x))
    return model.head(model.norm("norm", x))


def mlp(layer: Module, x: Tensor) -> Tensor:
    bias, width = layer.config.flag("mlp_bias"), layer.config.count("intermediate_size")
    gate, up = (layer.linear(f"mlp.{it}_proj", x, bias, width) for it in ("gate", "up"))
    return layer.linear("mlp.down_proj", ops.silu(gate) * up, bias, x.shape[1])


def llama(layer: Module, x: Tensor, window: int | None = None) -> Tensor:
    bias = layer.config.flag("attention_bias")
    q, k, v = layer.project(x, bias)
    y = layer.attend(layer.rotate(q), layer.rotate(k), v, window)
    return layer.linear("self_attn.o_proj", y, bias, x.shape[1])


def mistral(layer: Module, x: Tensor) -> Tensor:
    return llama(layer, x, _window(layer, first=0))


def qwen2(layer: Module, x: Tensor) -> Tensor:
    q, k, v = layer.project(x, bias=True)
    y = layer.attend(layer.rotate(q), layer.rotate(k), v, _qwen_window(layer))
    return layer.linear("self_attn.o_proj", y, width=x.shape[1])


def qwen3(layer: Module, x: Tensor) -> Tensor:
    bias = layer.config.flag("attention_bias")
    q, k, v = layer.project(x, bias)
    q, k = layer.norm("self_attn.q_norm", q), layer.norm("self_attn.k_norm", k)
    y = layer.attend(layer.rotate(q), layer.rotate(k), v, _qwen_window(layer))
    return layer.linear("self_attn.o_proj", y, bias, x.shape[1])


ARCHITECTURES: dict[str, Architecture] = {
    attention.__name__: partial(transformer, attention)
    for attention in (llama, mistral, qwen2, qwen3)
}


def architecture_of(config: Config) -> Architecture:
    require_known("its architecture", config["model_type"], ARCHITECTURES)
    return ARCHITECTURES[config["model_type"]]


def _window(layer: Module, first: object) -> int | None:
    """How many tokens a layer sees, if not all. Without `layer_types`, those from `first` slide."""
    config, number = layer.config, layer.number or 0
    kinds = config.get("layer_types")
    if kinds is None and isinstance(first, int):
        kind = "sliding_attention" if number >= first else "full_attention"
    elif isinstance(kinds, list) and number < len(kinds):
        kind = kinds[number]
    else:
        raise FormatError(f"its configuration does not tell the type of layer {number}")
    if kind not in ("full_attention", "sliding_attention"):
        raise UnsupportedError(f"layers of the type {kind!r} are not supported")
    slides = kind == "sliding_attention" and config.get("sliding_window", True) is not None
    return config.count("sliding_window", 4096) if slides else None


def _qwen_window(layer: Module) -> int | None:
    if not layer.config.flag("use_sliding_window"):
        return None
    return _window(layer, first=layer.config.get("max_window_layers", 28))

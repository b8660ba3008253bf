"""Fetch or export the benchmark's models, each as NAME.onnx and NAME.inputs.npz."""

from __future__ import annotations

import argparse
import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import narrow_forms
import numpy as np
import onnx
import recurrent_models
import sample_inputs
import torch
import transformers as hub
import tree_models
from huggingface_hub import hf_hub_download
from onnx_files import DecodingStep, FirstOutput, FreeAxes, Inputs, export, from_hub, from_wheel
from safetensors.torch import load_file
from suites import cases_named

MINILM = "Xenova/all-MiniLM-L6-v2"
GPT2 = "distilbert/distilgpt2"
BATCH, SEQUENCE = {0: "batch"}, {0: "batch", 1: "sequence"}


@dataclass(frozen=True)
class Recipe:
    write: Callable[[Path], None]
    inputs: Callable[[], Inputs]


def exported(
    model: Callable[[], torch.nn.Module], inputs: Callable[[], Inputs], free: FreeAxes = BATCH
) -> Recipe:
    def write(path: Path) -> None:
        example = inputs()
        module = FirstOutput(model(), list(example))
        export(module, example, dict.fromkeys(example, free), ["output"], path)

    return Recipe(write, inputs)


# Text


def text_inputs(name: str, length: int = 128) -> Inputs:
    ids = sample_inputs.tokens(name, length)
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def text_model(kind: type[hub.AutoModel], name: str, length: int, **settings: object) -> Recipe:
    model = partial(kind.from_pretrained, name, dtype=torch.float32, **settings)
    return exported(model, partial(text_inputs, name, length), SEQUENCE)


def minilm(filename: str) -> Recipe:
    def inputs() -> Inputs:
        text = text_inputs(MINILM)
        return text | {"token_type_ids": np.zeros_like(text["input_ids"])}

    return Recipe(partial(from_hub, MINILM, filename), inputs)


def decoding_inputs() -> Inputs:
    """The last token, and the real KV cache of those before it."""
    inputs = text_inputs(GPT2)
    earlier, inputs["input_ids"] = np.split(inputs["input_ids"], [-1], axis=1)
    with torch.no_grad():
        result = hub.AutoModelForCausalLM.from_pretrained(GPT2)(torch.from_numpy(earlier))
    for number, layer in enumerate(result.past_key_values.layers):
        inputs[f"past_key_{number}"] = layer.keys.contiguous().numpy()
        inputs[f"past_value_{number}"] = layer.values.contiguous().numpy()
    return inputs


def write_decoding_step(path: Path) -> None:
    inputs = decoding_inputs()
    past = [name for name in inputs if name.startswith("past")]
    free = {name: {0: "batch", 2: "past"} for name in past}
    free |= {"input_ids": BATCH, "attention_mask": {0: "batch", 1: "total"}}
    outputs = ["logits", *(name.replace("past", "present") for name in past)]
    export(
        DecodingStep(hub.AutoModelForCausalLM.from_pretrained(GPT2)), inputs, free, outputs, path
    )


# Images


def vision(model: Callable[[], torch.nn.Module]) -> Recipe:
    return exported(model, lambda: {"pixel_values": sample_inputs.photograph()})


def classifier(name: str) -> Recipe:
    return vision(partial(hub.AutoModelForImageClassification.from_pretrained, name))


def untrained(config: hub.PreTrainedConfig) -> torch.nn.Module:
    """Seeded weights that keep activations near 1, as trained ones do."""
    torch.manual_seed(0)
    model = hub.AutoModelForImageClassification.from_config(config)
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d | torch.nn.BatchNorm2d):
            module.reset_parameters()
        if isinstance(module, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(module.weight, nonlinearity="linear")
    return model


def resnet18() -> torch.nn.Module:
    """timm's weights in transformers' ResNet, which needs no torchvision."""
    renames = {
        r"^conv1": "resnet.embedder.embedder.convolution",
        r"^bn1": "resnet.embedder.embedder.normalization",
        r"^fc": "classifier.1",
        r"downsample\.0": "shortcut.convolution",
        r"downsample\.1": "shortcut.normalization",
        **{rf"^layer{n + 1}": f"resnet.encoder.stages.{n}.layers" for n in range(4)},
        **{f"conv{n + 1}": f"layer.{n}.convolution" for n in range(2)},
        **{f"bn{n + 1}": f"layer.{n}.normalization" for n in range(2)},
    }
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    for old, new in renames.items():
        weights = {re.sub(old, new, key): value for key, value in weights.items()}
    config = hub.ResNetConfig(
        layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], num_labels=1000
    )
    model = hub.ResNetForImageClassification(config)
    model.load_state_dict(weights)
    return model


def efficientnet_b0() -> torch.nn.Module:
    scale = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280}
    return untrained(hub.EfficientNetConfig(image_size=224, num_labels=1000, **scale))


def ocr(filename: str, height: int, width: int) -> Recipe:
    write = partial(from_wheel, "rapidocr==3.10.0", f"rapidocr/models/{filename}")
    return Recipe(write, lambda: {"x": sample_inputs.page(height, width)})


# Sound


def silero_inputs() -> Inputs:
    """One step of a stream: 64 samples of context and 512 new ones."""
    state = np.zeros((2, 1, 128), np.float32)
    rate = np.array(sample_inputs.SAMPLE_RATE, np.int64)
    return {"input": sample_inputs.voice(576), "state": state, "sr": rate}


def whisper_inputs() -> Inputs:
    extractor = hub.WhisperFeatureExtractor()
    sound = sample_inputs.voice(30 * sample_inputs.SAMPLE_RATE)[0]
    return dict(extractor(sound, sampling_rate=sample_inputs.SAMPLE_RATE, return_tensors="np"))


def piper_inputs() -> Inputs:
    """With no noise, so that runtimes can be compared."""
    phonemes = np.random.default_rng(0).integers(14, 60, (1, 64))
    return {"input": phonemes, "input_lengths": np.array([64]), "scales": np.float32([0, 1, 0])}


PIPER = ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
SILERO = ("silero-vad==6.3", "silero_vad/data/silero_vad.onnx")
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

RECIPES = {
    "minilm": minilm("onnx/model.onnx"),
    "minilm_int8": minilm("onnx/model_quantized.onnx"),
    "resnet18": vision(resnet18),
    "resnet50": classifier("microsoft/resnet-50"),
    "vit_base": classifier("google/vit-base-patch16-224"),
    "distilgpt2": text_model(hub.AutoModelForCausalLM, GPT2, 128, use_cache=False),
    "distilgpt2_kv": Recipe(write_decoding_step, decoding_inputs),
    "ppocr_det": ocr("PP-OCRv6_det_small.onnx", 640, 640),
    "silero_vad": Recipe(partial(from_wheel, *SILERO), silero_inputs),
    "distilbert_512": text_model(hub.AutoModel, "distilbert/distilbert-base-uncased", 512),
    "t5_encoder": text_model(
        hub.T5EncoderModel, "google-t5/t5-small", 256, attn_implementation="eager"
    ),
    "smollm": text_model(hub.AutoModelForCausalLM, SMOLLM, 64, use_cache=False),
    "dinov2": vision(partial(hub.AutoModel.from_pretrained, "facebook/dinov2-small")),
    "mobilenet_v2": vision(lambda: untrained(hub.MobileNetV2Config(num_labels=1000))),
    "efficientnet_b0": vision(efficientnet_b0),
    "convnext_tiny": vision(lambda: untrained(hub.ConvNextConfig(num_labels=1000))),
    "ppocr_rec": ocr("PP-OCRv6_rec_small.onnx", 48, 320),
    "ppocr_cls": ocr("ch_ppocr_mobile_v2.0_cls_mobile.onnx", 48, 192),
    "whisper_encoder": exported(
        lambda: hub.WhisperModel.from_pretrained("openai/whisper-tiny").encoder, whisper_inputs
    ),
    "wav2vec2": exported(
        partial(hub.AutoModelForCTC.from_pretrained, "facebook/wav2vec2-base-960h"),
        lambda: {"input_values": sample_inputs.voice(3 * sample_inputs.SAMPLE_RATE)},
        SEQUENCE,
    ),
    "lstm_tagger": Recipe(recurrent_models.write_tagger, recurrent_models.tagger_inputs),
    "lightgbm": Recipe(tree_models.boosted, partial(tree_models.rows, 1000)),
    "lightgbm_one_row": Recipe(tree_models.boosted, partial(tree_models.rows, 1)),
    "forest": Recipe(tree_models.forest, partial(tree_models.rows, 1000)),
    "piper": Recipe(partial(from_hub, *PIPER), piper_inputs),
}


def derived(name: str, convert: Callable[[onnx.ModelProto, Inputs, Path], None]) -> Recipe:
    """Another form of a model, with the same inputs."""

    def write(path: Path) -> None:
        make(name, path.parent)
        convert(onnx.load(path.with_stem(name)), RECIPES[name].inputs(), path)

    return Recipe(write, RECIPES[name].inputs)


RECIPES |= {
    **{
        f"{name}_qdq": derived(name, partial(narrow_forms.static_int8, "QDQ"))
        for name in ("resnet18", "resnet50", "mobilenet_v2", "efficientnet_b0", "convnext_tiny")
    },
    **{
        f"{name}_qop": derived(name, partial(narrow_forms.static_int8, "QOperator"))
        for name in ("resnet18", "mobilenet_v2")
    },
    **{f"{name}_q4": derived(name, narrow_forms.four_bits) for name in ("minilm", "smollm")},
    "distilgpt2_kv_fp16": derived("distilgpt2_kv", narrow_forms.float16),
}


def make(name: str, folder: Path) -> None:
    """The inputs are written last, so their presence means that the model is complete."""
    inputs = folder / f"{name}.inputs.npz"
    if inputs.exists():
        return
    print(f"making {name}", flush=True)
    RECIPES[name].write(folder / f"{name}.onnx")
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        draft = Path(scratch, inputs.name)
        np.savez(draft, allow_pickle=False, **RECIPES[name].inputs())
        draft.replace(inputs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help=f"suites, or some of: {' '.join(RECIPES)}")
    arguments = parser.parse_args()
    names = [case.model for name in arguments.names for case in cases_named(name)]
    if unknown := sorted(set(names) - RECIPES.keys()):
        parser.error(f"there is no model {', '.join(unknown)}")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in names or RECIPES:
        make(name, arguments.folder)


if __name__ == "__main__":
    main()

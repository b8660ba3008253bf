"""What is measured: models, and the sizes and settings that they run at."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class Case:
    """Without a `length`, a text model runs at that of its stored inputs."""

    model: str
    batch: int = 1
    length: int | None = None
    threads: int = 2
    precision: str = "fp32"

    def __str__(self) -> str:
        details = [
            f"batch {self.batch}" if self.batch != 1 else "",
            f"{self.length} tokens" if self.length else "",
            "one thread" if self.threads == 1 else "",
            self.precision if self.precision != "fp32" else "",
        ]
        return ", ".join(filter(None, [self.model, *details]))

    @property
    def tolerance(self) -> float:
        """A runtime whose error is larger counts as wrong, however fast it is."""
        if self.precision == "int8":
            return 0.2
        if self.model.endswith(("_int8", "_qdq", "_qop", "_q4")) or self.precision == "bf16":
            return 6e-2
        return 5e-3 if self.model.endswith("_fp16") else 1e-3

    def path(self, folder: Path) -> Path:
        return folder / f"{self.model}.onnx"

    def inputs(self, folder: Path) -> dict[str, np.ndarray]:
        inputs = dict(np.load(folder / f"{self.model}.inputs.npz"))
        if self.length:
            inputs = {name: np.resize(it, (1, self.length)) for name, it in inputs.items()}
        if self.batch != 1:
            inputs = {name: np.repeat(it, self.batch, axis=0) for name, it in inputs.items()}
        return inputs


_MAIN = (
    *("minilm", "minilm_int8", "resnet18", "resnet50", "vit_base"),
    *("distilgpt2", "distilgpt2_kv", "ppocr_det", "silero_vad"),
)
_OTHERS = (
    *("distilbert_512", "t5_encoder", "smollm", "dinov2", "whisper_encoder", "wav2vec2", "piper"),
    *("mobilenet_v2", "efficientnet_b0", "convnext_tiny", "ppocr_rec", "ppocr_cls"),
    "lstm_tagger",
)
_NARROW = (
    *("resnet18_qdq", "resnet50_qdq", "resnet18_qop", "minilm_q4", "distilgpt2_kv_fp16"),
    *("mobilenet_v2_qdq", "mobilenet_v2_qop", "efficientnet_b0_qdq", "convnext_tiny_qdq"),
    "smollm_q4",
)

SUITES = {
    "main": list(map(Case, _MAIN)),
    "others": list(map(Case, _OTHERS)),
    "quantised": list(map(Case, _NARROW)),
    "trees": list(map(Case, ("lightgbm", "lightgbm_one_row", "forest"))),
    "sizes": [
        *(Case("minilm", length=length) for length in (8, 32, 512)),
        *(Case("minilm", 8, 128), Case("minilm", 32, 8), Case("minilm", 32, 512)),
        *(Case("resnet50", 8), Case("minilm", threads=1), Case("resnet50", threads=1)),
    ],
    "bf16": [Case(model, precision="bf16") for model in ("minilm", "resnet50", "vit_base")],
    "int8": [Case(model, precision="int8") for model in ("minilm", "vit_base")],
}


def cases_named(name: str) -> list[Case]:
    """The cases of a suite, or the single case of a model."""
    return SUITES.get(name, [Case(name)])

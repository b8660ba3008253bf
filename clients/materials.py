"""What the cases work on. A material is a file or a folder, made once with ONNX Runtime itself."""

import wave
from importlib.resources import files

import numpy as np

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "A cat sits on the mat.",
    "A kitten rests on a rug, in the sun, all through the afternoon.",
    "Interest rates rose again.",
]


def photograph(name):
    return str(files("skimage") / "data" / name)


def lettering(*lines, size=32):
    from PIL import Image, ImageDraw, ImageFont

    image = Image.new("RGB", (size * max(map(len, lines)) * 3 // 4, size * 2 * len(lines)), "white")
    for number, line in enumerate(lines):
        place = size // 4, size // 2 + number * size * 2
        ImageDraw.Draw(image).text(place, line, "black", ImageFont.load_default(size))
    return image


def spoken():
    """The material "speech.wav", as floats at 16 kHz."""
    with wave.open("speech.wav") as file:
        return np.frombuffer(file.readframes(file.getnframes()), np.int16) / np.float32(2**15)


def synthesised(text):
    """By Piper at 22,050 Hz, with its noise turned off so that runs repeat."""
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    paths = [hf_hub_download("rhasspy/piper-voices", it) for it in (name, f"{name}.json")]
    chunks = PiperVoice.load(*paths).synthesize(
        text, SynthesisConfig(noise_scale=0, noise_w_scale=0)
    )
    return [chunk.audio_float_array for chunk in chunks]


def speech(path):
    from scipy.signal import resample_poly

    pause = np.zeros(22050)
    first, second = synthesised("Alexa! The quick brown fox jumps over the lazy dog.")
    samples = resample_poly(np.concatenate([pause, first, pause, second, pause]), 320, 441)
    with wave.open(str(path), "w") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes((samples * 25000).astype(np.int16).tobytes())


def exported(name, task="auto"):
    def export(folder):
        from optimum.exporters.onnx import main_export

        main_export(name, folder, task, do_validation=False)

    return export


def minilm(folder):
    """With the optimised and quantised files that sentence-transformers writes."""
    import sentence_transformers as st

    st.SentenceTransformer(MINILM, backend="onnx").save_pretrained(str(folder))
    model = st.SentenceTransformer(str(folder), backend="onnx")
    for level in "O1", "O2", "O3":
        st.export_optimized_onnx_model(model, level, str(folder))
    st.export_dynamic_quantized_onnx_model(model, "avx512_vnni", str(folder), file_suffix="int8")


MATERIALS = {
    "speech.wav": speech,
    "minilm": minilm,
    "reranker": exported("cross-encoder/ms-marco-MiniLM-L6-v2", "text-classification"),
    "whisper": exported("openai/whisper-tiny"),
    "gpt2": exported("distilbert/distilgpt2"),
}

"""Each case uses a package as its manual does, and gives what came out. None names a runtime."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from materials import SENTENCES, lettering, photograph, spoken, synthesised

CASES = {}


class Case(NamedTuple):
    run: Callable
    materials: tuple[str, ...]
    tolerance: float


def case(*materials, tolerance=1e-4):
    def register(run):
        CASES[run.__name__] = Case(run, materials, tolerance)
        return run

    return register


# Text


@case()
def fastembed():
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    name = "Xenova/all-MiniLM-L6-v2"
    TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), dim=384)
    return list(TextEmbedding(name, cache_dir="fastembed", threads=2).embed(SENTENCES, 2))


@case("minilm")
def chromadb():
    from chromadb.utils.embedding_functions import ONNXMiniLM_L6_V2

    class Embedder(ONNXMiniLM_L6_V2):
        DOWNLOAD_PATH = Path("chromadb")

    shutil.copytree("minilm", "chromadb/onnx", ignore=lambda *_: ["onnx"], dirs_exist_ok=True)
    shutil.copy("minilm/onnx/model.onnx", "chromadb/onnx")
    return Embedder()(SENTENCES)


@case("reranker")
def flashrank():
    """With a model from the hub under the name of its own, which it would download."""
    from flashrank import Ranker, RerankRequest

    folder = shutil.copytree("reranker", "flashrank/ms-marco-TinyBERT-L-2-v2", dirs_exist_ok=True)
    Path(folder, "model.onnx").replace(Path(folder, "flashrank-TinyBERT-L-2-v2.onnx"))
    passages = [{"text": text} for text in SENTENCES]
    return Ranker(cache_dir="flashrank").rerank(RerankRequest("Where is the cat?", passages))


def embedded(*names):
    from sentence_transformers import SentenceTransformer

    files = [{"file_name": f"onnx/{name}.onnx"} for name in names]
    models = (SentenceTransformer("minilm", backend="onnx", model_kwargs=it) for it in files)
    return [model.encode(SENTENCES, batch_size=2) for model in models]


@case("minilm")
def sentence_transformers():
    return embedded("model", "model_O1", "model_O2", "model_O3")


@case("minilm", tolerance=0.05)  # a rounding that falls the other way is carried through the layers
def sentence_transformers_int8():
    return embedded("model_int8")


@case("gpt2")
def optimum_gpt2():
    from optimum.onnxruntime import ORTModelForCausalLM
    from transformers import AutoTokenizer

    prompt = AutoTokenizer.from_pretrained("gpt2")(SENTENCES[0], return_tensors="pt")
    models = (ORTModelForCausalLM.from_pretrained("gpt2", use_io_binding=it) for it in (0, 1))
    return [model.generate(**prompt, max_new_tokens=12).numpy() for model in models]


@case()
def magika():
    from magika import Magika

    paths = [Path(__file__), Path(photograph("rocket.jpg")), Path(photograph("README.txt"))]
    return [(str(it.output.label), it.score) for it in Magika().identify_paths(paths)]


@case()
def piper_diacritics():
    from piper.hebrew import NakdimonDiacritizer
    from piper.tashkeel import TashkeelDiacritizer

    return TashkeelDiacritizer()("السلام عليكم"), NakdimonDiacritizer()("שלום עולם")


# Images


@case()
def nudenet():
    from nudenet import NudeDetector

    faces = NudeDetector().detect(photograph("astronaut.png"))
    assert faces
    return faces


@case()
def ddddocr():
    from ddddocr import DdddOcr

    image = lettering("k7m3x")
    texts = [DdddOcr(show_ad=False, beta=beta).classification(image) for beta in (False, True)]
    boxes = DdddOcr(show_ad=False, det=True).detection(Path(photograph("text.png")).read_bytes())
    return texts, boxes


@case(tolerance=1e-3)
def rapidocr():
    from rapidocr import RapidOCR

    read = RapidOCR()
    results = read(lettering(*SENTENCES)), read(photograph("page.png"))
    return [(it.txts, it.scores, it.boxes) for it in results]


# Sound


@case("speech.wav")
def openwakeword():
    from openwakeword import Model

    return Model(vad_threshold=0.1).predict_clip("speech.wav")


@case("speech.wav")
def silero_vad():
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    audio, results = torch.from_numpy(spoken()), []
    for opset in 15, 16:
        model = load_silero_vad(onnx=True, opset_version=opset)
        results += get_speech_timestamps(audio, model), model.audio_forward(audio, 16000).numpy()
    return results, model.audio_forward(audio[::2], 8000).numpy()


@case("speech.wav")
def faster_whisper_vad():
    from faster_whisper.vad import get_speech_timestamps, get_vad_model

    return get_speech_timestamps(spoken()), get_vad_model()(spoken()[: 128 * 512])


@case("speech.wav", "whisper")
def optimum_whisper():
    from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
    from transformers import AutoProcessor

    processor = AutoProcessor.from_pretrained("whisper")
    features, texts = processor(spoken(), sampling_rate=16000, return_tensors="pt"), []
    for options in {"use_merged": True}, {"use_merged": False, "use_io_binding": True}:
        model = ORTModelForSpeechSeq2Seq.from_pretrained("whisper", **options)
        texts += processor.batch_decode(model.generate(**features, language="en"))
    return texts


@case("speech.wav", "whisper")
def onnx_asr():
    from onnx_asr import load_model

    model = load_model("whisper", "whisper", preprocessor_config={"use_numpy_preprocessors": False})
    return model.recognize("speech.wav"), model.recognize(spoken()[::2], sample_rate=8000)


@case(tolerance=1e-3)
def piper_tts():
    return synthesised(" ".join(SENTENCES))


@case()
def kokoro_onnx():
    """With a made-up voice, from which it makes a noise that rounding changes at will.

    So only the length is compared, which the model predicts from the text.
    """
    from huggingface_hub import hf_hub_download
    from kokoro_onnx import Kokoro

    voice = np.random.default_rng(0).normal(0, 0.02, (510, 1, 256)).astype(np.float32)
    np.savez("voices.npz", made_up=voice)
    path = hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")
    samples, _ = Kokoro(path, "voices.npz").create(SENTENCES[0], "made_up", trim=False)
    return len(samples), bool(np.isfinite(samples).all())

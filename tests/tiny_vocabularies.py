"""Small tokenizers in GGUF's terms, and language models that need no compile."""

import zlib
from unittest import mock

import numpy as np
from tokenizers.pre_tokenizers import ByteLevel

import tensorkiln as tk
from tensorkiln.language.decoder import OpenedModel
from tensorkiln.language.vocabulary import Vocabulary

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content | trim }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
MERGES = ("h e", "l l", "he ll", "hell o", "Ġ hello", "1 2", "12 3", "3 4", "Ġ Ġ", "o W", "' S")


def metadata(types, template, **keys):
    keys = {"tokens": list(types), "token_type": list(types.values())} | keys
    given = {f"tokenizer.ggml.{key}": value for key, value in keys.items() if value is not None}
    return given | ({"tokenizer.chat_template": template} if template else {})


def byte_level(template=CHATML, **keys):
    types = dict.fromkeys(["<s>", "<|im_start|>", "<|im_end|>", "<|user|>", "[INST]"], CONTROL)
    types |= dict.fromkeys(["<think>", "</think>"], USER_DEFINED) | {"[PAD7]": UNUSED}
    merged = [merge.replace(" ", "") for merge in MERGES]
    types |= dict.fromkeys([*sorted(ByteLevel.alphabet()), *merged, "whole"], NORMAL)
    usual = {"model": "gpt2", "pre": "smollm", "merges": list(MERGES)}
    return metadata(types, template, **usual | {"bos_token_id": 0, "eos_token_id": 2} | keys)


def sentencepiece(template=None, pieces=(), **keys):
    types = {"<unk>": UNKNOWN, "<s>": CONTROL, "</s>": CONTROL}
    types |= {f"<0x{byte:02X}>": BYTE for byte in range(256)}
    pieces = dict(pieces or {"▁a": -1, "▁b": -2, "ab": -3}) | dict.fromkeys("▁abc", -99)
    scores = [0.0] * len(types) + [float(score) for score in pieces.values()]
    types |= dict.fromkeys(pieces, NORMAL)
    return metadata(types, template, **{"model": "llama", "scores": scores} | keys)


def ids_of(described, *tokens):
    return [described["tokenizer.ggml.tokens"].index(token) for token in tokens]


class HashingDecoder:
    """Its logits are a hash of all that is in the cache, unless a script says what comes next."""

    def __init__(self, vocabulary_size, context):
        self.vocabulary_size, self.context = vocabulary_size, context
        self.script, self.fed, self.prompts = [], [], []

    def empty_cache(self):
        return [np.empty((0, 1), np.int64)]

    def step(self, ids, start, cache):
        cache[0][start : start + len(ids), 0] = ids
        seen = cache[0][: start + len(ids), 0]
        self.fed += ids.tolist()
        if len(ids) > 1:
            self.prompts.append(seen.tolist())
        logits = np.random.default_rng(zlib.crc32(seen)).random(self.vocabulary_size, np.float32)
        logits[:3] = -np.inf  # so that it does not end by chance
        if self.script:
            if isinstance(token := self.script.pop(0), BaseException):
                raise token
            logits[token] = 100
        return logits


def opening(source, context=400, padding=4):
    """A decoder, and a patch within which any `tk.LanguageModel` has it and this vocabulary."""
    read = Vocabulary.from_gguf if isinstance(source, dict) else Vocabulary.from_folder
    vocabulary = read(source)
    decoder = HashingDecoder(vocabulary.size + padding, context)
    opened = OpenedModel(decoder, vocabulary)
    return decoder, mock.patch("tensorkiln.language.model.open_model", return_value=opened)


def model_of(source, **options):
    decoder, patch = opening(source, **options)
    with patch:
        return tk.LanguageModel("any"), decoder


def prompt_ids(source, prompt, **options):
    model, decoder = model_of(source, context=2000)
    list(model.generate(prompt, max_tokens=1, **options))
    return decoder.fed

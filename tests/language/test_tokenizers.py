import json
import random

import numpy as np
import pytest
from tiny_vocabularies import byte_level, ids_of, model_of, prompt_ids, sentencepiece
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

import tensorkiln as tk
from tensorkiln.language.gguf_tokenizer import SPLITTINGS
from tensorkiln.language.vocabulary import Vocabulary

TEXTS = ["", " ", "  a  b\n\n\tc ", "é e\u0301", "👨‍👩‍👧 中文", "x[0] += 1234;\r\n", "<s></s>\0"]


@pytest.mark.parametrize("described", [sentencepiece(), *(byte_level(pre=it) for it in SPLITTINGS)])
def test_text_comes_back_as_it_was(described):
    model, _ = model_of(described)
    assert [model.decode(model.encode(text)) for text in TEXTS] == TEXTS


@pytest.mark.parametrize(
    ("pre", "text", "tokens"),
    [
        ("gpt-2", "1234 hello", "123 4 Ġhello"),
        ("gpt-2", "01234", "0 123 4"),
        ("llama-bpe", "01234", "0 12 34"),
        ("qwen2", "123", "1 2 3"),
        ("smollm", "a  12", "a ĠĠ 1 2"),
        ("qwen2", "a  12", "a Ġ Ġ 1 2"),
        ("llama-bpe", "whole", "whole"),
        ("qwen2", "whole", "w h o l e"),
        ("qwen2", "oW'S", "oW 'S"),
        ("gpt-2", "oW'S", "oW ' S"),
        ("tekken", "oW", "o W"),
    ],
)
def test_each_pre_tokenizer_cuts_words_in_its_way(pre, text, tokens):
    described = byte_level(pre=pre)
    assert model_of(described)[0].encode(text) == ids_of(described, *tokens.split())


def by_scores(scores, text):
    """SentencePiece's rule: join the neighbours that make the best piece, the leftmost of ties."""
    parts = list(f" {text}".replace(" ", "▁"))
    while pairs := [n for n in range(len(parts) - 1) if parts[n] + parts[n + 1] in scores]:
        n = max(pairs, key=lambda n: scores[parts[n] + parts[n + 1]])
        parts[n : n + 2] = [parts[n] + parts[n + 1]]
    return parts


def test_sentencepiece_merges_by_scores():
    rng = random.Random(0)
    words = {"".join(rng.choices("abc", k=rng.randint(2, 4))): None for _ in range(60)}
    words = sorted([*words, "▁a", "▁ab", "▁c"], key=len)
    scores = {word: -rank for rank, word in enumerate(words)}
    scores |= {"▁" * length: -1e9 for length in (2, 4, 8, 5, 3, 7, 6)}
    described = sentencepiece(pieces=scores)
    model, _ = model_of(described)
    for _ in range(500):
        text = "".join(rng.choices(["a", "b", "c", " ", " " * 7], k=rng.randint(1, 12)))
        assert model.encode(text) == ids_of(described, *by_scores(scores, text)), text


def test_sentencepiece_falls_back_to_bytes_and_may_add_no_space():
    usual, bare = sentencepiece(), sentencepiece(add_space_prefix=False)
    assert model_of(usual)[0].encode("aé") == ids_of(usual, "▁a", "<0xC3>", "<0xA9>")
    assert model_of(bare)[0].encode("a b") == ids_of(bare, "a", "▁b")
    assert model_of(bare)[0].decode(ids_of(bare, "▁b")) == " b"


def test_special_tokens_are_obeyed_only_on_request():
    model, _ = model_of(byte_level())
    assert len(model.encode("<|im_end|>")) == 10
    assert model.encode("<|im_end|><think>", special=True) == [2, 5]
    assert model.encode("<think>") == [5]


def test_tokens_without_text_decode_to_nothing():
    model, decoder = model_of(byte_level())
    padding, (first, second) = decoder.vocabulary_size - 1, model.encode("é")
    assert model.decode(np.array([1, first, 7, padding, second, 5])) == "é<think>"
    assert model.decode([second, first]) == "\ufffd\ufffd"
    assert model.decode([]) == ""


@pytest.mark.parametrize("ids", [[-1], [10**6], [1.0], [True], "12", None, [[1]]])
def test_bad_ids_are_refused(ids):
    with pytest.raises(tk.InputError, match="token id"):
        model_of(byte_level())[0].decode(ids)


@pytest.mark.parametrize(("text", "cause"), [("a\ud83d", r"lone '\\ud83d'"), (b"a", "a string")])
def test_bad_text_is_refused(text, cause):
    with pytest.raises(tk.InputError, match=cause):
        model_of(byte_level())[0].encode(text)


@pytest.mark.parametrize(
    ("keys", "error", "cause"),
    [
        ({"model": "t5"}, tk.UnsupportedError, "'t5'"),
        ({"pre": "novel"}, tk.UnsupportedError, "'novel'"),
        ({"merges": None}, tk.FormatError, "no tokenizer.ggml.merges"),
        ({"merges": ["one"]}, tk.FormatError, "malformed"),
        ({"tokens": 7}, tk.FormatError, "malformed"),
        ({"tokens": ["a", "b", "a"]}, tk.FormatError, "repeated token"),
        ({"token_type": [1]}, tk.FormatError, "1 entries"),
        ({"eos_token_id": 9999}, tk.FormatError, "eos_token_id"),
    ],
)
def test_bad_metadata_is_refused(keys, error, cause):
    with pytest.raises(error, match=cause):
        Vocabulary.from_gguf(byte_level(**keys))


def test_a_gguf_file_gives_its_end_tokens_and_sampling():
    described = byte_level(eos_token_id=0, eot_token_id=4) | {"general.sampling.top_k": 20}
    vocabulary = Vocabulary.from_gguf(described)
    assert (vocabulary.end_ids, vocabulary.sampling) == ((0, 2, 4), (None, 20, None))


@pytest.fixture
def folder(tmp_path):
    """A unigram model, which has its special tokens among its pieces."""
    pieces = ["<unk>", "<s>", "</s>", "▁", "▁a", "a", "<", "/", "s", ">"]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    tokenizer.add_special_tokens(["<unk>", "<s>"])
    tokenizer.add_tokens(["<|turn|>"])
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=9)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    write(tmp_path, tokenizer_config={"eos_token": {"content": "</s>"}})
    return tmp_path


def test_a_padding_token_that_is_out_of_range_is_none():
    vocabulary = Vocabulary.from_gguf(byte_level(padding_token_id=2**32 - 1))
    assert "pad_token" not in vocabulary.template_tokens


def write(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def test_a_folder_neither_pads_nor_truncates_nor_obeys(folder):
    model, _ = model_of(folder)
    assert model.encode("a a</s>") == [4, 4, 6, 7, 8, 9]
    assert model.encode("a</s>a<|turn|>", special=True) == [4, 2, 5, 10]
    assert 10 not in model.encode("<|turn|>")
    assert model.decode([1, 4, 4, 2]) == "a a"
    assert prompt_ids(folder, "a") == [1, 4]


def test_a_folder_gives_its_end_tokens_and_sampling(folder):
    search = {"do_sample": False, "top_k": 1}
    write(folder, genai_config={"model": {"eos_token_id": 9}, "search": search})
    write(folder, config={"eos_token_id": 4})
    vocabulary = Vocabulary.from_folder(folder)
    assert (vocabulary.end_ids, vocabulary.sampling) == ((2, 9), (None, None, None))
    write(folder, generation_config={"eos_token_id": [7, 8], "do_sample": True, "top_p": 0.9})
    vocabulary = Vocabulary.from_folder(folder)
    assert (vocabulary.end_ids, vocabulary.sampling) == ((2, 7, 8), (1, None, 0.9))


def test_the_configuration_may_add_tokens(folder):
    added = {"11": {"content": "[X]", "special": True, "lstrip": True}}
    write(folder, tokenizer_config={"added_tokens_decoder": added})
    assert model_of(folder)[0].encode("a [X]", special=True) == [4, 11]


def test_the_template_is_the_file_or_else_the_default_of_a_list(folder):
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "usual"}]
    write(folder, tokenizer_config={"chat_template": named})
    assert Vocabulary.from_folder(folder).template == "usual"
    (folder / "chat_template.jinja").write_text("own", encoding="utf-8-sig")
    assert Vocabulary.from_folder(folder).template == "own"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("tokenizer.json", '{"model": ', "tokenizer.json: cannot read"),
        ("tokenizer.json", "[]", "JSON object"),
        ("tokenizer.json", "{}", "malformed"),
        ("tokenizer.json", '{"model": {"type": "New", "vocab": {}}}', "tokenizer is malformed"),
        ("tokenizer.json", '{"model": {"vocab": {"a": 1}}}', "gap"),
        ("tokenizer.json", '{"model": {"vocab": {}}, "decoder": {"type": "CTC"}}', "'CTC'"),
        ("tokenizer_config.json", '{"chat_template": 5}', "must be a string"),
        ("tokenizer_config.json", '{"chat_template": {"rag": "x"}}', "default: rag"),
        ("generation_config.json", '{"do_sample": true, "top_p": 9}', "top_p"),
        ("generation_config.json", '{"do_sample": "false"}', "do_sample"),
        ("generation_config.json", '{"eos_token_id": "2"}', "eos_token_id"),
        ("generation_config.json", '{"eos_token_id": [null]}', "eos_token_id"),
    ],
)
def test_a_bad_folder_is_refused(folder, name, content, cause):
    (folder / name).write_text(content)
    with pytest.raises(tk.Error, match=cause):
        model_of(folder)[0].encode("a")

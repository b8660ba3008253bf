import pickle
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from tiny_language_models import TinyModel
from tiny_vocabularies import byte_level, ids_of, model_of, sentencepiece

import tensorkiln as tk

END = 2


def scripted(tokens, described=None, **options):
    model, decoder = model_of(described or byte_level(), **options)
    decoder.script = [*(model.encode(tokens) if isinstance(tokens, str) else tokens), END]
    return model


@pytest.mark.parametrize("described", [byte_level(), sentencepiece("{{ messages[0].content }}")])
def test_text_comes_in_whole_characters(described):
    answer = scripted("a é😀 b", described).generate("a")
    pieces = list(answer)
    assert "".join(pieces) == "a é😀 b"
    assert {"é", "😀"} <= set(pieces)
    assert answer.finish_reason == "end"


@pytest.mark.parametrize("described", [byte_level(), sentencepiece("{{ messages[0].content }}")])
def test_any_tokens_stream_as_they_decode(described):
    model, _ = model_of(described)
    for seed in range(30):
        answer = model.generate("a", max_tokens=20, temperature=1, seed=seed)
        pieces = list(answer)
        assert all(pieces)
        assert "".join(pieces) == model.decode(answer.ids)
        assert (len(answer.ids), answer.finish_reason) == (20, "max_tokens")


def test_a_continued_text_keeps_its_space():
    described = sentencepiece()
    for prompt, expected in ("a", " b"), ("", "b"), (ids_of(described, "▁a"), " b"), ([1], "b"):
        assert list(scripted("b", described).generate(prompt)) == [expected]


def test_every_end_token_ends_the_answer():
    described = byte_level(eot_token_id=4)
    (hello,) = ids_of(described, "hello")
    assert list(scripted([hello, 1, hello, 4, hello], described).generate("a")) == ["hello"] * 2


def test_the_text_ends_before_the_first_stop_string():
    rng, (model, decoder) = random.Random(0), model_of(byte_level())
    words = ["hello", "he", "l", "o", " ", "é"]
    for number in range(400):
        text = "".join(rng.choices(words, k=8))
        stops = ["".join(rng.choices(words, k=3))[: rng.randint(1, 7)][-4:] for _ in range(2)]
        decoder.script = [*model.encode(text), END]
        answer = model.generate([9 + number % 2], stop=stops)
        end = min((text.index(stop) for stop in stops if stop in text), default=None)
        assert "".join(answer) == text[:end], stops
        assert answer.finish_reason == ("end" if end is None else "stop")


def test_only_what_may_begin_a_stop_string_is_held_back():
    assert list(scripted("xabxabcx").generate("a", stop="abc")) == ["x", "abx"]
    assert list(scripted("xabcx").generate("a", max_tokens=3, stop="abc")) == ["x", "ab"]


@pytest.mark.parametrize(
    "options",
    [
        *({"max_tokens": it} for it in (-1, 1.5, "1")),
        *({"temperature": it} for it in (-1, float("nan"), float("inf"), "1", 10**400)),
        *({"top_p": it} for it in (-0.1, 1.1, float("nan"), "1")),
        *({"stop": it} for it in ("", ["a", ""], 1, [1], b"a")),
        *({"top_k": -1}, {"top_k": 0.5}, {"seed": -1}, {"seed": "1"}, {"template": None}),
    ],
    ids=lambda options: str(options)[:30],
)
def test_bad_arguments_are_refused_at_the_call(options):
    with pytest.raises(tk.OptionError, match=next(iter(options))):
        model_of(byte_level())[0].generate("a", **options)


def test_a_prompt_that_fills_the_context_is_refused_at_the_call():
    model, decoder = model_of(byte_level(), context=40)
    for prompt in [9] * 40, "a" * 40, "a " * 2_000_000:
        with pytest.raises(tk.LimitError, match="context of 40"):
            model.generate(prompt)
    assert not decoder.fed


def test_an_answer_ends_where_the_context_does():
    answer = model_of(byte_level(), context=40)[0].generate([9] * 30, max_tokens=99)
    list(answer)
    assert (len(answer.ids), answer.finish_reason) == (10, "context")


def test_a_conversation_feeds_only_what_is_new():
    model, decoder = model_of(byte_level())
    decoder.script = [*ids_of(byte_level(), "x", "he", "ll"), END]
    messages = [{"role": "user", "content": "a"}]
    messages += [{"role": "assistant", "content": "".join(model.generate(messages))}, messages[0]]
    decoder.fed.clear()
    list(model.generate(messages, max_tokens=1))
    assert model.decode(decoder.fed) == "hell\nuser\na\nassistant\n"  # "hell" is now one token
    assert model.decode(decoder.prompts[-1]).startswith("user\na\nassistant\nxhell")


PROMPTS = [[9, 10, 11], [9, 10], [9, 10, 11, 12], [9, 13], [9, 10, 11], [9, 10, 11], [14]]


def answer(model, prompt):
    return model.generate(prompt, max_tokens=12, temperature=1, seed=5)


@pytest.fixture(scope="module")
def expected():
    return ["".join(answer(model_of(byte_level())[0], prompt)) for prompt in PROMPTS]


def test_earlier_answers_change_nothing_however_they_end(expected):
    model, decoder = model_of(byte_level())
    unfinished = []
    for ending in ("finish", "close", "drop", "keep", "interrupt", "interrupt the prompt"):
        for prompt, text in zip(PROMPTS, expected, strict=True):
            if ending.startswith("interrupt"):
                decoder.script = [20] * (ending == "interrupt") + [KeyboardInterrupt()]
                with pytest.raises(KeyboardInterrupt):
                    list(answer(model, [*prompt, 15]))
            elif ending != "finish":
                unfinished.append(answer(model, prompt))
                next(unfinished[-1])
                if ending == "close":
                    unfinished[-1].close()
                elif ending == "drop":
                    unfinished.pop()
            assert "".join(answer(model, prompt)) == text


def test_a_dropped_answer_leaves_its_cache_to_the_next():
    model, decoder = model_of(byte_level())
    next(answer(model, [9, 10, 11]))
    decoder.fed.clear()
    list(model.generate([9, 10, 12], max_tokens=1))
    assert decoder.fed == [12]


def test_answers_may_be_interleaved_or_in_threads(expected):
    model, _ = model_of(byte_level())
    answers, texts = [answer(model, prompt) for prompt in PROMPTS], [""] * len(PROMPTS)
    for _ in range(13):
        texts = [text + next(it, "") for text, it in zip(texts, answers, strict=True)]
    assert texts == expected
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda it: "".join(answer(model, it)), PROMPTS * 9)) == expected * 9


def test_a_compiled_model_writes_what_its_logits_say(tmp_path):
    tiny = TinyModel.of("qwen3", vocab_size=288, num_hidden_layers=1)
    path = tiny.save_gguf(tmp_path / "model.gguf", metadata=byte_level())
    model = tk.LanguageModel(path)
    ids = model.encode("<|im_start|>user\nhello<|im_end|>\n<|im_start|>assistant\n", special=True)
    for _ in range(8):
        ids.append(int(tiny.logits(ids)[-1].argmax()))
    assert "".join(model.generate("hello", max_tokens=8)) == model.decode(ids[-8:])
    twin = pickle.loads(pickle.dumps(model))
    assert "".join(twin.generate("hello", max_tokens=8)) == model.decode(ids[-8:])

    command = ["-X", "importtime", "-m", "tensorkiln.cli", "generate", path, "hello"]
    warm = subprocess.run([sys.executable, *command, "--max-tokens=8"], capture_output=True)
    assert b"generation: 8 tokens" in warm.stderr
    imported = set(warm.stderr.split())
    assert not imported & {b"gguf", b"onnx", b"huggingface_hub", b"tensorkiln.operators"}

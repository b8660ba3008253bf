"""Operators on text, hashing, and counting n-grams."""

import itertools

import numpy as np
import pytest
from onnx import helper
from onnx_runtime import MICROSOFT, assert_agrees, node_model

import tensorkiln as tk


def strings(values):
    return np.array(values, object)


TEXTS = strings(
    [
        ["The  quick, brown_fox; it's 42.5!", " déjà vu\tà la carte\n", "日本語 テキスト 😀x"],
        ["", "a", "aab,,b ab\0abc  "],
    ]
)
UTF8 = "C.UTF-8"  # ONNX Runtime needs its locale to be installed


def model(op_type, *inputs, outputs=1, **attributes):
    domain = MICROSOFT if op_type in ("Tokenizer", "MurmurHash3") else ""
    named = {f"x{n}": x for n, x in enumerate(inputs)}
    return node_model(op_type, named, outputs, domain=domain, **attributes)


def agrees(op_type, *inputs, backend="reference", **attributes):
    return assert_agrees(*model(op_type, *inputs, **attributes), backend)


def run(op_type, *inputs, **attributes):
    source, feeds = model(op_type, *inputs, **attributes)
    return tk.compile(source, "reference", cache=False).run(feeds)["out0"]


def code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def tokenizer(**attributes):
    return {"mark": 0, "mincharnum": 1, "pad_value": "#"} | attributes


def test_concatenation_broadcasts():
    agrees("StringConcat", TEXTS, strings([["<"], ["é"]]), backend="cpu")
    agrees("StringConcat", strings("a"), strings("b"))


@pytest.mark.parametrize("delimiter", [{}, {"delimiter": ","}, {"delimiter": "ab"}])
@pytest.mark.parametrize("limit", [{}, {"maxsplit": 0}, {"maxsplit": 2}, {"maxsplit": -2}])
def test_splitting(delimiter, limit):
    for x in TEXTS, strings([]), strings(" a a  a "):
        agrees("StringSplit", x, outputs=2, **delimiter, **limit)


@pytest.mark.parametrize("pattern", [r"\w*", r"[\pL\s]+", r"[[:alpha:]]", r"(?i)THE.*\d!", ".*"])
def test_full_match(pattern):
    agrees("RegexFullMatch", TEXTS, pattern=pattern)


def test_matching_does_not_backtrack():
    assert not run("RegexFullMatch", strings(["a" * 5000]), pattern="(a+)+b").any()


@pytest.mark.parametrize("action", ["NONE", "LOWER", "UPPER"])
@pytest.mark.parametrize("sensitive", [0, 1])
@pytest.mark.parametrize("locale", ["C", UTF8])
def test_normalising(action, sensitive, locale):
    common = {"case_change_action": action, "is_case_sensitive": sensitive, "locale": locale}
    words = strings(["The", "ÉTÉ", "the", "Straße", "ΟΔΟΣ", "İ\u0131", "ǅᾳŉﬁ", "été"])
    agrees("StringNormalizer", words, **common)
    for x, stored in (words, []), (words[2:3], []), (words[None], ["x0"]):
        agrees("StringNormalizer", x, stored=stored, stopwords=["the", "Été"], **common)


def test_normalising_natively_and_in_turkish():
    agrees("StringNormalizer", strings(["A", "b"]), backend="cpu", stopwords=["a"], locale=UTF8)
    turkish = {"locale": "tr_TR.UTF-8", "case_change_action": "LOWER"}
    assert run("StringNormalizer", strings(["Iİ"]), **turkish).tolist() == ["\u0131i"]


PATTERNS = [
    *(r"[a-zA-Z0-9_]+", r"\w+", r"\S+", r"\pL+", r"[^ ,]+", ".+", r"[\x00-\x{ffff}]+", "a+"),
    *(".", " ", r"\.", "[,;]", r"\s", "é", "[^]a]+", r"\b\w\w+\b", "a|ab|abc", "(a)(b)?", "b*"),
    *(r"\b", "^.", r"[[:punct:]]+", "..", r"\w+?"),
]


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("shortest", [1, 2])
def test_tokenizer(pattern, shortest):
    options = tokenizer(mincharnum=shortest, mark=shortest - 1)
    if (pattern, shortest) != (".", 2):
        agrees("Tokenizer", TEXTS, tokenexp=pattern, **options)
    agrees("Tokenizer", TEXTS[0], separators=[pattern], **options)
    agrees("Tokenizer", TEXTS, separators=["b", pattern], **options)


def test_tokenizer_of_characters_and_of_nothing():
    agrees("Tokenizer", TEXTS, backend="cpu", **tokenizer(separators=[""], mark=1))
    agrees("Tokenizer", TEXTS, backend="cpu", **tokenizer(tokenexp="Z+", mark=1))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8", "uint64", "bool"])
def test_casts(dtype):
    numbers = [0, 1, 100]
    if dtype.startswith("float"):
        numbers += [-0.0, 0.1, 1 / 3, 1e-5, 65504, np.nan, np.inf, -np.inf]
    agrees("Cast", np.array(numbers, dtype), to=code(object))
    texts = [" 12abc", "1.9", "-1", "+3", "1e3", "0x10", "0.5", "300", "1_0", "0" * 30]
    if dtype.startswith("float"):
        texts += ["inf", "-INF", "NaN", "Infinity", "-0x1.8p-2", ".5e", "1e-7"]
    assert_agrees(*model("Cast", strings(texts), to=code(dtype)), "reference", tolerance=0)


def test_casts_natively():
    agrees("Cast", np.array([1e100, 123456789012, -2.5]), backend="cpu", to=code(object))
    agrees("CastLike", strings([["1.5"], ["-2"]]), np.zeros(1, np.float32), backend="cpu")


@pytest.mark.parametrize("options", [{}, {"sorted": 0}, {"axis": 0}, {"axis": 1, "sorted": 0}])
def test_unique(options):
    agrees("Unique", strings([list("béb"), list("Z😀Z"), list("béb")]), outputs=4, **options)


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint64", "float32", "float64"])
def test_hashing_numbers(dtype):
    x = (np.arange(12).reshape(3, 4) ** 9).astype(dtype)
    agrees("MurmurHash3", x)
    agrees("MurmurHash3", x, seed=-7, positive=0)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_hashing_text(backend):
    program = agrees(
        "MurmurHash3", strings([*TEXTS.flat, *("é" * n for n in range(9))]), backend=backend
    )
    assert program.run({"x0": strings([])})["out0"].shape == (0,)
    agrees("MurmurHash3", TEXTS[1:, :2], seed=42, positive=0)


def vectorizer(words, counts, **attributes):
    """A random pool, with so many n-grams of each length."""
    random, pool, starts = np.random.default_rng(0), [], []
    for length, count in enumerate(counts, 1):
        chosen = random.choice(len(words) ** length, count, replace=False)
        starts.append(len(pool))
        pool += words[np.stack(np.unravel_index(chosen, [len(words)] * length), 1)].ravel().tolist()
    return {
        "pool_strings" if words.dtype == object else "pool_int64s": pool,
        "ngram_counts": starts,
        "ngram_indexes": random.permutation(sum(counts)).tolist(),
        "weights": random.random(sum(counts)).tolist(),
        "mode": "TFIDF",
        "min_gram_length": 1,
        "max_gram_length": len(counts),
        "max_skip_count": 0,
    } | attributes


def drawn(words, *shape):
    return np.random.default_rng(1).choice(words, shape)


@pytest.mark.parametrize("words", [strings(list("abcde")), np.array([7, -1, 2**40, 3, 0])])
@pytest.mark.parametrize("lengths", [*itertools.combinations_with_replacement([1, 2, 3], 2)])
@pytest.mark.parametrize(("mode", "skip"), [("TF", 0), ("IDF", 2), ("TFIDF", 50)])
def test_ngrams(words, lengths, mode, skip):
    options = {"min_gram_length": lengths[0], "max_gram_length": lengths[1], "max_skip_count": skip}
    for counts, shape in ([3, 6, 20], (3, 30)), ([0, 9, 0], (12,)), ([2, 2, 2], (2, 0)):
        attributes = vectorizer(words[:4], counts, mode=mode, **options)
        agrees("TfIdfVectorizer", drawn(words, *shape), **attributes)


def test_a_large_vocabulary():
    """Tokens times vocabulary would be 2 billion."""
    words = strings([f"w{n}" for n in range(400)])
    attributes = vectorizer(words[:390], [300, 40_000, 10_000], max_skip_count=1)
    agrees("TfIdfVectorizer", drawn(words, 8, 5000), backend="cpu", **attributes)


WORDS = np.arange(4)
REFUSED = [
    ("RegexFullMatch", TEXTS, {"pattern": "(?=a)"}, "not a valid pattern"),
    ("RegexFullMatch", WORDS, {"pattern": "a"}, "cannot be int64"),
    ("RegexFullMatch", strings(["\ud800"]), {"pattern": "a"}, "not valid Unicode"),
    ("StringNormalizer", TEXTS, {}, "1 row, not 2"),
    ("StringNormalizer", TEXTS[0], {"case_change_action": "TITLE"}, "TITLE"),
    ("Tokenizer", TEXTS, tokenizer(), "separators or tokenexp"),
    ("Tokenizer", TEXTS, tokenizer(separators=["["]), "not a valid pattern"),
    ("Tokenizer", TEXTS, tokenizer(tokenexp=".", mincharnum=2), "shortest token"),
    ("Tokenizer", TEXTS, tokenizer(tokenexp=r"\C"), "cuts a character"),
    ("Tokenizer", TEXTS[None], tokenizer(tokenexp="a"), "rank 1 or 2"),
    ("Cast", strings([""]), {"to": code("float32")}, "not a number"),
    ("Cast", strings(["1e400"]), {"to": code("float32")}, "out of range"),
    ("Cast", strings(["9" * 5000]), {"to": code("int64")}, "out of range"),
    ("TfIdfVectorizer", TEXTS, vectorizer(WORDS, [2]), "the keys are int64"),
    ("TfIdfVectorizer", WORDS, vectorizer(WORDS, [2], pool_int64s=[1, 1]), "1-gram twice"),
    ("TfIdfVectorizer", WORDS, vectorizer(WORDS, [2, 2], ngram_counts=[0, 3]), "do not fit"),
    ("TfIdfVectorizer", WORDS, vectorizer(WORDS, [2], ngram_indexes=[0, -1]), "negative"),
    ("TfIdfVectorizer", WORDS, vectorizer(WORDS, [2], weights=[1.0]), "1 weights for 2"),
]


@pytest.mark.parametrize(("op_type", "x", "attributes", "message"), REFUSED)
def test_refusals(op_type, x, attributes, message):
    with pytest.raises(tk.Error, match=message):
        run(op_type, x, **attributes)

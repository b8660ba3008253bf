"""GGUF's lists of tokens, as a definition for the `tokenizers` library with llama.cpp's ids."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tensorkiln.errors import FormatError, UnsupportedError

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5  # GGUF's token types
_SPACE = "\u2581"  # SentencePiece's

# Byte-level BPE spells each byte as a visible character: itself, or else the next from 256 on.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
BYTE_OF_LETTER = {chr(byte): byte for byte in _VISIBLE} | {
    chr(256 + number): byte for number, byte in enumerate(sorted({*range(256)} - {*_VISIBLE}))
}


class _Splitting(NamedTuple):
    """How text is cut into words, which merges do not cross."""

    patterns: tuple[str, ...]  # each cuts the pieces of the one before
    whole_words: bool = False  # a word that is a token is taken whole, whatever the merges give
    adds_start: bool = False


_SPACES = r"\s+(?!\S)|\s+"
_LINES = rf"\s*[\r\n]+|{_SPACES}"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_GPT2 = rf"'(?:[stmd]|re|ve|ll)| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|{_SPACES}"
_WORDS = rf"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])|{_LEAD}\p{{L}}+"
_LLAMA3 = rf"{_WORDS}|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_LINES}"
_QWEN2 = rf"{_WORDS}|\p{{N}}|{_SIGNS}[\r\n]*|{_LINES}"
# llama.cpp tells the cases apart in ASCII only.
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
_CASED = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_TEKKEN = rf"{_CASED}|\p{{N}}|{_SIGNS}[\r\n/]*|{_LINES}"
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"

_SPLITTINGS = {  # by the names that `tokenizer.ggml.pre` has for each
    "llama-bpe llama3 llama-v3 falcon3": _Splitting((_LLAMA3,), True, True),
    "tekken pixtral": _Splitting((_TEKKEN,), True, True),
    "smaug-bpe dbrx": _Splitting((_LLAMA3,)),
    "qwen2 deepseek-r1-qwen": _Splitting((_QWEN2,)),
    "smollm starcoder refact minerva-7b": _Splitting((r"\p{N}", _GPT2)),
    "gpt-2 phi-2 olmo mpt": _Splitting((_GPT2,)),
    "deepseek-coder": _Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}")),
    "default": _Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
}
SPLITTINGS = {name: it for names, it in _SPLITTINGS.items() for name in names.split()}


class GgufTokenizer(NamedTuple):
    definition: dict[str, Any]
    tokens: Sequence[str]
    unused_ids: tuple[int, ...]
    default_ids: dict[str, int]  # of "bos" and its like, where the file names none
    adds_start: bool


def gguf_tokenizer(metadata: Mapping[str, Any]) -> GgufTokenizer:
    kind = _required(metadata, "model")
    if kind not in ("gpt2", "llama"):
        raise UnsupportedError(f"its kind {kind!r} is not supported, only 'gpt2' and 'llama'")
    listed = _required(metadata, "tokens")
    tokens = [text or f"[EMPTY_{number}]" for number, text in enumerate(listed)]
    types = _for_each_token(metadata, "token_type", len(tokens), _NORMAL)
    if kind == "gpt2":
        splitting = _splitting(metadata.get("tokenizer.ggml.pre") or "default")
        definition = _byte_level(metadata, tokens, splitting)
        default_ids, adds_start = {}, splitting.adds_start
    else:
        definition = _sentencepiece(metadata, tokens, types)
        default_ids, adds_start = {"unknown": 0, "bos": 1, "eos": 2}, True
    definition["model"] |= {"type": "BPE", "vocab": {it: n for n, it in enumerate(tokens)}}
    definition["added_tokens"] = [
        added_token(number, tokens[number], special=type != _USER_DEFINED)
        for number, type in enumerate(types)
        if type in (_UNKNOWN, _CONTROL, _USER_DEFINED)
    ]
    unused_ids = tuple(number for number, type in enumerate(types) if type == _UNUSED)
    adds_start = bool(metadata.get("tokenizer.ggml.add_bos_token", adds_start))
    return GgufTokenizer(definition, tokens, unused_ids, default_ids, adds_start)


def added_token(number: int, text: str, special: bool = False) -> dict[str, Any]:
    """An entry for a token that is found in the text before that is cut into words."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": number, "content": text, "special": special, **flags}


def _required(metadata: Mapping[str, Any], name: str) -> Any:
    if (key := f"tokenizer.ggml.{name}") not in metadata:
        raise FormatError(f"the file has no {key}")
    return metadata[key]


def _for_each_token(metadata: Mapping[str, Any], name: str, count: int, default: int) -> list[Any]:
    listed = list(metadata.get(f"tokenizer.ggml.{name}", [default] * count))
    if len(listed) < count:
        raise FormatError(f"tokenizer.ggml.{name} has {len(listed)} entries for {count} tokens")
    return listed[:count]


def _splitting(name: str) -> _Splitting:
    if name not in SPLITTINGS:
        known = ", ".join(sorted(SPLITTINGS))
        raise UnsupportedError(f"its pre-tokenizer {name!r} is not supported, only {known}")
    return SPLITTINGS[name]


def _byte_level(
    metadata: Mapping[str, Any], tokens: Sequence[str], splitting: _Splitting
) -> dict[str, Any]:
    letters = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    steps = [_split(pattern, "Isolated") for pattern in splitting.patterns]
    steps.append(letters | {"use_regex": False})
    known = set(tokens)
    if lacking := [letter for letter in BYTE_OF_LETTER if letter not in known]:
        # A byte that has no token is dropped, but its neighbours must not merge.
        steps.append(_split("|".join(rf"\x{{{ord(it):x}}}" for it in lacking), "Removed"))
    pairs = (merge.split(" ", 1) for merge in dict.fromkeys(_required(metadata, "merges")))
    merges = [[a, b] for a, b in pairs if a in known and b in known and a + b in known]
    return {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": {"merges": merges, "ignore_merges": splitting.whole_words},
        "decoder": letters,
    }


def _split(pattern: str, behavior: str) -> dict[str, Any]:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": False}


def _sentencepiece(
    metadata: Mapping[str, Any], tokens: Sequence[str], types: Sequence[int]
) -> dict[str, Any]:
    scores = _for_each_token(metadata, "scores", len(tokens), 0)
    unknown = tokens[types.index(_UNKNOWN)] if _UNKNOWN in types else None
    normalizers: list[dict[str, Any]] = [_replace(" ", _SPACE)]
    decoders = [_replace(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if metadata.get("tokenizer.ggml.add_space_prefix", True):
        normalizers.append({"type": "Prepend", "prepend": _SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    pieces = {
        text: score
        for text, score, type in zip(tokens, scores, types, strict=True)
        if type not in (_UNKNOWN, _CONTROL)
    }
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "model": {"merges": _merges(pieces), "byte_fallback": True, "unk_token": unknown},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _replace(old: str, new: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _merges(scores: Mapping[str, float]) -> list[list[str]]:
    """SentencePiece joins any neighbours that make a piece, the one with the best score first.

    Of equal scores it takes the leftmost. Runs of spaces have such ties, and grow from the left,
    so there the leftmost pair is the one with the longest left part.
    """
    pairs = [
        [piece[:cut], piece[cut:]]
        for piece in scores
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]
    return sorted(pairs, key=lambda pair: (-scores[pair[0] + pair[1]], -len(pair[0])))

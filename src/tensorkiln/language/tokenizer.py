"""Text to token ids, and back."""

from __future__ import annotations

import codecs
import os
import re
import reprlib
from collections.abc import Iterable
from functools import lru_cache

import tokenizers

from tensorkiln.errors import FormatError, InputError, LimitError
from tensorkiln.language.gguf_tokenizer import BYTE_OF_LETTER
from tensorkiln.language.vocabulary import Vocabulary

Marked = list[str]  # text, a special token, text, and so on: only those tokens are obeyed

_PIECE = 2**16  # characters that are counted at a time, in a text that may be too long
_HIGH_BYTE = re.compile("<0x([89A-Fa-f][0-9A-Fa-f])>")


class Tokenizer:
    """Encodes a prompt in which only some of the special tokens are to be obeyed.

    The library is told to take them all as text, and each gets a random alias that it does obey.
    Encoding the text between them piece by piece would get the spaces beside them wrong.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        try:
            self._library = tokenizers.Tokenizer.from_str(vocabulary.definition)
        except Exception as error:  # the library has no class of its own
            reason = str(error).partition(" at line ")[0]  # that is no line of the user's file
            raise FormatError(f"the model's tokenizer is malformed: {reason}") from None
        self._library.encode_special_tokens = True
        self._added = self._library.get_added_tokens_decoder()
        self._silent = {*vocabulary.special_tokens.values(), *vocabulary.unused_ids}
        secret = os.urandom(16).hex()
        self._aliases = {text: f"{secret}{it}x" for text, it in vocabulary.special_tokens.items()}
        self._library.add_tokens([self._alias(text) for text in self._aliases])
        self._aliased = {
            self._library.token_to_id(self._aliases[text]): number
            for text, number in vocabulary.special_tokens.items()
        }
        self._special_ids = {*vocabulary.special_tokens.values()}
        self.spelling = lru_cache(maxsize=None)(self._spelling)

    def _alias(self, text: str) -> tokenizers.AddedToken:
        token = self._added[self.vocabulary.special_tokens[text]]
        flags = {name: getattr(token, name) for name in ("lstrip", "rstrip", "normalized")}
        return tokenizers.AddedToken(self._aliases[text], **flags)

    def marked(self, text: str) -> Marked:
        """The text, cut at all the special tokens in it."""
        found = [token for token in self.vocabulary.special_tokens if token in text]
        return re.split(f"({any_of(found)})", text)

    def encode_text(self, text: str, obeys_special: bool) -> list[int]:
        require_text("the text to encode", text)
        return self.encode(self.marked(text) if obeys_special else [text])

    def encode(self, parts: Marked, context: int | None = None) -> list[int]:
        """A text that is far longer than `context` is refused before all of it is read."""
        text = "".join(self._aliases[it] if n % 2 else it for n, it in enumerate(parts))
        if context is not None and len(text) > _PIECE:
            plain, count = "".join(parts[::2]), 0
            for start in range(0, len(plain), _PIECE):
                count += len(self._ids(plain[start : start + _PIECE]))
                if count > 2 * context:
                    raise LimitError(f"the prompt is longer than the context of {context} tokens")
        ids = self._ids(text)
        if not self._special_ids.isdisjoint(ids):
            ids = [part for token in ids for part in self._as_text(token, text)]
        return [self._aliased.get(token, token) for token in ids]

    def _ids(self, text: str) -> list[int]:
        try:
            text.encode()
            ids: list[int] = self._library.encode(text, add_special_tokens=False).ids
        except UnicodeEncodeError as error:
            lone = ascii(text[error.start])
            raise InputError(f"the text is not valid Unicode: it has a lone {lone}") from None
        except Exception as error:
            raise InputError(f"the model's tokenizer cannot encode the text: {error}") from None
        return ids

    def _as_text(self, token: int, text: str) -> list[int]:
        """A special token may be an ordinary piece too. Then it is spelled letter by letter."""
        if token not in self._special_ids or (name := self._added[token].content) not in text:
            return [token]  # such as the one for unknown characters
        return [piece.id for letter in name for piece in self._library.model.tokenize(letter)]

    def decode(self, ids: Iterable[int]) -> str:
        stream = TextStream(self)
        return "".join(map(stream.add, ids)) + stream.finish()

    def _spelling(self, token: int, is_first: bool) -> bytes | None:
        """What a token adds to a text, or None if it is no text. The first may lose a space."""
        if token in self._silent or token >= self.vocabulary.size:
            return None
        name = self._library.id_to_token(token) or ""
        if "ByteLevel" in self.vocabulary.decoders:
            if token in self._added or not BYTE_OF_LETTER.keys() >= set(name):
                return name.encode()
            return bytes(BYTE_OF_LETTER[letter] for letter in name)
        if "ByteFallback" in self.vocabulary.decoders and (byte := _HIGH_BYTE.fullmatch(name)):
            return bytes.fromhex(byte[1])
        join = self._library.decoder.decode if self._library.decoder else " ".join
        text: str = join([name]) if is_first else join(["a", name]).removeprefix("a")
        return text.encode()


class TextStream:
    """Decodes tokens one by one. The bytes of a character are held until it is whole."""

    def __init__(self, tokenizer: Tokenizer, continues: bool = False) -> None:
        self._spelling, self._is_first = tokenizer.spelling, not continues
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode

    def add(self, token: int) -> str:
        if (spelling := self._spelling(token, self._is_first)) is None:
            return ""
        self._is_first = False
        return self._decode(spelling)

    def finish(self) -> str:
        return self._decode(b"", True)


def any_of(texts: Iterable[str]) -> str:
    """A pattern for the longest of these texts that is at a place."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


def require_text(role: str, given: object) -> None:
    if not isinstance(given, str):
        raise InputError(f"{role} must be a string, not {reprlib.repr(given)}")

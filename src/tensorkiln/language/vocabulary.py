"""What a model's files say about text: its tokenizer, chat template and end tokens."""

from __future__ import annotations

import json
import re
import reprlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tensorkiln.errors import FormatError, OptionError, UnsupportedError
from tensorkiln.formats.input_files import InputFile
from tensorkiln.formats.readers import errors_at, file_errors, well_formed
from tensorkiln.language.config import Config, read_json
from tensorkiln.language.gguf_tokenizer import added_token, gguf_tokenizer
from tensorkiln.language.sampling import Sampling

FOLDER_FILES = (  # all that `Vocabulary.from_folder` reads
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("chat_template.jinja", "chat_template.json"),
    *("config.json", "generation_config.json", "genai_config.json"),
)

# Files often name only one of their end tokens. These end an answer wherever they are special.
_ENDS = (
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>"),
    *("<|endoftext|>", "<|end_of_text|>", "</s>", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
)
# DeepSeek's files, among others, do not flag the tokens that start a turn as special.
_LOOKS_SPECIAL = re.compile("<[|\uff5c].+[|\uff5c]>")
_ROLES = ("bos", "eos", "unk", "pad")
_GGUF_ROLES = ("bos", "eos", "unknown", "padding")
_DECODERS = ("ByteLevel", "ByteFallback", "Metaspace", "Replace", "Fuse", "Strip", "WordPiece")


class Vocabulary(NamedTuple):
    """Plain strings and numbers, which the cache stores as they are."""

    definition: str  # the JSON of the `tokenizers` library
    size: int  # a model may have more rows than this, as padding
    decoders: tuple[str, ...]  # the types of the definition's decoders
    special_tokens: dict[str, int]  # obeyed in the chat template, but not in a user's text
    unused_ids: tuple[int, ...]
    end_ids: tuple[int, ...]
    start_id: int | None  # put before a plain prompt
    starts_chats: bool  # whether `start_id` is also put before a chat whose template leaves it out
    template: str | None
    template_tokens: dict[str, str]  # the template's `bos_token` and its like
    sampling: tuple[float | None, int | None, float | None]  # the fields of a `Sampling`

    @classmethod
    def from_gguf(cls, metadata: Mapping[str, Any]) -> Vocabulary:
        """`metadata` has GGUF's keys, with Python's strings, numbers and lists as values."""
        with errors_at("the tokenizer"), well_formed():
            return _from_gguf(metadata)

    @classmethod
    def from_folder(cls, folder: Path) -> Vocabulary:
        """Its errors leave out the folder, since the cache keeps them for any copy of it."""
        if not (folder / "tokenizer.json").exists():
            raise FormatError("it has no tokenizer.json")
        files = {name: _read(folder / name) for name in FOLDER_FILES if (folder / name).exists()}
        with errors_at("the tokenizer"), well_formed():
            return _from_files(files)


def _read(path: Path) -> Config | str:
    with errors_at(path.name), file_errors("it", UnicodeDecodeError):
        if path.suffix == ".json":
            return read_json(path)
        return InputFile(path).read().decode("utf-8-sig")


def _from_gguf(metadata: Mapping[str, Any]) -> Vocabulary:
    definition, tokens, unused_ids, default_ids, adds_start = gguf_tokenizer(metadata)

    def token_id(role: str) -> int | None:
        key = f"tokenizer.ggml.{role}_token_id"
        given = metadata.get(key, default_ids.get(role))
        if role in ("unknown", "padding") and given not in range(len(tokens)):
            return None  # some files say "none" by -1, and text can do without these
        return None if given is None else _checked_id(key, given, len(tokens))

    ids = {role: token_id(name) for role, name in zip(_ROLES, _GGUF_ROLES, strict=True)}
    end_ids = [it for it in map(token_id, ("eos", "eot", "eom")) if it is not None]
    named = {f"{role}_token": tokens[it] for role, it in ids.items() if it is not None}
    # Old converters left these as ordinary tokens.
    special = [it for it in named.values() if re.fullmatch("<.+>", it)]
    settings = [metadata.get(f"general.sampling.{name}") for name in ("temp", "top_k", "top_p")]
    vocabulary = _assembled(
        definition, special, named, end_ids, metadata.get("tokenizer.chat_template"), settings
    )
    start_id = ids["bos"] if adds_start else None
    return vocabulary._replace(unused_ids=unused_ids, start_id=start_id, starts_chats=True)


def _from_files(files: Mapping[str, Any]) -> Vocabulary:
    definition = dict(files["tokenizer.json"])
    config = files.get("special_tokens_map.json", {}) | files.get("tokenizer_config.json", {})
    known = {token["id"] for token in definition.setdefault("added_tokens", [])}
    for number, token in config.get("added_tokens_decoder", {}).items():
        if int(number) not in known:
            definition["added_tokens"].append(added_token(int(number), token["content"]) | token)
    roles = [f"{role}_token" for role in _ROLES]
    named = {role: _content(config[role]) for role in roles if config.get(role)}
    others = config.get("additional_special_tokens") or config.get("extra_special_tokens") or []
    others = others.values() if isinstance(others, dict) else others
    config |= files.get("chat_template.json", {})
    template = files.get("chat_template.jinja") or config.get("chat_template")
    genai = files.get("genai_config.json", {})
    generation = files.get("generation_config.json") or genai.get("search", {})
    settings = [generation.get(name) for name in ("temperature", "top_k", "top_p")]
    if not Config(generation).flag("do_sample"):
        settings = [None, None, None]
    elif settings[0] is None:
        settings[0] = 1.0
    end_ids = _end_ids(generation, genai.get("model", {}), files.get("config.json", {}))
    special = [*named.values(), *map(_content, others)]
    processor = definition.get("post_processor")
    vocabulary = _assembled(definition, special, named, end_ids, template, settings)
    start_id = _start_id(processor)
    if start_id is None and config.get("add_bos_token"):
        start_id = vocabulary.special_tokens.get(named.get("bos_token", ""))
    return vocabulary._replace(start_id=start_id)


def _end_ids(*configs: Mapping[str, Any]) -> list[int]:
    """Those of the first that has any. config.json may be left over from another tokenizer."""
    for config in configs:
        if (listed := config.get("eos_token_id")) is not None:
            return listed if isinstance(listed, list) else [listed]
    return []


def _assembled(
    definition: dict[str, Any],
    special: list[str],
    named: dict[str, str],
    end_ids: list[int],
    template: object,
    settings: list[Any],
) -> Vocabulary:
    """`special` has the tokens that are so, whatever the definition says of them."""
    ids = _token_ids(definition)
    added = {token["content"]: token for token in definition["added_tokens"]}
    for text in filter(ids.__contains__, special):
        added.setdefault(text, added_token(ids[text], text))["special"] = True
    for text, token in added.items():
        token["special"] = bool(token["special"] or _LOOKS_SPECIAL.fullmatch(text))
    special_tokens = {text: token["id"] for text, token in added.items() if token["special"]}
    ends = {_checked_id("eos_token_id", it, 2**31) for it in end_ids}  # a padding row will do
    ends |= {special_tokens[it] for it in (*_ENDS, named.get("eos_token")) if it in special_tokens}
    decoders = tuple(step["type"] for step in _steps(definition.get("decoder"), "decoders"))
    if unknown := [it for it in decoders if it not in _DECODERS]:
        raise UnsupportedError(f"its decoder {unknown[0]!r} is not supported")
    definition |= {"truncation": None, "padding": None, "post_processor": None}
    definition["added_tokens"] = sorted(added.values(), key=lambda token: token["id"])
    definition["model"].pop("dropout", None)  # it makes the ids random, for training
    _join_merges(definition["model"])
    return Vocabulary(
        definition=json.dumps(definition, ensure_ascii=False, separators=(",", ":")),
        size=len(ids),
        decoders=decoders,
        special_tokens=special_tokens,
        unused_ids=(),
        end_ids=tuple(sorted(ends)),
        start_id=None,
        starts_chats=False,
        template=_default_template(template),
        template_tokens=named,
        sampling=_sampling(settings),
    )


def _join_merges(model: dict[str, Any]) -> None:
    """As "left right", which the library loads in half the memory, if it can read them so."""
    lines = [it if isinstance(it, str) else " ".join(it) for it in model.get("merges", [])]
    if lines and all(it.count(" ") == 1 and not it.startswith("#version") for it in lines):
        model["merges"] = lines


def _token_ids(definition: Mapping[str, Any]) -> dict[str, int]:
    listed = definition["model"]["vocab"]
    if isinstance(listed, list):  # a unigram model's, with scores
        listed = {text: number for number, (text, _) in enumerate(listed)}
    ids = listed | {token["content"]: token["id"] for token in definition["added_tokens"]}
    # The library numbers added tokens by itself, so after a gap they would get other ids.
    if missing := set(range(len(ids))).difference(ids.values()):
        raise FormatError(f"its ids have a gap or a repeated token: none has the id {min(missing)}")
    return dict(ids)


def _checked_id(key: str, given: Any, count: int) -> int:
    if type(given) is not int or not 0 <= given < count:
        raise FormatError(f"its {key} must be a token's id, not {reprlib.repr(given)}")
    return given


def _content(token: Any) -> str:
    return str(token if isinstance(token, str) else token["content"])


def _steps(stage: Any, members: str) -> Iterator[Mapping[str, Any]]:
    """A stage of a tokenizer is absent, one step, or a sequence of stages."""
    if stage and stage["type"] == "Sequence":
        for member in stage[members]:
            yield from _steps(member, members)
    elif stage:
        yield stage


def _start_id(post_processor: Any) -> int | None:
    """The token that the post-processor would put before a text."""
    for step in _steps(post_processor, "processors"):
        if step["type"] == "TemplateProcessing" and "SpecialToken" in step["single"][0]:
            return int(step["special_tokens"][step["single"][0]["SpecialToken"]["id"]]["ids"][0])
    return None


def _default_template(given: Any) -> str | None:
    if isinstance(given, list):
        given = {entry["name"]: entry["template"] for entry in given}
    if isinstance(given, dict):
        if given and "default" not in given:
            raise UnsupportedError(f"none of its chat templates is the default: {', '.join(given)}")
        given = given.get("default")
    if not isinstance(given, str | None):
        raise FormatError(f"its chat template must be a string, not {reprlib.repr(given)}")
    return given or None


def _sampling(settings: list[Any]) -> tuple[float | None, int | None, float | None]:
    temperature, top_k, top_p = settings
    try:
        checked = Sampling.checked(temperature, 0 if top_k == -1 else top_k, top_p)
    except OptionError as error:
        raise FormatError(f"in its settings for sampling, {error}") from None
    return checked.temperature, checked.top_k, checked.top_p

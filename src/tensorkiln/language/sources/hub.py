"""Models on the Hugging Face hub, by names such as `owner/model` or `owner/model:Q4_K_M`."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tensorkiln.driver.options import no_progress
from tensorkiln.errors import Error, FormatError, OptionError, UnsupportedError
from tensorkiln.formats.readers import errors_at
from tensorkiln.language.options import LoadOptions
from tensorkiln.language.sources import genai_folders
from tensorkiln.language.sources.gguf_files import models_among, parts_of
from tensorkiln.language.sources.safetensors_folders import (
    CONFIG,
    INDEX,
    SMALL_FILES,
    WEIGHTS,
    read_config,
    weight_files,
)
from tensorkiln.language.vocabulary import FOLDER_FILES
from tensorkiln.runtime.protocol import Progress

PREFIX = "hf://"
NAME = re.compile(rf"({PREFIX})?(?P<repository>\w[\w.-]*/\w[\w.-]*)(:(?P<tag>.+))?", re.ASCII)


def hub_path(name: re.Match[str], options: LoadOptions) -> Path:
    """Its folder or GGUF file. A model that is in the hub's cache needs no network."""
    repository, tag = name["repository"], name["tag"]
    with errors_at(name[0]):
        with suppress(OSError, LookupError, TypeError, ValueError, UnsupportedError):
            return _downloaded(repository, tag, options)
        with _hub_errors():
            return _download(repository, tag, options)


def _downloaded(repository: str, tag: str | None, options: LoadOptions) -> Path:
    """Its path in the hub's cache, or an error if a file is missing there.

    The hub's client could tell the same, but is slow to import.
    """
    from huggingface_hub.constants import HF_HUB_CACHE

    home = Path(HF_HUB_CACHE, "--".join(["models", *repository.split("/")]))
    commit = (home / "refs" / "main").read_text()
    listing = json.loads((home / "trees" / f"{commit}.json").read_bytes())["files"]
    folder, chosen = home / "snapshots" / commit, _chosen(listing, tag)
    if chosen.endswith(genai_folders.CONFIG):
        return _onnx_folder(folder, chosen, listing, options, lambda name: (folder / name).stat())
    small = [name for name in SMALL_FILES if name in listing]
    for name in parts_of(chosen) if chosen else [*small, *weight_files(folder)]:
        (folder / name).stat()
    return folder / chosen


def _download(repository: str, tag: str | None, options: LoadOptions) -> Path:
    from huggingface_hub import hf_hub_download, list_repo_files, snapshot_download

    from tensorkiln.language.architectures import architecture_of

    bar = _progress_bar(options.progress, "downloading")
    folder = Path(snapshot_download(repository, allow_patterns=[*SMALL_FILES], tqdm_class=bar))
    is_whole = not tag and all((folder / it).exists() for it in [CONFIG, *weight_files(folder)])
    is_whole = is_whole and not (folder / genai_folders.CONFIG).exists()
    listing = [] if is_whole else list_repo_files(repository, revision=folder.name)
    chosen = "" if is_whole else _chosen(listing, tag)

    def fetch(name: str) -> None:
        bar = _progress_bar(options.progress, f"downloading {name}")
        hf_hub_download(repository, name, revision=folder.name, tqdm_class=bar)

    if chosen.endswith(genai_folders.CONFIG):
        return _onnx_folder(folder, chosen, listing, options, fetch)
    if not chosen:  # what will be refused is refused before its weights are fetched
        config = read_config(folder)
        if not options.architecture:
            architecture_of(config)
    for name in parts_of(chosen) if chosen else weight_files(folder):
        fetch(name)
    return folder / chosen


def _onnx_folder(
    root: Path,
    config: str,
    listing: Collection[str],
    options: LoadOptions,
    fetch: Callable[[str], object],
) -> Path:
    """The model's weights are in the files that begin as its name does."""
    prefix = config.removesuffix(genai_folders.CONFIG)
    for name in filter(listing.__contains__, (prefix + it for it in FOLDER_FILES)):
        fetch(name)
    _, model = genai_folders.read_config(root / prefix, options)
    for name in listing:
        if name.startswith(prefix + model):
            fetch(name)
    return root / prefix


def _chosen(listing: Collection[str], tag: str | None) -> str:
    """A GGUF file, or an ONNX folder's configuration. Empty if the safetensors are to be used.

    A tag is the name of a file or a folder, or the end of its stem.
    """
    if not tag and genai_folders.CONFIG in listing:
        return genai_folders.CONFIG
    if not tag and CONFIG in listing and (WEIGHTS in listing or INDEX in listing):
        return ""
    marker = f"/{genai_folders.CONFIG}"
    models = {name: name for name in models_among(listing)}
    models |= {name.removesuffix(marker): name for name in listing if name.endswith(marker)}
    if not models:
        lacks = "no GGUF file" if tag else f"neither {WEIGHTS} and {CONFIG}, nor a GGUF file"
        raise UnsupportedError(f"it has {lacks}, nor a folder with {genai_folders.CONFIG}")
    ending = re.compile(rf"(^|[-./]){re.escape(tag or '')}((-\d+-of-\d+)?\.gguf)?$", re.IGNORECASE)
    chosen = [name for name in models if not tag or ending.search(name)]
    chosen = [tag] if tag in models else chosen
    if len(chosen) != 1:
        raise OptionError(f"choose one, as in owner/model:NAME, of: {', '.join(chosen or models)}")
    return models[chosen[0]]


def _progress_bar(progress: Progress, activity: str) -> Any:
    """A class of tqdm's that reports instead of drawing. None leaves the hub's own bars."""
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        def __init__(self, *arguments: Any, **named: Any) -> None:
            named |= {"disable": False, "file": io.StringIO()}
            super().__init__(*arguments, **named)  # type: ignore[no-untyped-call]

        def display(self, *arguments: Any, **named: Any) -> None:
            if self.unit == "B" and self.total:
                progress(activity, int(self.n), int(self.total))

    return None if progress is no_progress else Bar


@contextmanager
def _hub_errors() -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except Error:
        raise
    except errors.GatedRepoError:
        advice = "accept its terms on the hub, and log in with `hf auth login`"
        raise FormatError(f"the model is gated; {advice}") from None
    except errors.RepositoryNotFoundError:
        raise FormatError(
            "there is no such file or folder, nor a public model on the hub"
        ) from None
    except Exception as error:  # those of its HTTP and Xet clients have no common base
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise FormatError(
            f"it is no file or folder, and the hub cannot give it: {reason}"
        ) from None

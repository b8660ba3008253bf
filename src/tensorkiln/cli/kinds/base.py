"""What `inspect`, `verify` and `convert` ask of a kind of file."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from tensorkiln.cli.opening import GivenFile
from tensorkiln.driver.options import Shapes


class Choices(NamedTuple):
    """The options that only some kinds of file take, by their names on the command line."""

    base: int | str | None = None
    shape: Shapes | None = None
    keep: list[str] | None = None
    strict_nnc: bool | None = None
    palette: int | None = None


class Kind(NamedTuple):
    """`summarise` turns what `read` gives into plain data, and `show` prints it.

    Without a `verify`, reading checks all there is. `takes` names the `Choices` that apply.
    """

    name: str
    recognises: Callable[[GivenFile], bool]
    read: Callable[[GivenFile, Choices], Any]
    summarise: Callable[[Any], dict[str, Any]]
    show: Callable[[Any], None]
    verify: Callable[[GivenFile], None] | None = None
    convert: Callable[[GivenFile, Path, Choices], None] | None = None
    takes: tuple[str, ...] = ()
    has_graph: bool = False

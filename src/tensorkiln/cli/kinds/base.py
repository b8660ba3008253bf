"""What `inspect`, `verify` and `convert` need from a kind of file."""

from __future__ import annotations

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from tensorkiln.cli.files import FileArgument
from tensorkiln.driver.options import Shapes
from tensorkiln.errors import OptionError


class KindOptions(NamedTuple):
    """The options that apply to some kinds of file only, named as on the command line."""

    base: int | str | None = None
    shape: Shapes | None = None
    keep: list[str] | None = None
    strict_nnc: bool | None = None
    palette: int | None = None


class FileKind(ABC):
    name: ClassVar[str]  # for messages
    accepted_options: ClassVar[tuple[str, ...]] = ()

    def __init__(self, file: FileArgument, options: KindOptions) -> None:
        self.file, self.options = file, options

    @staticmethod
    @abstractmethod
    def recognises(file: FileArgument) -> bool: ...

    @abstractmethod
    def summary(self) -> dict[str, Any]:
        """Plain data, for `inspect --json`."""

    @abstractmethod
    def show(self) -> None: ...

    @abstractmethod
    def verify(self) -> None: ...

    def convert(self, destination: Path) -> None:
        raise OptionError(f"{self.file.name} is {self.name}, which cannot be converted")

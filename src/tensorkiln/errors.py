"""The exception tree. Everything raised for bad input descends from `Error`."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

# The system's words, which survive when a library puts an error of its own around them.
_LACKS = (
    *map(os.strerror, (errno.ENOMEM, errno.EMFILE, errno.ENFILE)),
    "failed to map segment from shared object",
)


class Error(Exception):
    """Something that tensorkiln was given cannot be used; the message says what and why."""

    def at(self, place: str, *details: str) -> Self:
        """The same error, led by where it happened and followed by indented details."""
        return type(self)("\n  ".join([f"{place}: {self}", *details]))


class Notice(UserWarning):
    """Something takes longer than it might, or is done another way than may be expected."""


class FormatError(Error, ValueError):
    """A file is missing, damaged, or not of the kind expected."""


class ForeignFileError(FormatError):
    """A file is of no kind that tensorkiln knows."""


class UnsupportedError(Error, NotImplementedError):
    """The input is valid, but needs something that tensorkiln lacks."""


class LimitError(Error):
    """The input is beyond a stated limit, or beyond this machine's memory."""


class OptionError(Error, ValueError):
    """An option has a value that means nothing."""


class OptionLimitError(OptionError, LimitError):
    """An option asks for more than a stated limit."""


class UnsupportedSizeError(UnsupportedError, LimitError):
    """The input would be supported if it were within a stated limit."""


class GraphError(Error, ValueError):
    """A graph breaks a rule of structure or of one of its operators."""


class ShapeError(GraphError):
    """Shapes do not fit together."""


class DTypeError(GraphError, TypeError):
    """An operator was given an element type that it does not take."""


class TracingError(GraphError, TypeError):
    """Traced code did what only an array that has its elements can do."""


class PassError(Error):
    """A pass failed, or left the graph invalid."""


class InputError(Error, ValueError):
    """The arrays given to a program are not the ones that it takes."""


class RunError(Error):
    """A run met data that it cannot go on with, such as an index out of range."""


class Cancelled(Error):
    """A run was stopped by its `cancel`."""


@contextmanager
def lack_as_limit() -> Iterator[None]:
    """A lack of memory or of file descriptors becomes a `LimitError`. It also decorates."""
    try:
        yield
    except MemoryError as error:
        raise out_of_memory(error) from None
    except (OSError, ImportError, Error) as error:
        cause = error.__context__ if isinstance(error, OSError) else None  # llvmlite hides it
        reports = [str(it) for it in (error, cause) if any(lack in str(it) for lack in _LACKS)]
        if isinstance(error, LimitError) or not reports:
            raise
        raise LimitError(reports[0]) from None


def out_of_memory(error: MemoryError) -> LimitError:
    return LimitError(f"there is not enough memory: {error}".removesuffix(": "))

"""The exception tree. Everything raised for bad input descends from `Error`."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

# The system's messages, which survive when a library wraps them in an error of its own.
_EXHAUSTION_MESSAGES = (
    *map(os.strerror, (errno.ENOMEM, errno.EMFILE, errno.ENFILE)),
    "failed to map segment from shared object",
)


class Error(Exception):
    """The base of all errors for bad input. The message says what is wrong, and why."""

    def at(self, place: str, *details: str) -> Self:
        """A copy of the error, prefixed with where it happened and followed by indented details."""
        return type(self)("\n  ".join([f"{place}: {self}", *details]))


class Notice(UserWarning):
    """A warning that a request was met in a slower or different way, with the same results."""


class FormatError(Error, ValueError):
    """A file is missing, damaged, or not of the kind expected."""


class ForeignFileError(FormatError):
    """A file is of no kind that tensorkiln knows."""


class UnsupportedError(Error, NotImplementedError):
    """The input is valid, but needs something that tensorkiln lacks."""


class LimitError(Error):
    """The input is beyond a stated limit, or beyond this machine's memory."""


class OptionError(Error, ValueError):
    """An option has an invalid value."""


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
    """Traced code needed the concrete elements of a traced value."""


class PassError(Error):
    """A pass failed, or left the graph invalid."""


class InputError(Error, ValueError):
    """The arrays given to a program are not the ones that it takes."""


class RunError(Error):
    """A run met invalid data, such as an index out of range."""


class Cancelled(Error):
    """A run was stopped by its `cancel`."""


@contextmanager
def translate_exhaustion() -> Iterator[None]:
    """Turn running out of memory or file descriptors into a `LimitError`. Also a decorator."""
    try:
        yield
    except MemoryError as error:
        raise out_of_memory(error) from None
    except (OSError, ImportError, Error) as error:
        cause = error.__context__ if isinstance(error, OSError) else None  # llvmlite hides it
        texts = (str(error), str(cause))
        reports = [text for text in texts if any(it in text for it in _EXHAUSTION_MESSAGES)]
        if isinstance(error, LimitError) or not reports:
            raise
        raise LimitError(reports[0]) from None


def out_of_memory(error: MemoryError) -> LimitError:
    return LimitError(f"there is not enough memory: {error}".removesuffix(": "))

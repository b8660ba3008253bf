"""Names for inputs and outputs. NNC's own are optional, and need not be distinct."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from tensorkiln.errors import OptionError
from tensorkiln.formats.nnc.database import as_text
from tensorkiln.formats.nnc.rows import TensorRow

_LISTED_NAMES = 60


def labels(rows: Sequence[TensorRow]) -> list[str]:
    """Each tensor's own name if no other of these has it, and otherwise one with its id."""
    names = [as_text(row.name) for row in rows]
    counts = Counter(names)
    chosen = []
    for row, name in zip(rows, names, strict=True):
        if not name or counts[name] > 1:
            name = _numbered(row)
            while counts[name]:
                name += "_"
            counts[name] += 1
        chosen.append(name)
    return chosen


def _numbered(row: TensorRow) -> str:
    return f"{as_text(row.name) or 'tensor'}_{row.id}"


def tensors_called(names: Iterable[str], rows: Iterable[TensorRow]) -> dict[str, int]:
    """The id for each name. A tensor also goes by a name with its id, if that is no other's."""
    live = [row for row in rows if not row.is_dead]
    named: dict[str, list[TensorRow]] = {}
    for row in live:
        if row.name:
            named.setdefault(as_text(row.name), []).append(row)
    for row in live:
        for name in _numbered(row), f"tensor_{row.id}":
            named.setdefault(name, [row])
    ids = {}
    for name in names:
        if name not in named:
            raise OptionError(f"there is no tensor {name!r}; there are {_listed(labels(live))}")
        if len(named[name]) > 1:
            choices = _listed(list(map(_numbered, named[name])))
            raise OptionError(f"several tensors are named {name!r}; ask for one of {choices}")
        ids[name] = named[name][0].id
    return ids


def _listed(names: Sequence[str]) -> str:
    shown = ", ".join(map(repr, names[:_LISTED_NAMES]))
    return f"{shown}, and {len(names) - _LISTED_NAMES} more" if names[_LISTED_NAMES:] else shown

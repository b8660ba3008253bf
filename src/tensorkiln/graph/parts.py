"""The tensors that stand for a model's input or output that is not a tensor itself.

A graph has only tensors, so it takes and gives these *parts*. Their names tell what they form:

| Value `x`                  | Parts                                                           |
|----------------------------|-----------------------------------------------------------------|
| A sequence of any length   | `x[elements]`, flat; `x[layout]`, each item's start and shape   |
| A sequence of fixed length | `x[0]`, `x[1]`, ...                                             |
| An empty sequence          | `x[layout]` alone                                               |
| A map                      | `x[keys]` and `x[values]`. Integer keys are sorted              |
| A sequence of maps         | The same, with a row of values for each map                     |
| An optional value          | Those of its content; none if it is empty                       |
"""

from __future__ import annotations

import itertools
from collections.abc import Container

ELEMENTS, LAYOUT, KEYS, VALUES = "elements", "layout", "keys", "values"


def part(name: str, role: str | int) -> str:
    return f"{name}[{role}]"


def numbered_parts(name: str, names: Container[str]) -> list[str]:
    """Those of `names` that are the items of a sequence."""
    candidates = (part(name, number) for number in itertools.count())
    return list(itertools.takewhile(names.__contains__, candidates))

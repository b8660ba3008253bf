"""Constructing an operator from a user's description of it, with its attributes checked."""

from __future__ import annotations

import dataclasses
import difflib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tensorkiln.errors import GraphError, TracingError
from tensorkiln.graph.ir import Traced
from tensorkiln.operators.base import OPERATORS, USERS_OPERATORS, Op, is_built_in
from tensorkiln.tensor.dtypes import DType

_TYPE_CHECKS: dict[str, Callable[[Any], bool]] = {
    "bool": lambda item: isinstance(item, int),
    "int": lambda item: isinstance(item, int),
    "float": lambda item: isinstance(item, int | float),
    "tuple[int, ...]": lambda item: isinstance(item, tuple) and all(map(_TYPE_CHECKS["int"], item)),
    "Shape": lambda item: isinstance(item, tuple),
}


def operator_named(given: Op | type[Op] | str, attributes: Mapping[str, Any]) -> Op:
    """An operator, its class or its name, with these attributes. Lists become tuples."""
    frozen = {name: _frozen(item) for name, item in attributes.items()}
    if isinstance(given, Op):
        return _construct(type(given), given.attributes | frozen)
    if isinstance(given, type) and issubclass(given, Op):
        return _construct(given, frozen)
    if not isinstance(given, str):
        raise GraphError(f"{given!r} is neither an operator nor the name of one")
    kinds = OPERATORS | USERS_OPERATORS
    if given not in kinds:
        alike = difflib.get_close_matches(given.capitalize(), kinds, n=1)
        hint = f"; is it {alike[0]!r}?" if alike else ""
        raise GraphError(f"there is no operator named {given!r}{hint}")
    return _construct(kinds[given], frozen)


def _construct(kind: type[Op], attributes: Mapping[str, Any]) -> Op:
    if not hasattr(kind, "arity"):
        raise GraphError(f"{kind.__name__} is not an operator until it is marked with @tk.operator")
    fields = {field.name: field for field in dataclasses.fields(kind)}
    for name in attributes.keys() - fields.keys():
        has = ", ".join(fields) or "none"
        raise GraphError(f"{kind.__name__} has no attribute {name!r}; it has {has}")
    for name, field in fields.items():
        if name not in attributes and field.default is field.default_factory:  # both are missing
            raise GraphError(f"{kind.__name__} needs the attribute {name}=")
    return kind(
        **{name: _checked_attribute(kind, fields[name], it) for name, it in attributes.items()}
    )


def _checked_attribute(kind: type[Op], field: dataclasses.Field[Any], item: Any) -> Any:
    """A user's operator may have attributes of any type, but none may be traced."""
    role = f"the attribute {field.name!r} of {kind.__name__}"
    if any(isinstance(it, Traced) for it in (item if isinstance(item, tuple) else [item])):
        raise TracingError(f"{role} is traced; make it an input, or make the argument static")
    if not is_built_in(kind):
        return item
    if field.type == "DType" and not isinstance(item, DType):
        return DType.of(item)
    if not _TYPE_CHECKS.get(str(field.type), lambda item: True)(item):
        raise GraphError(f"{role} must be {field.type}, not {item!r}")
    return item


def _frozen(item: Any) -> Any:
    if isinstance(item, np.generic):
        return item.item()
    return tuple(map(_frozen, item)) if type(item) in (list, tuple) else item

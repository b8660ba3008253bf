"""Converters for ONNX's operators, in a file for each family, imported when a model needs it."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from importlib import import_module

from tensorkiln.formats.onnx.registry import CONVERTERS, ML, Converter
from tensorkiln.formats.onnx.schemas import Schema, standard_schema

# Families are imported one by one until an operator is found: these first, and then all the others.
_COMMON_FAMILIES = (
    *("shapes", "arithmetic", "convolution", "activations", "indexing", "normalization"),
    *("resampling", "quantization", "branches", "loops", "integer_products", "recurrent"),
)


def find_converter(domain: str, op_type: str) -> Converter | None:
    families = _families(domain)
    while (domain, op_type) not in CONVERTERS:
        if (family := next(families, None)) is None:
            return None
        _require(f"{__name__}.{family}")
    converter = CONVERTERS[domain, op_type]
    if (home := converter.function.__module__).startswith(__name__):
        _require(home)  # another thread may be halfway through it
    return converter


def all_converters() -> dict[tuple[str, str], Converter]:
    for family in _all_families():
        _require(f"{__name__}.{family}")
    return CONVERTERS


def find_schema(domain: str, op_type: str, opset: int) -> Schema | None:
    """The standard's schema at this opset of the domain, or else the converter's own."""
    converter = find_converter(domain, op_type)
    own = converter.schema if converter and opset >= converter.since else None
    return standard_schema(domain, op_type, opset) or own


def _families(domain: str) -> Iterator[str]:
    yield from ["ml"] if domain == ML else _COMMON_FAMILIES
    yield from _all_families()


@cache
def _all_families() -> list[str]:
    """The files, and then the folders."""
    import pkgutil  # most models never get this far

    return [it.name for it in sorted(pkgutil.iter_modules(__path__), key=lambda it: it.ispkg)]


_require = cache(import_module)

"""Writes docs/operators.md from the importer's converters and the cpu back end's kernels."""

import textwrap
from pathlib import Path

import onnx

from tensorkiln.backends.cpu.backend import foreign_operators
from tensorkiln.formats.onnx.support import CONVERTERS, OLDEST_OPSET, has_body, schema_of
from tensorkiln.operators.fourier import LONGEST_BY_PRODUCT

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"

# The ONNX operators that need each primitive that may lack a kernel.
NEEDED_BY = {
    "AllReduce": [],
    "ArgSort": ["TopK"],
    "Cofactors": [],
    "Det": ["Det"],
    "NonMaxSuppression": ["NonMaxSuppression"],
    "Random": [
        *("Bernoulli", "Dropout", "Multinomial"),
        *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
    ],
    "RegionBlend": [],
    "RoiAlign": ["RoiAlign"],
    "RoiMaxPool": ["MaxRoiPool"],
    "Unique": ["Unique"],
}
_LONG_TRANSFORM = f"when the length is free, or above {LONGEST_BY_PRODUCT}"
CONDITIONS = {"DFT": _LONG_TRANSFORM, "STFT": _LONG_TRANSFORM, "Dropout": "in training mode"}

TEMPLATE = """\
# ONNX operators

tensorkiln supports {supported} of the {total} operators of ONNX's default domain, at opsets
{oldest} to {newest}. It also expands a model's own functions, and operators of other domains that
ONNX defines by a function. [Limits](limits.md#limits) lists what is refused whatever the operator.
`make docs` writes this page.

## Native code

{native}

These are expanded into the function by which the standard defines them:

{expanded}

## Run in NumPy

The `cpu` back end hands a part of each of these to NumPy. `program.explain().fallbacks` lists such
steps.

| Operator | Runs in NumPy |
|---|---|
{foreign}

## Not supported

{lacking}
"""


def run_in_numpy() -> set[str]:
    needing = {name for kind in foreign_operators() for name in NEEDED_BY[kind.__name__]}
    return needing | {"DFT", "STFT"}


def page() -> str:
    newest = onnx.defs.onnx_opset_version()
    names = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    converted, foreign = names & CONVERTERS.keys(), run_in_numpy()
    expanded = {name for name in names - converted if has_body(schema_of(name, newest))}
    rows = [f"| {name} | {CONDITIONS.get(name, 'always')} |" for name in sorted(foreign)]
    return TEMPLATE.format(
        supported=len(converted | expanded),
        total=len(names),
        oldest=OLDEST_OPSET,
        newest=newest,
        native=_listed(converted - foreign),
        expanded=_listed(expanded),
        foreign="\n".join(rows),
        lacking=_listed(names - converted - expanded),
    )


def _listed(names: set[str]) -> str:
    return textwrap.fill(", ".join(sorted(names)), width=100)


if __name__ == "__main__":
    PAGE.write_text(page())

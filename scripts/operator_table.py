"""Writes docs/operators.md from the importer's converters and the cpu back end's kernels."""

import textwrap
from collections import defaultdict
from pathlib import Path

import onnx

from tensorkiln.backends.cpu.backend import numpy_operators
from tensorkiln.formats.onnx.converters import all_converters
from tensorkiln.formats.onnx.protos import NEWEST_OPSETS
from tensorkiln.formats.onnx.support import OLDEST_OPSET, unsupported

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"

# The ONNX operators that need each primitive that may lack a kernel.
NEEDED_BY = {
    "AllReduce": [],
    "ChangeCase": ["StringNormalizer"],
    "Cofactors": [],
    "EncodeText": ["MurmurHash3"],
    "FormatNumbers": ["Cast", "CastLike", "CastMap"],
    "FullMatch": ["RegexFullMatch"],
    "JoinText": ["StringConcat"],
    "ParseNumbers": [],
    "SplitText": ["StringSplit"],
    "Tokenize": ["Tokenizer"],
    "TreeEnsemble": [],
}
CONDITIONS = {
    **dict.fromkeys(["Cast", "CastLike", "CastMap"], "to or from strings"),
    **dict.fromkeys(["MurmurHash3", "Unique"], "for strings"),
}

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
{others}
## Quantised operators

Every spelling is imported as an ordinary operator on dequantised operands, and integer sums are
exact. A scale or zero point of the wrong shape or type is an error that names the node.

| Feature | Supported | Refused |
|---|---|---|
| Codes | Integers of 2, 4, 8 and 16 bits; 8-bit floats; int32 in DequantizeLinear | FP4, E8M0 |
| Scales | For a tensor, along an axis, or for each block | |
| MatMulNBits | 2, 4 and 8 bits; packed or float zero points; `g_idx` | `weight_prepacked` |
| MatMulBnb4 | FP4 and NF4 | |
| GatherBlockQuantized | int4, uint4, and uint8 that packs 2, 4 or 8 bits | Float data |

A tensor of int4, uint4, int2, uint2 or an 8-bit float is stored in the model, or comes from
QuantizeLinear or, for a float, from Cast. It may be a zero point, be dequantised or cast, be read
by Shape, Size or a nested graph, and pass through Flatten, Identity, Reshape, Squeeze, Transpose,
Unsqueeze and functions. Any other use is refused, and so is a graph's input or output of such a
type. Weights of 8-bit floats are widened to float32.

### Differences from ONNX Runtime 1.32

A number that is all but halfway between two codes may get the other one. Beyond that:

| Case | tensorkiln | ONNX Runtime on a CPU |
|---|---|---|
| uint8 times int8, without VNNI | Exact | Pairs of products may saturate |
| QLinearSoftmax | Divides by the output's scale | May be one code off |
| MatMulNBits, `accuracy_level=4` | Rounds at most 128 inputs together | A whole block |
| MatMulNBits, `g_idx` with uint8 zero points | Subtracts them | Ignores them |
| MatMulBnb4, `transB=0` | As its schema says | Still transposes |
| MatMulIntegerToFloat, a scale for each row | Adds the bias last | Scales the bias too |
| DynamicQuantizeLSTM, `sequence_lens` | Padding counts towards scales | Slightly other scales |

## Not supported

{lacking}
"""


def run_in_numpy() -> set[str]:
    needing = {name for kind in numpy_operators() for name in NEEDED_BY[kind.__name__]}
    return needing | {"Unique"}


def page() -> str:
    newest = NEWEST_OPSETS[""]
    names = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    converted, foreign = {name for name in names if ("", name) in all_converters()}, run_in_numpy()
    expanded = {name for name in names - converted if not unsupported("", name, newest)}
    rows = [f"| {name} | {CONDITIONS.get(name, 'always')} |" for name in sorted(foreign)]
    return TEMPLATE.format(
        supported=len(converted | expanded),
        total=len(names),
        oldest=OLDEST_OPSET,
        newest=newest,
        native=_listed(converted - foreign | {"Cast", "CastLike"}),
        expanded=_listed(expanded),
        foreign="\n".join(rows),
        others=_beyond_the_standard(),
        lacking=_listed(names - converted - expanded),
    )


def _beyond_the_standard() -> str:
    """A section on the converters of other domains, and those with schemas of their own."""
    domains = defaultdict(list)
    for (domain, name), converter in sorted(all_converters().items()):
        if domain or converter.schema:
            domains[domain or "ai.onnx"].append(name)
    rows = "".join(f"| `{domain}` | {', '.join(names)} |\n" for domain, names in domains.items())
    return rows and f"\n## Other domains and opsets\n\n| Domain | Operators |\n|---|---|\n{rows}"


def _listed(names: set[str]) -> str:
    return textwrap.fill(", ".join(sorted(names)), width=100)


if __name__ == "__main__":
    PAGE.write_text(page())

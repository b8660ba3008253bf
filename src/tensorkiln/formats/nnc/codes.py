"""NNC's numeric codes for commands, element types and layouts, and the limits on its tensors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from tensorkiln.errors import FormatError, UnsupportedError
from tensorkiln.graph import TensorType, sizes
from tensorkiln.graph.types import check_limits
from tensorkiln.tensor.dtypes import DType

MAX_AXES = 12
MAX_SIZE = 2**31 - 1
NO_FREE_SIZES = "NNC has no free sizes"
NO_PREDICATES = "NNC's tables hold no predicates"
CPU_MEMORY = 1

NCHW, NHWC, CHWN = 1, 2, 4
AXIS_ORDERS = {NCHW: "NCHW", NHWC: "NHWC", CHWN: "CHWN"}

DATATYPES = {
    DType.uint8: 0x1000,
    DType.int32: 0x2000,
    DType.float32: 0x4000,
    DType.int64: 0x8000,
    DType.float64: 0x10000,
    DType.float16: 0x20000,
    DType.bfloat16: 0x80000,
}
PALETTISED = 0x40000
_DTYPES = {code: dtype for dtype, code in DATATYPES.items()}

# Forward commands. Each code is even, and its backward command's code is one more.
COMMANDS = {
    "NOOP": 0,
    "CUSTOM": 2,
    "GRAPH": 4,
    "ADAM": 0xE30099DC,
    "ADAMW": 0x4F5D4870,
    "ADD": 0x58FB3664,
    "ARGMAX": 0x68AF2804,
    "ARGMIN": 0xEB8747F2,
    "AVERAGE_POOL": 0x51267AB8,
    "BATCH_NORM": 0x5419819C,
    "BINARY_CROSSENTROPY": 0xCD2107EC,
    "CATEGORICAL_CROSSENTROPY": 0x1EB327A2,
    "CLAMP": 0x2640D854,
    "CMUL": 0xEAD486E6,
    "COMM_ALLREDUCE": 0x75C8D340,
    "COMM_BROADCAST": 0x00830EEE,
    "COMM_REDUCE": 0x3434EAD8,
    "COMPRESSION_LSSC": 0x17EA8F72,
    "CONVOLUTION": 0x254D05F4,
    "CONVOLUTION_TRANSPOSE": 0xD691F78E,
    "DATATYPE_CONVERSION": 0xD873E38C,
    "DATA_TRANSFER": 0x12D21E1A,
    "DROPOUT": 0x7F2DC3E4,
    "EWDIV": 0x1CD2FA18,
    "EWEXP": 0xD784B170,
    "EWLOG": 0xF4191BF2,
    "EWPROD": 0xEE07E8FE,
    "EWSQRT": 0x8870A61E,
    "EWSUM": 0xE21A2C4C,
    "FORMAT_TRANSFORM": 0xE4A2B192,
    "GELU": 0xB1527AB8,
    "GEMM": 0x7E87D00C,
    "GROUP_NORM": 0x17DEB074,
    "HISTOGRAM": 0xC5473E44,
    "INDEX_SELECT": 0x7EE7771E,
    "LAMB": 0x450EDB1A,
    "LAYER_NORM": 0xBED3C264,
    "LEAKY_RELU": 0x507144E0,
    "LSTM": 0xC5CB998C,
    "MASKED_FILL": 0x7F992D84,
    "MAX": 0xDF6F014C,
    "MAX_POOL": 0x7BEC9360,
    "MIN": 0x972FBD26,
    "MSE": 0x6904A9A2,
    "MUL": 0x24721A46,
    "NMS": 0xDBA26106,
    "PAD": 0xD8AACA60,
    "RANDOM_NORMAL": 0x7062C8B4,
    "RANDOM_UNIFORM": 0xA0CD1D5E,
    "REDUCE_ISNAN": 0xEE0A4ADE,
    "REDUCE_MAX": 0x80F1A506,
    "REDUCE_MEAN": 0xF23556C6,
    "REDUCE_MIN": 0x6785EF96,
    "REDUCE_NORM2": 0xB3034E16,
    "REDUCE_SUM": 0x52970F06,
    "RELU": 0xC51EAA80,
    "RMSNORM": 0x6889E9D0,
    "RMSPROP": 0x9C886B1C,
    "ROI_ALIGN": 0xFEF55168,
    "SCALAR_MUL": 0x8B4D86AA,
    "SCALED_DOT_PRODUCT_ATTENTION": 0x284ED926,
    "SET": 0x2B070804,
    "SGD": 0xE650AD26,
    "SIGMOID": 0xF2F69650,
    "SIGMOID_BINARY_CROSSENTROPY": 0x0D9E0E4A,
    "SMOOTH_L1": 0x004E428E,
    "SOFTMAX": 0xC969A252,
    "SOFTMAX_CROSSENTROPY": 0xC26B7B5E,
    "SWISH": 0x583D90C2,
    "TANH": 0x6A62BE30,
    "TRANSPOSE": 0xB4D506E0,
    "UPSAMPLE": 0x73875556,
}
_COMMAND_NAMES = {code: name for name, code in COMMANDS.items()}


def command_name(code: int) -> str:
    """Such as GEMM or GEMM_BACKWARD. Files store the code as a signed int32."""
    code &= 0xFFFFFFFF
    forward = _COMMAND_NAMES.get(code & ~1)
    if forward is None:
        return f"command 0x{code:08X}"
    return f"{forward}_BACKWARD" if code & 1 else forward


def signed(code: int) -> int:
    return (code + 2**31) % 2**32 - 2**31


def element_type(datatype: int) -> DType:
    if datatype in _DTYPES:
        return _DTYPES[datatype]
    if datatype & PALETTISED:
        raise UnsupportedError("it is palettised, and a graph file lacks what decodes that")
    raise FormatError(f"datatype {datatype:#x} is not one of NNC's")


def shape_in(dims: Sequence[int]) -> tuple[int, ...]:
    shape = tuple(itertools.takewhile(bool, dims[:MAX_AXES]))
    if min(shape, default=1) < 0:
        raise FormatError(f"its shape, {list(shape)}, has a negative size")
    return shape


def stored_type(datatype: int, dims: Sequence[int]) -> TensorType:
    type = TensorType(element_type(datatype), shape_in(dims))
    check_limits(type)
    return type


def padded(entries: Sequence[int]) -> tuple[int, ...]:
    return (*entries, *[0] * (MAX_AXES - len(entries)))


def why_unsupported(type: TensorType) -> str | None:
    """Why NNC cannot represent this type, or None if it can. A scalar counts as one element."""
    if type.dtype not in DATATYPES:
        return f"NNC has no {type.dtype}"
    for size in type.shape:
        if not isinstance(size, int):
            return NO_FREE_SIZES
        if not 0 < size <= MAX_SIZE:
            return f"NNC has no axis of size {size}"
    if math.prod(sizes.fixed(type.shape)) > MAX_SIZE:
        return f"NNC has no tensor of over {MAX_SIZE} elements"
    return f"NNC has no rank {type.rank}" if type.rank > MAX_AXES else None

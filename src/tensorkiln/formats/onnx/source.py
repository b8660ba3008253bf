"""From bytes to protobuf's messages."""

from __future__ import annotations

import re

from google.protobuf.message import DecodeError

from tensorkiln.errors import ForeignFileError, LimitError
from tensorkiln.formats.onnx.protos import ModelProto, NodeProto
from tensorkiln.graph.ir import MAX_NESTING

_FRAME = re.compile(r'File "([^"\n]+)", line (\d+)')


def parse(content: bytes, name: str = "the stored model") -> ModelProto:
    try:
        model = ModelProto.FromString(content)
    except DecodeError as error:
        if "MaxDepth" in str(error):  # protobuf's own limit, which is reached only past ours
            fault = f"graphs nest beyond the limit of {MAX_NESTING} levels"
            raise LimitError(f"{name}: {fault}") from None
        raise _foreign(name) from None
    if not model.graph.output or not model.opset_import:
        lacking = "opset" if model.graph.output else "graph with outputs"
        raise _foreign(name, f": it has no {lacking}")
    return model


def _foreign(name: str, detail: str = "") -> ForeignFileError:
    return ForeignFileError(
        f"{name} is not an ONNX model, or is cut short{detail}; nor is it an SQLite database"
    )


def source_line(node: NodeProto) -> str:
    """Where PyTorch's exporter saw the node made: the innermost place outside PyTorch itself."""
    for entry in node.metadata_props:
        if entry.key == "pkg.torch.onnx.stack_trace":
            for file, line in reversed(_FRAME.findall(as_text(entry.value))):
                if "/torch/" not in file.replace("\\", "/"):
                    return f"{file}:{line}"
    return ""


def as_text(field: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not valid UTF-8."""
    return field.decode(errors="replace") if isinstance(field, bytes) else field

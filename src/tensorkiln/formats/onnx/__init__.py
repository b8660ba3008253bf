"""Reading ONNX models. Protobuf stops here."""

from tensorkiln.formats.onnx import converters
from tensorkiln.formats.onnx.importer import import_model
from tensorkiln.formats.onnx.source import ModelSource

__all__ = ["ModelSource", "converters", "import_model"]

"""Reading ONNX models. Protobuf stops here."""

from tensorkiln.formats.onnx import converters
from tensorkiln.formats.onnx.importer import import_model

__all__ = ["converters", "import_model"]

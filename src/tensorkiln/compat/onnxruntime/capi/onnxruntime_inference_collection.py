"""The classes that ONNX Runtime writes in Python."""

from tensorkiln.compat.onnxruntime.binding import IOBinding
from tensorkiln.compat.onnxruntime.devices import OrtDevice, get_ort_device_type
from tensorkiln.compat.onnxruntime.session import InferenceSession
from tensorkiln.compat.onnxruntime.unsupported import SparseTensor
from tensorkiln.compat.onnxruntime.values import OrtValue

__all__ = [
    "IOBinding",
    "InferenceSession",
    "OrtDevice",
    "OrtValue",
    "Session",
    "SparseTensor",
    "get_ort_device_type",
]

Session = InferenceSession

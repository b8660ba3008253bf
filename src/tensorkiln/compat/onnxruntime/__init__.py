"""A stand-in for ONNX Runtime's Python interface. `install` gives it that package's name."""

# ruff: noqa: F403
from tensorkiln.compat.onnxruntime import capi as capi
from tensorkiln.compat.onnxruntime.binding import IOBinding as IOBinding
from tensorkiln.compat.onnxruntime.devices import *
from tensorkiln.compat.onnxruntime.enums import *
from tensorkiln.compat.onnxruntime.environment import *
from tensorkiln.compat.onnxruntime.installation import install as install
from tensorkiln.compat.onnxruntime.metadata import *
from tensorkiln.compat.onnxruntime.options import *
from tensorkiln.compat.onnxruntime.session import InferenceSession as InferenceSession
from tensorkiln.compat.onnxruntime.unsupported import *
from tensorkiln.compat.onnxruntime.values import *

SessionIOBinding = IOBinding

__version__ = version = capi.build_and_package_info.__version__
package_name, cuda_version = capi.build_and_package_info.package_name, ""

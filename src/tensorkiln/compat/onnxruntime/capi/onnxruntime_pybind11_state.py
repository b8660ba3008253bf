"""What ONNX Runtime has in its native module. Packages come here for the exceptions."""

# ruff: noqa: F403
from tensorkiln.compat.onnxruntime.devices import *
from tensorkiln.compat.onnxruntime.enums import *
from tensorkiln.compat.onnxruntime.environment import *
from tensorkiln.compat.onnxruntime.exceptions import *
from tensorkiln.compat.onnxruntime.metadata import *
from tensorkiln.compat.onnxruntime.options import *
from tensorkiln.compat.onnxruntime.options import SessionOptions
from tensorkiln.compat.onnxruntime.unsupported import *
from tensorkiln.compat.onnxruntime.values import *

get_default_session_options = SessionOptions

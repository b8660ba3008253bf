"""With this folder on `sys.path`, `import onnxruntime` gives tensorkiln's stand-in."""

from tensorkiln.compat.onnxruntime import install

install()

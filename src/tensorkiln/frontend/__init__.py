"""Graphs from Python: traced NumPy-style functions, and the port-level builder."""

from tensorkiln.frontend import attention, graph_calls, layers
from tensorkiln.frontend.numpy import creation, linalg, reductions

# Importing these, and the modules that they import, registers every operation.
__all__ = ["attention", "creation", "graph_calls", "layers", "linalg", "reductions"]

"""Graphs from Python: traced NumPy-style functions, and the port-level builder."""

from tensorkiln.frontend import tracer  # isort: skip  (first, as the others refer back to it)
from tensorkiln.frontend import layers
from tensorkiln.frontend.numpy import matrices, products, reductions

# Importing them lists their functions, which NumPy's are looked up among.
__all__ = ["layers", "matrices", "products", "reductions", "tracer"]

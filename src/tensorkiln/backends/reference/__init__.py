"""The back end that runs every node by its NumPy reference. It is the oracle for the others."""

from tensorkiln.backends.reference.backend import ReferenceBackend

__all__ = ["ReferenceBackend"]

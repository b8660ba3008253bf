"""Reverse-mode differentiation, from graph to graph. Each operator has its own rule."""

from tensorkiln.autodiff.reverse_mode import Recording

__all__ = ["Recording"]

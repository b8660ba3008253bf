"""Reverse-mode differentiation, from graph to graph. Each operator has its own rule."""

from tensorkiln.autodiff.reverse_mode import Vjp

__all__ = ["Vjp"]

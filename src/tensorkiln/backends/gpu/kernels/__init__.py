"""Kernels as C-like source, the same for both dialects. The headers here define its words."""

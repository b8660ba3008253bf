"""Kernels as C-like source, the same for OpenCL and CUDA. The headers here define its macros."""

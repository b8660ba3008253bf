"""MTTKRP and CP-ALS of sparse tensors, on one rank or many.

`als` and `mttkrp` are the entry points. Both work on the tensor as `compression` prepares it, with
the generated code of `kernels/`.
"""

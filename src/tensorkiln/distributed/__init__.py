"""Work across the ranks of an MPI communicator.

`communicator` wraps mpi4py. Sparse tensors use `partition` and `factor_rows`. Data-parallel
training uses `data_parallel`, with `sharding` and `axis_labels`, and `groups` at run time.
"""

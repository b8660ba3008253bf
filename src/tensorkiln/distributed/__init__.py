"""Work across the ranks of an MPI communicator.

`communicator` wraps mpi4py. Sparse tensors use `partition`. Data-parallel
training uses `data_parallel`, with the rules of `sharding`, and `groups` at run time.
"""

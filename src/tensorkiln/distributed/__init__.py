"""Work that the ranks of an MPI communicator do together."""

"""MTTKRP and CP-ALS of sparse tensors, on one rank or many."""

"""Element types, and dense and sparse tensors."""

"""Element types and memory layouts."""

"""NumPy's functions on traced values, with NumPy's arguments and type rules."""

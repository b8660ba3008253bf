"""`tk.jit`: tracing a function once for each signature, and noticing when to trace it again."""

"""The back end that generates vectorised, threaded machine code through LLVM.

`backend` has the compiler. `runner` imports none of it, so a stored program starts quickly.
"""

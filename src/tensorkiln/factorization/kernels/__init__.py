"""The generated kernels. Each file has a kernel's code generator and the function that runs it."""

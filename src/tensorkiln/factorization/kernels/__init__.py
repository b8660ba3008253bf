"""The generated kernels. Each file has a kernel's writer, and the function that runs it."""

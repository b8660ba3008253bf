"""The thread pool that all programs and standalone kernels of a process share."""

"""The native code that all programs share: the driver and the thread pool."""

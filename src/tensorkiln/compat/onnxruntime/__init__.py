"""A stand-in for ONNX Runtime's Python interface."""

"""Converters for ai.onnx.ml: classical models, and the steps that prepare their features."""

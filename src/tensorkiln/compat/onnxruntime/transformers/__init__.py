"""The part of ONNX Runtime's tools for transformers that packages need in order to run."""

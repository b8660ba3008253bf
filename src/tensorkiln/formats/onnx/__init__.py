"""Importing ONNX models. No protobuf message leaves this package."""

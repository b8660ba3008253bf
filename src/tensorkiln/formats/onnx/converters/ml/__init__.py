"""Converters for ai.onnx.ml: classical models, and the steps that prepare their features."""

from tensorkiln.formats.onnx.converters.ml import categories, features, linear, maps, svm, trees  # noqa: F401

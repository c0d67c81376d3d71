"""The ops of ai.onnx.ml."""

from . import encoders, features, linear, svm, trees  # noqa: F401

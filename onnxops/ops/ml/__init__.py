"""The ops of ai.onnx.ml."""

from . import features, forest, linear, scores, trees  # noqa: F401
